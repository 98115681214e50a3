// Runs plans outside XLA, for the tuner.
#pragma once

#include <vector>

#include "runtime/plan.h"

namespace jco {

// Microseconds a launch, for each of `rounds` rounds of `launches` launches back to back.
std::vector<double> TimePlan(Plan& plan, Buffers buffers, void* workspace, int launches,
                             int rounds);

void SetBytes(Device& device, uintptr_t address, size_t count, uint8_t value);

std::vector<double> ReadDoubles(Device& device, uintptr_t address, size_t count);

}  // namespace jco
