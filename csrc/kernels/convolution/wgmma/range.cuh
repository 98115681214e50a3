// f16 has the 11 bits of TF32, and its products are twice as fast. So f32 values are scaled by a
// power of two and multiplied as f16, wherever all that are not zero then fit its range.
#pragma once

#include "kernels/common/hopper.cuh"
#include "kernels/common/prelude.cuh"

constexpr bool kIsF32 = sizeof(Element) == 4;
using Half = Choose<kIsF32, float16, Element>::Type;

// Sums are rescaled when an exponent changes. A product of f16 numbers lies between 2^-48 and 2^32,
// so within these limits a sum of 2^24 of them neither overflows nor loses a bit.
constexpr int kLeastExponent = -8, kMostExponent = 56;
constexpr int kFirstExponent = 10;  // A guess, which suits values near 1.
// In place of an exponent.
constexpr int kInTf32 = 1000;

inline float PowerOfTwo(int exponent) { return __uint_as_float(uint32(127 + exponent) << 23); }

// The magnitudes of some values, each as its bits less one. A zero then counts towards neither end.
struct Range {
  // 65504 and 2^-15. The latter is subnormal and has 10 bits, which keeps a product within 2^-9.
  static constexpr int kLargest = 0x477fe000, kSmallest = 0x38000000;

  int most = -1;
  uint32 least = ~0u;

  // With a weight of 0, only an infinity or NaN counts.
  void Add(float value, float weight = 1) {
    const int below = JustBelow(value, weight);
    Add({below, uint32(below)});
  }
  void Add(const Range& other) { most = max(most, other.most), least = min(least, other.least); }

  // Infinities and NaN never fit.
  bool Fits(int exponent) const {
    const int shift = exponent * (1 << 23);
    return most < 0 || (most < kLargest - shift && int(least) >= kSmallest - 1 - shift);
  }

  // Later tiles will be tried with it too. Their least values vary far more than their largest.
  int Exponent(int if_empty) const {
    const int highest = int(kLargest - 1u - most) >> 23,
              lowest = -(int(least + 1 - kSmallest) >> 23);
    const int best = highest - min(max(highest - lowest, 0) / 3, 2);
    return most >= 0 ? min(max(best, kLeastExponent), kMostExponent) : if_empty;
  }

  // In place of all that, for a pair of 16-bit elements: `least` stays as it is while they are
  // finite.
  void AddPair(uint32 word) {
    const uint32 infinities = Pair(Half(), Lowest(), Lowest()) & 0x7fff7fff;
    least &= ~(((word & infinities) + (0x80008000 - infinities)) & 0x80008000);
  }
  bool HasFinitePairs() const { return least == ~0u; }
};

// Gives each of kWarps warps the ranges of them all.
template <int kWarps, int kCount>
struct RangeExchange {
  Range offers[kWarps][kCount];

  // A barrier must lie between two calls.
  void Combine(Range (&ranges)[kCount], int warp) {
    UNROLLED for (int i = 0; i < kCount; ++i) {
      const Range of_warp{int(MaxInWarp(ranges[i].most + 1u) - 1), ~MaxInWarp(~ranges[i].least)};
      if (threadIdx.x % 32 == 0) offers[warp][i] = of_warp;
    }
    SyncWarps<32 * kWarps>();
    UNROLLED for (int i = 0; i < kWarps * kCount; ++i)
      ranges[i % kCount].Add(offers[i / kCount][i % kCount]);
  }
};
