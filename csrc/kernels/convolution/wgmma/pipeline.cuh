// Buffers in shared memory that producer warps fill and consumer warps multiply, in turn.
#pragma once

#include "kernels/common/hopper.cuh"
#include "kernels/common/prelude.cuh"
#include "kernels/convolution/wgmma/layout.h"

// The same for a whole warp, in a way that the compiler can see.
inline int Uniform(int value) { return __shfl_sync(~0u, value, 0); }

template <int kStages>
struct Barriers {
  uint64 full[kStages], empty[kStages];

  void Init(int producers, int consumers) {
    for (int i = 0; i < kStages; ++i) {
      InitBarrier(SharedAddress(full + i), producers);
      InitBarrier(SharedAddress(empty + i), consumers);
    }
  }
};

inline void ArriveAsWarp(uint32 barrier) {
  __syncwarp();
  if (threadIdx.x % 32 == 0) Arrive(barrier);
}

// One thread's place among the buffers.
template <int kStages, int kBytes>
struct Ring {
  uint32 buffers, barriers;
  uint32 stage = 0, parity = 0;

  Ring(uint32 buffers, const Barriers<kStages>& own)
      : buffers(buffers), barriers(SharedAddress(&own)) {}

  uint32 Buffer() const { return buffers + stage * kBytes; }
  uint32 Full() const { return barriers + 8 * stage; }
  uint32 Empty() const { return barriers + 8 * (kStages + stage); }

  void WaitUntilFull() const { WaitForPhase(Full(), parity); }
  void WaitUntilEmpty() const { WaitForPhase(Empty(), parity ^ 1); }
  void Advance() {
    if (++stage == kStages) stage = 0, parity ^= 1;
  }
  void Skip(uint32 count) {
    parity ^= (stage + count) / kStages % 2, stage = (stage + count) % kStages;
  }
  void Publish() {
    FenceAsyncProxy();
    ArriveAsWarp(Full());
    Advance();
  }
};

// Where a row's 16-byte vector lies. The swizzle goes by address, so a matrix can start at any row.
inline uint32 Swizzled(uint32 row_address, int vector) {
  return row_address + ((vector ^ row_address / kRowBytes) & 7) * 16;
}

// The lower word for a matrix of swizzled rows. If it is transposed, its blocks of 64 columns lie
// `pitch` bytes apart.
inline uint32 Descriptor(uint32 address, uint32 pitch = 16) {
  return (address & 0x3ffff) / 16 | pitch / 16 << 16;
}

// A warpgroup's sums[64, kBlocks * 64] += a * b, over one step of 32 bytes of the summed axis.
template <typename Operand, bool kTransposed, int kBlocks>
void MultiplyBlocks(uint32 a, uint32 b, uint32 block_pitch, float* sums) {
  constexpr int kAtOnce = kBlocks > 3 ? 2 : kBlocks;
  UNROLLED for (int i = 0; i < kBlocks; i += kAtOnce)
    Wgmma<64 * kAtOnce, kTransposed>(Operand(), a, b + i * block_pitch / 16, sums + 32 * i);
}

template <int kCount>
void PinRegisters(float (&sums)[kCount]) {
  UNROLLED for (int i = 0; i < kCount; ++i)
    PinRegister(sums[i]);
}
