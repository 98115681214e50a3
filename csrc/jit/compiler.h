// Compiles our CUDA kernels with NVRTC, specialised to one call.
#pragma once

#include <functional>

#include "runtime/attributes.h"

namespace jco {

// A #define for each constant, and an #include of the kernel that the call names.
std::string KernelSource(const Attributes& attributes);

// Its key in the code cache.
std::string KernelKey(const Attributes& attributes, int architecture);

// Its machine code: from the code cache, or compiled now and kept there. Compiling fails once
// `stops` says so.
std::string KernelCode(const Attributes& attributes, int architecture,
                       std::function<bool()> stops = nullptr);

}  // namespace jco
