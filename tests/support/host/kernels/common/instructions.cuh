// Takes the place of the file of this name in csrc, with each instruction written out in C++.
#pragma once

#include "kernels/common/types.cuh"

inline float16::float16(float value) : bits(__builtin_bit_cast(uint16, _Float16(value))) {}
inline float16::operator float() const { return __builtin_bit_cast(_Float16, bits); }

inline void SplitWord(uint32 word, uint16& low, uint16& high) { low = word, high = word >> 16; }

inline void MultiplyAddIf(bool wanted, float a, float b, float& sum) {
  if (wanted) sum += a * b;
}

inline float Divide(float a, float b) { return a / b; }

inline float FastExp2(float x) { return exp2(x); }
inline float FastReciprocal(float x) { return 1 / x; }

inline void AddPair(float* sums, float first, float second) { sums[0] += first, sums[1] += second; }

constexpr int kPrefetchedBytes = 64;
inline void PrefetchToL2(const void*) {}

inline char* DynamicSharedMemory() { return shared_memory; }

template <bool kTransposed>
void LoadMatrices(const unsigned short* row, unsigned (&to)[4]) {
  if (long(row) % 16) __builtin_trap();
  ShareInWarp(row, [&](auto* rows, int lane) {
    for (int m = 0; m < 4; ++m) {
      const int i = lane / 4, j = lane % 4 * 2;
      const auto at = [&](int j) { return kTransposed ? rows[8 * m + j][i] : rows[8 * m + i][j]; };
      to[m] = at(j) | unsigned(at(j + 1)) << 16;
    }
  });
}

// Each thread converts its own words first, because the products take most of the time.
template <typename Element>
void Multiply(Element, const unsigned (&a)[4], unsigned b0, unsigned b1, float (&sums)[4]) {
  constexpr int kCount = 4 / sizeof(Element);
  const unsigned words[6] = {a[0], a[1], a[2], a[3], b0, b1};
  float values[6][2] = {};
  for (int i = 0; i < 6 * kCount; ++i) {
    const unsigned word = words[i / kCount];
    if constexpr (kCount == 2) {
      values[i / 2][i % 2] = __builtin_bit_cast(Element, uint16(word >> i % 2 * 16));
    } else {
      values[i][0] = __uint_as_float(word & 0xffffe000);
    }
  }
  MultiplyInWarp(values, sums);
}

// Ties go to even, as on Hopper.
inline uint32 RoundToTf32(uint32 bits) {
  return (bits & 0x7f800000) == 0x7f800000 ? bits : (bits + 0xfff + (bits >> 13 & 1)) & 0xffffe000;
}

template <int kBytes>
void CopyAsync(char* to, const void* from, bool exists) {
  StartCopy(to, from, kBytes, exists);
}

template <int kPending>
void WaitForCopies() {
  FinishCopies(kPending);
}
