// Compiles our CUDA kernels with NVRTC, specialised to one call.
#pragma once

#include "runtime/attributes.h"

namespace jco {

// The embedded source that attribute "kernel" names, after a #define for each upper-case attribute.
std::string KernelSource(const Attributes& attributes);

// Its key in the code cache.
std::string KernelKey(const Attributes& attributes, int architecture);

// Its machine code: from the code cache, or compiled now and kept there.
std::string KernelCode(const Attributes& attributes, int architecture);

}  // namespace jco
