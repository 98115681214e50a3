// What CUDA gives a kernel, for the CPU. It includes nothing, so that kernels compile quickly.
#pragma once

#define __global__
#define __shared__ static
#define __launch_bounds__(...)
#define __uint_as_float(x) __builtin_bit_cast(float, unsigned(x))
#define __float_as_uint(x) __builtin_bit_cast(unsigned, x)
#define __double_as_longlong(x) __builtin_bit_cast(long long, double(x))
#define __longlong_as_double(x) __builtin_bit_cast(double, (long long)(x))

#define MATH(name)                                              \
  inline float name(float x) { return __builtin_##name##f(x); } \
  inline double name(double x) { return __builtin_##name(x); }
MATH(exp)
MATH(expm1)
MATH(erfc)
MATH(erf)
MATH(exp2)
MATH(log)
MATH(log1p)
MATH(sin)
MATH(cos)
MATH(atan)
MATH(floor)
MATH(ceil)
MATH(rint)
MATH(tanh)
MATH(fabs)
MATH(sqrt)
#define __expf(x) exp(float(x))
#define rsqrt(x) (1 / sqrt(x))
#define fma __builtin_fma
#define pow __builtin_pow
#define fmod __builtin_fmod
#define fmax __builtin_fmax
#define fmin __builtin_fmin
#define ldexp __builtin_ldexp

template <typename T>
T min(T a, T b) {
  return b < a ? b : a;
}
template <typename T>
T max(T a, T b) {
  return a < b ? b : a;
}

// Threads take turns, so nothing can come between a read and a write.
template <typename T>
void atomicMax(T* at, T value) {
  *at = max(*at, value);
}

template <typename T>
void atomicAdd(T* at, T value) {
  *at += value;
}

template <typename T>
void atomicOr(T* at, T value) {
  *at |= value;
}

// From scheduler.cc.
extern "C" {
extern struct Coordinate {
  unsigned x;
} blockIdx, threadIdx, blockDim, gridDim;
extern char shared_memory[];
void __syncthreads();
void __syncwarp();
void MultiplyInWarp(const float (&values)[6][2], float (&sums)[4]);
void StartCopy(char* to, const void* from, int bytes, bool exists);
void CommitCopies();
void FinishCopies(int pending);
}

// Shows `use` what each thread of the warp offers.
template <typename T, typename Use>
void ShareInWarp(T offer, Use use) {
  static T offers[32][32];
  const unsigned warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  offers[warp][lane] = offer;
  __syncwarp();
  use(offers[warp], lane);
  __syncwarp();
}

template <typename T>
T __shfl_xor_sync(unsigned, T value, int mask) {
  ShareInWarp(value, [&](const T* offers, int lane) { value = offers[lane ^ mask]; });
  return value;
}

template <typename T>
T __shfl_sync(unsigned, T value, int from) {
  ShareInWarp(value, [&](const T* offers, int) { value = offers[from]; });
  return value;
}
