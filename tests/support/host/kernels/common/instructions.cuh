// Takes the place of the file of this name in csrc, with each instruction written out in C++.
#pragma once

#include "kernels/common/types.cuh"

inline float16::float16(float value) : bits(__builtin_bit_cast(uint16, _Float16(value))) {}
inline float16::operator float() const { return __builtin_bit_cast(_Float16, bits); }

inline void SplitWord(uint32 word, uint16& low, uint16& high) { low = word, high = word >> 16; }

inline void MultiplyAddIf(bool wanted, float a, float b, float& sum) {
  if (wanted) sum += a * b;
}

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

template <typename Element>
void Multiply(Element, const unsigned (&a)[4], unsigned b0, unsigned b1, float (&sums)[4]) {
  struct Fragments {
    unsigned a[4], b[2];
  };
  ShareInWarp(Fragments{{a[0], a[1], a[2], a[3]}, {b0, b1}}, [&](auto* of, int lane) {
    for (int i = 0; i < 4; ++i) {
      for (int k = 0; k < 16; ++k) {
        const auto half = [&](unsigned word) {
          return float(__builtin_bit_cast(Element, (unsigned short)(word >> k % 2 * 16)));
        };
        sums[i] += half(of[lane / 4 * 4 + k % 8 / 2].a[i / 2 + k / 8 * 2]) *
                   half(of[(lane % 4 * 2 + i % 2) * 4 + k % 8 / 2].b[k / 8]);
      }
    }
  });
}
