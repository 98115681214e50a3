// The instructions that C++ cannot express. The tests replace this file to run kernels on a CPU.
#pragma once

#include "kernels/common/types.cuh"

inline float16::float16(float value) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value)); }

inline float16::operator float() const {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

inline void SplitWord(uint32 word, uint16& low, uint16& high) {
  asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(word));
}

// Predicated, where the compiler might branch, which would keep later loads from starting early.
inline void MultiplyAddIf(bool wanted, float a, float b, float& sum) {
  asm("{.reg .pred p; setp.ne.s32 p, %3, 0; @p fma.rn.f32 %0, %1, %2, %0;}"
      : "+f"(sum)
      : "f"(a), "f"(b), "r"(int(wanted)));
}

// As XLA divides: within two roundings, over the whole range, and without a branch.
inline float Divide(float a, float b) {
  float quotient;
  asm("div.full.f32 %0, %1, %2;" : "=f"(quotient) : "f"(a), "f"(b));
  return quotient;
}

// These flush subnormal numbers, which spares each a test and two products.
inline float FastExp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
inline float FastReciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Atomically, to two neighbours of which the first is aligned as a pair.
inline void AddPair(float* sums, float first, float second) {
#if __CUDA_ARCH__ >= 900
  asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(sums), "f"(first), "f"(second));
#else
  atomicAdd(sums, first), atomicAdd(sums + 1, second);
#endif
}

constexpr int kPrefetchedBytes = 64;
inline void PrefetchToL2(const void* at) { asm volatile("prefetch.global.L2 [%0];" ::"l"(at)); }

inline char* DynamicSharedMemory() {
  extern __shared__ __align__(128) char memory[];
  return memory;
}

#if __CUDA_ARCH__ >= 800
// Loads four 8x8 matrices. Each thread names one row, and gets two neighbours from each matrix.
template <bool kTransposed>
void LoadMatrices(const uint16* row, uint32 (&to)[4]) {
  const uint32 address = __cvta_generic_to_shared(row);
#define LOAD_MATRICES(HOW)                                                            \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" HOW ".shared.b16 {%0,%1,%2,%3}, [%4];" \
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])                   \
               : "r"(address)                                                         \
               : "memory")
  if (kTransposed) {
    LOAD_MATRICES(".trans");
  } else {
    LOAD_MATRICES("");
  }
}

// A warp's sums[16, 8] += a[16, 16] * b[16, 8].
#define DEFINE_MULTIPLY(TYPE, NAME)                                                         \
  inline void Multiply(TYPE, const uint32(&a)[4], uint32 b0, uint32 b1, float (&sums)[4]) { \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." NAME "." NAME                              \
        ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"                        \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                        \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));                    \
  }
DEFINE_MULTIPLY(bfloat16, "bf16")
DEFINE_MULTIPLY(float16, "f16")

// In TF32: sums[16, 8] += a[16, 8] * b[8, 8].
inline void Multiply(float, const uint32 (&a)[4], uint32 b0, uint32 b1, float (&sums)[4]) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
      "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

inline uint32 RoundToTf32(uint32 bits) {
#if __CUDA_ARCH__ >= 900  // Here this is one instruction, and the other form is two.
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
#else
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
#endif
  return bits;
}

// Starts to copy 4, 8 or 16 bytes into shared memory, or to write zeros there.
template <int kBytes>
void CopyAsync(char* to, const void* from, bool exists) {
  const uint32 address = __cvta_generic_to_shared(to), bytes = exists ? kBytes : 0;
  if constexpr (kBytes == 16) {  // Only this size can bypass the L1 cache.
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(from),
                 "r"(bytes));
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(address), "l"(from),
                 "n"(kBytes), "r"(bytes));
  }
}

inline void CommitCopies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Until only this many of the thread's committed groups are left.
template <int kPending>
void WaitForCopies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}
#endif
