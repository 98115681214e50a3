// The element types, under the names that NumPy gives them. NVRTC has no standard headers.
#pragma once

#include "kernels/common/arithmetic.h"

using int8 = signed char;
using int16 = short;
using int32 = int;
using uint8 = unsigned char;
using uint16 = unsigned short;
using uint32 = unsigned;
using uint64 = unsigned long long;
using float32 = float;
using float64 = double;

struct float16 {
  uint16 bits;
  float16() = default;
  float16(float value);
  operator float() const;
};

struct bfloat16 {
  uint16 bits;
  bfloat16() = default;
  bfloat16(float value) {
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
    const uint32 wide = __float_as_uint(value);
    bits = value != value ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
#endif
  }
  operator float() const { return __uint_as_float(uint32(bits) << 16); }
};
