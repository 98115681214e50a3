// One GPU: its context, its cuDNN handles and the locks that guard them.
#pragma once

#include <memory>
#include <mutex>
#include <vector>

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

  // Makes the handle for launches, which a launch under graph capture cannot.
  void StartCudnn();
  // A handle that nobody else has until it is dropped. Planning can take long, and must hold up
  // neither launches nor other plans.
  std::shared_ptr<cudnnContext> BorrowHandle();
  // Needs a LaunchLock.
  cudnnHandle_t HandleOn(CUstream stream);

  // Handles and plans are not thread-safe.
  std::mutex launch_mutex, timing_mutex;

  // For work outside XLA. Needs a TimingLock.
  CUstream timing_stream();

 private:
  explicit Device(int ordinal);

  CUdevice device_ = 0;
  CUcontext context_ = nullptr;
  int architecture_ = 0;
  std::mutex handles_mutex_;
  cudnnHandle_t launch_handle_ = nullptr;
  std::vector<cudnnHandle_t> idle_handles_;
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

using LaunchLock = DeviceLock<&Device::launch_mutex>;
using TimingLock = DeviceLock<&Device::timing_mutex>;

}  // namespace jco
