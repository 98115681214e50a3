// Compiles our CUDA kernels with NVRTC, specialised to one call.
#pragma once

#include "runtime/attributes.h"

namespace jco {

constexpr int64_t kThreadsPerBlock = 128;  // As in prelude.cu.
constexpr int64_t kMostBlocks = 1 << 22;

// Whether an attribute is upper-case, and so for the kernel's source.
bool IsConstant(const std::string& name);

// The embedded source that attribute "kernel" names, after a #define for each constant.
std::string KernelSource(const Attributes& attributes);

// Its key in the code cache.
std::string KernelKey(const Attributes& attributes, int architecture);

// Its machine code: from the code cache, or compiled now and kept there.
std::string KernelCode(const Attributes& attributes, int architecture);

}  // namespace jco
