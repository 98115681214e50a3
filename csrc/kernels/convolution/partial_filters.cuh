// A kernel gradient's last stage, where each split has left a filter and then the sums of the
// output's prologue.
#pragma once

#include "kernels/common/partial_sums.cuh"
#include "kernels/convolution/fusion.cuh"

constexpr Index kFilterSize =
    Index(GROUPS) * FEATURES * CHANNELS * Pick(0, WINDOW) * Pick(1, WINDOW) * Pick(2, WINDOW);
constexpr Index kPartialSize = kFilterSize + kOutputSums * GROUPS * FEATURES;

// The `i`th of the numbers that follow the filter.
inline void WriteOutputSum(const OutputPrologue& program, int64 i, Number sum) {
  program.ForExtras([&](auto port, auto* tensor) {
    const int64 feature = i - (decltype(port)::place - 1) * GROUPS * FEATURES;
    if (0 <= feature && feature < GROUPS * FEATURES) tensor[feature] = sum;
  });
}

KERNEL add_partial_filters(GRADIENT_PARAMETERS const Number* partials, int64 splits,
                           int64 columns) {
  AddPartials(partials, splits, kPartialSize, columns, [&](int64 i, Number sum) {
    if (i >= kFilterSize) return WriteOutputSum({OUTPUT_PROLOGUE_ARGUMENTS}, i - kFilterSize, sum);
    filter[i] = sum;
  });
}
