// Launches any of our own kernels.
#pragma once

#include "runtime/plan.h"

namespace jco {

std::unique_ptr<Plan> PlanKernel(Device& device, const Attributes& attributes);

}  // namespace jco
