#pragma once

#include "kernels/common/prelude.cuh"

// Gives kTeam neighbouring threads the sum of their values. The whole warp must call it.
template <int kTeam>
Number SumOfTeam(Number value) {
  UNROLLED for (int step = 1; step < kTeam; step *= 2)
    value += __shfl_xor_sync(~0u, value, step);
  return value;
}
