// Compiles our kernels into the code cache, on every core.
#pragma once

#include "runtime/attributes.h"

namespace jco {

// Says which were done in time. The others are abandoned. A failure counts as done, and shows again
// in KernelCode.
std::vector<bool> CompileKernels(const std::vector<Attributes>& kernels, int architecture,
                                 double seconds);

// Returns at once. These are compiled when no others wait, and each may take so long.
void CompileKernelsLater(const std::vector<Attributes>& kernels, int architecture, double seconds);

void AbandonKernels();

}  // namespace jco
