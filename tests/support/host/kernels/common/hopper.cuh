// Takes the place of the file of this name in csrc. hopper.cc does the work.
#pragma once

#include "kernels/common/types.cuh"

extern "C" {
void InitBarrier(uint32 barrier, int arrivals);
void Arrive(uint32 barrier);
void WaitForPhase(uint32 barrier, uint32 parity);
void BulkCopy(uint32 to, const void* from, uint32 bytes, uint32 barrier);
void SyncSomeThreads(unsigned threads);
void StartWgmma(char type, int columns, bool is_transposed, uint32 a, uint32 b, float* sums);
void CommitWgmma();
void FinishWgmma(int pending);
}

inline char* SwizzledSharedMemory() { return shared_memory; }
inline uint32 SharedAddress(const void* at) { return static_cast<const char*>(at) - shared_memory; }

template <int kCount>
void StoreShared(uint32 at, const uint32 (&words)[kCount]) {
  if (at % sizeof(words)) __builtin_trap();
  __builtin_memcpy(shared_memory + at, words, sizeof(words));
}
template <int kCount>
void LoadShared(uint32 at, uint32 (&words)[kCount]) {
  if (at % sizeof(words)) __builtin_trap();
  __builtin_memcpy(words, shared_memory + at, sizeof(words));
}

inline void AddVector(float* sums, float a, float b, float c, float d) {
  if (reinterpret_cast<uint64>(sums) % 16) __builtin_trap();
  sums[0] += a, sums[1] += b, sums[2] += c, sums[3] += d;
}

inline uint32 MaxInWarp(uint32 value) {
  ShareInWarp(value, [&](const uint32* offers, int) {
    for (int lane = 0; lane < 32; ++lane) value = max(value, offers[lane]);
  });
  return value;
}

inline int JustBelow(float value, float weight) {
  const uint32 bits = __float_as_uint(fabs(value * weight));
  return bits >= 0x7f800000 ? bits : bits > 1 ? bits - 1 : 0x80000001 - bits;
}

template <typename T>
T Opaque(T value) {
  return value;
}

inline void StoreIf(bool wanted, void* at, uint32 word) {
  if (wanted) *static_cast<uint32*>(at) = word;
}
inline void StoreIf(bool wanted, void* at, float first, float second) {
  if (wanted)
    *static_cast<uint64*>(at) = __float_as_uint(first) | uint64(__float_as_uint(second)) << 32;
}

template <int kCount>
void ShrinkRegisters() {}
template <int kCount>
void GrowRegisters() {}

template <int kThreads>
void SyncWarps() {
  SyncSomeThreads(kThreads);
}

template <int kThreads>
bool AnyOfWarps(bool wants) {
  static bool any;
  SyncSomeThreads(kThreads), any = false;
  SyncSomeThreads(kThreads), any |= wants;
  SyncSomeThreads(kThreads);
  return any;
}

inline void FenceAsyncProxy() {}
inline void FenceWgmma() {}
inline void PinRegister(float&) {}

template <int kPending>
void WaitForWgmma() {
  FinishWgmma(kPending);
}

constexpr char LetterOf(float16) { return 'h'; }
constexpr char LetterOf(bfloat16) { return 'b'; }
constexpr char LetterOf(float) { return 't'; }

template <int kColumns, bool kTransposed, typename Operand>
void Wgmma(Operand type, uint32 a, uint32 b, float* sums) {
  StartWgmma(LetterOf(type), kColumns, kTransposed, a, b, sums);
}
