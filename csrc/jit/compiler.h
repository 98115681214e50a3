// Compiles our CUDA kernels with NVRTC, specialised to one call.
#pragma once

#include "runtime/attributes.h"

namespace jco {

// A #define for each constant, and an #include of the kernel that the call names.
std::string KernelSource(const Attributes& attributes);

// Its key in the code cache.
std::string KernelKey(const Attributes& attributes, int architecture);

// Its machine code: from the code cache, or compiled now and kept there.
std::string KernelCode(const Attributes& attributes, int architecture);

// Compiles in parallel, and says which were done in time. The others are abandoned. A failure
// counts as done, and shows again in KernelCode.
std::vector<bool> CompileKernels(std::vector<Attributes> kernels, int architecture, double seconds);

// Waits for abandoned compilations to stop. NVRTC crashes if the process exits under it.
void WaitForCompilers();

}  // namespace jco
