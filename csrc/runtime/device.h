// One GPU: its context, its cuDNN handles and the locks that guard them.
#pragma once

#include <mutex>

#include "runtime/libraries.h"

namespace jco {

class Device {
 public:
  // Devices are never destroyed: tearing cuDNN down at exit crashes.
  static Device& Get(int ordinal);

  CUcontext context() const { return context_; }
  // The compute capability, as 90 for 9.0.
  int architecture() const { return architecture_; }
  int Attribute(CUdevice_attribute attribute) const;

  // Needs a PlanningLock. It makes both handles, because a launch under graph capture cannot.
  cudnnHandle_t planning_handle();
  // Needs a LaunchLock.
  cudnnHandle_t HandleOn(CUstream stream);

  // Handles and plans are not thread-safe. Planning can take a second, so it has its own handle
  // and lock, and does not hold up another thread's launches.
  std::mutex planning_mutex, launch_mutex, timing_mutex;

  // For work outside XLA. Needs a TimingLock.
  CUstream timing_stream();

 private:
  explicit Device(int ordinal);

  CUdevice device_ = 0;
  CUcontext context_ = nullptr;
  int architecture_ = 0;
  cudnnHandle_t planning_handle_ = nullptr, launch_handle_ = nullptr;
  // Kept for good, because a cuDNN handle remembers the last stream it was given.
  CUstream timing_stream_ = nullptr;
};

class CurrentContext {
 public:
  explicit CurrentContext(const Device& device);
  ~CurrentContext();
  CurrentContext(const CurrentContext&) = delete;
  CurrentContext& operator=(const CurrentContext&) = delete;
};

// Takes one of a device's locks, and makes its context current.
template <std::mutex Device::* kMutex>
class DeviceLock {
 public:
  explicit DeviceLock(Device& device) : lock_(device.*kMutex), context_(device) {}

 private:
  std::lock_guard<std::mutex> lock_;
  CurrentContext context_;
};

using PlanningLock = DeviceLock<&Device::planning_mutex>;
using LaunchLock = DeviceLock<&Device::launch_mutex>;
using TimingLock = DeviceLock<&Device::timing_mutex>;

}  // namespace jco
