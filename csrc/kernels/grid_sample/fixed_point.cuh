// A sum whose bits do not depend on the order of its terms, because they are added as integers.
// Their unit follows from the largest term, so all must be measured before any is added.
#pragma once

#include "kernels/common/prelude.cuh"

// All zero bits are an empty one.
template <int64 kMostTerms>
class FixedPointSum {
 public:
  // Magnitudes order as their bits do, with NaN last.
  void Measure(double term) { atomicMax(&largest_, uint64(__double_as_longlong(fabs(term)))); }

  void Add(double term) {
    if (largest_ >= kInfinity) {  // Then only the infinities' signs matter.
      if (fabs(term) == Largest()) atomicOr(words_, term > 0 ? kPositive : kNegative);
      return;
    }
    term = ldexp(term, -Exponent());
    UNROLLED for (int i = 0; i < kWords; ++i) {
      term = ldexp(term, kBits);
      atomicAdd(words_ + i, uint64(int64(rint(term))));
      term -= rint(term);
    }
  }

  operator Number() const {
    if (largest_ >= kInfinity) {
      return (words_[0] & kPositive ? Largest() : 0) - (words_[0] == kPositive ? 0 : Largest());
    }
    double sum = 0;
    UNROLLED for (int i = kWords - 1; i >= 0; --i)
      sum = ldexp(sum + int64(words_[i]), -kBits);
    return ldexp(sum, Exponent());
  }

 private:
  static constexpr int BitsOf(int64 count) { return count > 1 ? 1 + BitsOf(CeilDiv(count, 2)) : 0; }
  static constexpr int kBits = 62 - BitsOf(kMostTerms), kWords = sizeof(Number) / 4;
  static constexpr uint64 kInfinity = 0x7ffull << 52, kPositive = 1, kNegative = 2;

  double Largest() const { return __longlong_as_double(largest_); }
  // Every term is less than two to this.
  int Exponent() const { return int(largest_ >> 52) - 1022; }

  uint64 largest_, words_[kWords];
};
