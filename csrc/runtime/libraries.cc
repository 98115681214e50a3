#include "runtime/libraries.h"

#include <dlfcn.h>

#include <initializer_list>

#include "runtime/failure.h"

namespace jco {
namespace {

// Prefers a copy that is already loaded: that is JAX's, and two copies do not mix.
void* Open(std::initializer_list<const char*> names) {
  std::string errors;
  for (int only_loaded : {RTLD_NOLOAD, 0}) {
    for (const char* name : names) {
      if (void* library = dlopen(name, RTLD_LAZY | only_loaded)) return library;
      if (!only_loaded) errors += std::string(errors.empty() ? "" : "; ") + dlerror();
    }
  }
  throw Failure(errors);
}

// The oldest that JAX 0.10.2 accepts.
constexpr size_t kOldestCudnn = 90800;

void* OpenCudnn() {
  void* library = Open({"libcudnn.so.9"});
  const size_t version =
      reinterpret_cast<decltype(&cudnnGetVersion)>(FindSymbol(library, "cudnnGetVersion"))();
  Require(version >= kOldestCudnn, "cuDNN " + SpellCudnn(version) + " is loaded, and " +
                                       SpellCudnn(kOldestCudnn) + " is the oldest supported");
  return library;
}

}  // namespace

std::string SpellCudnn(size_t version) {
  return std::to_string(version / 10000) + "." + std::to_string(version / 100 % 100) + "." +
         std::to_string(version % 100);
}

void* FindSymbol(void* library, const char* name) {
  void* symbol = dlsym(library, name);
  if (!symbol) throw Failure(std::string("an NVIDIA library is too old to have ") + name);
  return symbol;
}

const DriverApi& Driver() {
  static const DriverApi api{Open({"libcuda.so.1"})};
  return api;
}

const CudnnApi& Cudnn() {
  static const CudnnApi api{OpenCudnn()};
  return api;
}

const NvrtcApi& Nvrtc() {
  static const NvrtcApi api{Open({"libnvrtc.so.13", "libnvrtc.so.12"})};
  return api;
}

void Check(CUresult status, const char* call) {
  if (status == CUDA_SUCCESS) return;
  const char* name = nullptr;
  const bool named = Driver().cuGetErrorName(status, &name) == CUDA_SUCCESS;
  const std::string message = std::string(call) + ": " + (named ? name : std::to_string(status));
  if (status == CUDA_ERROR_OUT_OF_MEMORY) throw OutOfMemory(message);
  throw Failure(message);
}

void Check(cudnnStatus_t status, const char* call) {
  if (status == CUDNN_STATUS_SUCCESS) return;
  char detail[512] = "";
  Cudnn().cudnnGetLastErrorString(detail, sizeof detail);
  std::string message = std::string(call) + ": " + Cudnn().cudnnGetErrorString(status);
  if (*detail) message += std::string(" (") + detail + ")";
  if (status == CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED) throw OutOfMemory(message);
  if (status == CUDNN_STATUS_SUBLIBRARY_LOADING_FAILED ||
      status == CUDNN_STATUS_SUBLIBRARY_VERSION_MISMATCH) {
    throw BrokenLibrary(message);
  }
  throw Failure(message);
}

void Check(nvrtcResult status, const char* call) {
  if (status == NVRTC_SUCCESS) return;
  throw Failure(std::string(call) + ": " + Nvrtc().nvrtcGetErrorString(status));
}

}  // namespace jco
