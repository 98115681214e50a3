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

cudnnHandle_t Device::planning_handle() {
  for (cudnnHandle_t* handle : {&launch_handle_, &planning_handle_}) {
    if (*handle) continue;
    cudnnHandle_t created;
    JCO_CUDNN(cudnnCreate, &created);
    *handle = created;
  }
  return planning_handle_;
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
