// Runs plans outside XLA, for the tuner.
#pragma once

#include <vector>

#include "runtime/plan.h"

namespace jco {

// Microseconds a launch, for each of `rounds` rounds of `launches` launches back to back.
std::vector<double> TimePlan(Plan& plan, Buffers buffers, void* workspace, int launches,
                             int rounds);

}  // namespace jco
