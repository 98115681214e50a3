#include "runtime/device.h"

#include <map>

namespace jco {

Device& Device::Get(int ordinal) {
  static auto& mutex = *new std::mutex;
  static auto& devices = *new std::map<int, Device*>;
  std::lock_guard lock(mutex);
  Device*& device = devices[ordinal];
  if (!device) device = new Device(ordinal);
  return *device;
}

Device::Device(int ordinal) {
  JCO_DRIVER(cuInit, 0);
  JCO_DRIVER(cuDeviceGet, &device_, ordinal);
  JCO_DRIVER(cuDevicePrimaryCtxRetain, &context_, device_);
  architecture_ = 10 * Attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
                  Attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
}

int Device::Attribute(CUdevice_attribute attribute) const {
  int value;
  JCO_DRIVER(cuDeviceGetAttribute, &value, attribute, device_);
  return value;
}

static cudnnHandle_t NewHandle(const Device& device) {
  CurrentContext context(device);
  cudnnHandle_t handle;
  JCO_CUDNN(cudnnCreate, &handle);
  return handle;
}

void Device::StartCudnn() {
  std::lock_guard lock(handles_mutex_);
  if (!launch_handle_) launch_handle_ = NewHandle(*this);
}

std::shared_ptr<cudnnContext> Device::BorrowHandle() {
  StartCudnn();
  std::lock_guard lock(handles_mutex_);
  if (idle_handles_.empty()) idle_handles_.push_back(NewHandle(*this));
  cudnnHandle_t handle = idle_handles_.back();
  idle_handles_.pop_back();
  return {handle, [this](cudnnHandle_t returned) {
            std::lock_guard lock(handles_mutex_);
            idle_handles_.push_back(returned);
          }};
}

cudnnHandle_t Device::HandleOn(CUstream stream) {
  JCO_CUDNN(cudnnSetStream, launch_handle_, stream);
  return launch_handle_;
}

CUstream Device::timing_stream() {
  if (!timing_stream_) JCO_DRIVER(cuStreamCreate, &timing_stream_, CU_STREAM_NON_BLOCKING);
  return timing_stream_;
}

CurrentContext::CurrentContext(const Device& device) {
  JCO_DRIVER(cuCtxPushCurrent, device.context());
}

CurrentContext::~CurrentContext() {
  CUcontext popped;
  Driver().cuCtxPopCurrent(&popped);
}

}  // namespace jco
