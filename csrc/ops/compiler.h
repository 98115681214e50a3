// Compiles our CUDA kernels with NVRTC, specialised to one call.
#pragma once

#include "runtime/attributes.h"

namespace jco {

// The embedded source that attribute "kernel" names, after a #define for each upper-case attribute.
std::string KernelSource(const Attributes& attributes);

// Machine code for a source: what was supplied or compiled lately, else compiled now.
std::string KernelCode(const std::string& source, int architecture);

// Hands over code from the disk cache, so that KernelCode need not compile.
void SupplyKernelCode(const std::string& source, int architecture, std::string code);

}  // namespace jco
