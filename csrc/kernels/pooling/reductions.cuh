// What the pooling kernels share. A tap is a position in a window, counted in row-major order.
#pragma once

#include "kernels/common/prelude.cuh"

enum Reduction {
  maximum,
  argmax,     // The maximum and its tap.
  selection,  // What the given taps pick: the derivative of the maximum.
  average,
};

// Stored programs lack the constants that came later.
#ifndef SELECTS_AS_LAX
#define SELECTS_AS_LAX 0
#endif
#ifndef NEGATED
#define NEGATED 0
#endif

using Index = INDEX;
using Tap = TAP;
constexpr Reduction kReduction = REDUCTION;

// A minimum is the maximum of the negated values, negated.
inline Number Signed(Number value) { return NEGATED ? -value : value; }

// The positions along one axis that a window from `start` to `end` averages.
inline int Counted(int start, int end, int image, int high) {
  // A window wholly in the padding sums to zero, and stays zero.
  return max(COUNT_PADDING ? min(end, image + high) - start : min(end, image) - max(start, 0), 1);
}

// A kernel's buffers, and the four pointers that they give its body.
#if TAPS_IN
#define BUFFERS                                                     \
  const Tap* __restrict__ taps, const Element* __restrict__ source, \
      Element* __restrict__ destination
#define POINTERS taps, source, destination, nullptr
#elif TAPS_OUT
#define BUFFERS \
  const Element* __restrict__ source, Element* __restrict__ destination, Tap* __restrict__ taps
#define POINTERS nullptr, source, destination, taps
#else
#define BUFFERS const Element* __restrict__ source, Element* __restrict__ destination
#define POINTERS nullptr, source, destination, nullptr
#endif
