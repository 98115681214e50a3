// NVIDIA's libraries, loaded on first use, and their statuses as exceptions.
#pragma once

#include <cuda.h>
#include <cudnn.h>
#include <nvrtc.h>

#include <string>

namespace jco {

void* FindSymbol(void* library, const char* name);

// 91900 as "9.19.0".
std::string SpellCudnn(size_t version);

// The second level lets cuda.h map a name to its versioned symbol before it is quoted.
#define JCO_VERSIONED_SYMBOL(name) \
  decltype(&::name) name = reinterpret_cast<decltype(&::name)>(FindSymbol(library, #name))
#define JCO_SYMBOL(name) JCO_VERSIONED_SYMBOL(name)

struct DriverApi {
  void* library;
  JCO_SYMBOL(cuCtxPopCurrent);
  JCO_SYMBOL(cuCtxGetLimit);
  JCO_SYMBOL(cuCtxSetLimit);
  JCO_SYMBOL(cuCtxPushCurrent);
  JCO_SYMBOL(cuDeviceGet);
  JCO_SYMBOL(cuDeviceGetAttribute);
  JCO_SYMBOL(cuDevicePrimaryCtxRetain);
  JCO_SYMBOL(cuDriverGetVersion);
  JCO_SYMBOL(cuEventCreate);
  JCO_SYMBOL(cuEventDestroy);
  JCO_SYMBOL(cuEventElapsedTime);
  JCO_SYMBOL(cuEventRecord);
  JCO_SYMBOL(cuFuncSetAttribute);
  JCO_SYMBOL(cuGetErrorName);
  JCO_SYMBOL(cuGraphDestroy);
  JCO_SYMBOL(cuGraphExecDestroy);
  JCO_SYMBOL(cuGraphInstantiate);
  JCO_SYMBOL(cuGraphLaunch);
  JCO_SYMBOL(cuGraphUpload);
  JCO_SYMBOL(cuInit);
  JCO_SYMBOL(cuLaunchKernel);
  JCO_SYMBOL(cuMemAlloc);
  JCO_SYMBOL(cuMemFree);
  JCO_SYMBOL(cuMemGetInfo);
  JCO_SYMBOL(cuMemcpyDtoDAsync);
  JCO_SYMBOL(cuMemcpyDtoH);
  JCO_SYMBOL(cuMemcpyHtoDAsync);
  JCO_SYMBOL(cuMemsetD8Async);
  JCO_SYMBOL(cuModuleGetFunction);
  JCO_SYMBOL(cuModuleLoadData);
  JCO_SYMBOL(cuModuleUnload);
  JCO_SYMBOL(cuStreamBeginCapture);
  JCO_SYMBOL(cuStreamCreate);
  JCO_SYMBOL(cuStreamEndCapture);
  JCO_SYMBOL(cuStreamSynchronize);
  JCO_SYMBOL(cuThreadExchangeStreamCaptureMode);
};

struct CudnnApi {
  void* library;
  JCO_SYMBOL(cudnnActivationBackward);
  JCO_SYMBOL(cudnnActivationForward);
  JCO_SYMBOL(cudnnBackendCreateDescriptor);
  JCO_SYMBOL(cudnnBackendDestroyDescriptor);
  JCO_SYMBOL(cudnnBackendExecute);
  JCO_SYMBOL(cudnnBackendFinalize);
  JCO_SYMBOL(cudnnBackendGetAttribute);
  JCO_SYMBOL(cudnnBackendSetAttribute);
  JCO_SYMBOL(cudnnCreate);
  JCO_SYMBOL(cudnnCreateActivationDescriptor);
  JCO_SYMBOL(cudnnCreateLRNDescriptor);
  JCO_SYMBOL(cudnnCreatePoolingDescriptor);
  JCO_SYMBOL(cudnnCreateTensorDescriptor);
  JCO_SYMBOL(cudnnDestroyActivationDescriptor);
  JCO_SYMBOL(cudnnDestroyLRNDescriptor);
  JCO_SYMBOL(cudnnDestroyPoolingDescriptor);
  JCO_SYMBOL(cudnnDestroyTensorDescriptor);
  JCO_SYMBOL(cudnnGetCudartVersion);
  JCO_SYMBOL(cudnnGetErrorString);
  JCO_SYMBOL(cudnnGetLastErrorString);
  JCO_SYMBOL(cudnnGetVersion);
  JCO_SYMBOL(cudnnLRNCrossChannelBackward);
  JCO_SYMBOL(cudnnLRNCrossChannelForward);
  JCO_SYMBOL(cudnnPoolingBackward);
  JCO_SYMBOL(cudnnPoolingForward);
  JCO_SYMBOL(cudnnSetActivationDescriptor);
  JCO_SYMBOL(cudnnSetLRNDescriptor);
  JCO_SYMBOL(cudnnSetPoolingNdDescriptor);
  JCO_SYMBOL(cudnnSetStream);
  JCO_SYMBOL(cudnnSetTensorNdDescriptor);
  JCO_SYMBOL(cudnnSoftmaxBackward);
  JCO_SYMBOL(cudnnSoftmaxForward);
};

struct NvrtcApi {
  void* library;
  JCO_SYMBOL(nvrtcCompileProgram);
  JCO_SYMBOL(nvrtcCreateProgram);
  JCO_SYMBOL(nvrtcDestroyProgram);
  JCO_SYMBOL(nvrtcGetCUBIN);
  JCO_SYMBOL(nvrtcGetCUBINSize);
  JCO_SYMBOL(nvrtcGetErrorString);
  JCO_SYMBOL(nvrtcGetNumSupportedArchs);
  JCO_SYMBOL(nvrtcGetProgramLog);
  JCO_SYMBOL(nvrtcGetProgramLogSize);
  JCO_SYMBOL(nvrtcGetSupportedArchs);
  JCO_SYMBOL(nvrtcVersion);
};

const DriverApi& Driver();
const CudnnApi& Cudnn();
const NvrtcApi& Nvrtc();

void Check(CUresult status, const char* call);
void Check(cudnnStatus_t status, const char* call);
void Check(nvrtcResult status, const char* call);

#define JCO_DRIVER(function, ...) Check(Driver().function(__VA_ARGS__), #function)
#define JCO_CUDNN(function, ...) Check(Cudnn().function(__VA_ARGS__), #function)
#define JCO_NVRTC(function, ...) Check(Nvrtc().function(__VA_ARGS__), #function)

}  // namespace jco
