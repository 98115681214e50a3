// One GPU: its context and its cuDNN handle.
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

  // These two need an ActiveDevice.
  cudnnHandle_t handle();
  cudnnHandle_t HandleOn(CUstream stream);

 private:
  friend class ActiveDevice;
  explicit Device(int ordinal);

  CUdevice device_ = 0;
  CUcontext context_ = nullptr;
  int architecture_ = 0;
  cudnnHandle_t handle_ = nullptr;
  std::mutex mutex_;
};

class CurrentContext {
 public:
  explicit CurrentContext(const Device& device);
  ~CurrentContext();
  CurrentContext(const CurrentContext&) = delete;
  CurrentContext& operator=(const CurrentContext&) = delete;
};

// Gives this thread sole use of a device's handle and plans, which are not thread-safe.
class ActiveDevice {
 public:
  explicit ActiveDevice(Device& device) : lock_(device.mutex_), context_(device) {}

 private:
  std::lock_guard<std::mutex> lock_;
  CurrentContext context_;
};

}  // namespace jco
