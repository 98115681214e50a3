// A warpgroup's products for the kernel gradient, in 16 bits and in TF32.
#pragma once

#include "kernels/convolution/wgmma/gradient.cuh"

// A thread has 32 sums for each run.
using Sums = float[RUNS * 32];

// From one run's first row to the next's.
template <bool kIsTf32>
constexpr int kRunPitch = CHANNEL_BLOCKS > 1 ? Stage<kIsTf32>::Image(Stage<kIsTf32>::kMatrices)
                                             : AxisOf(2).reach* kRowBytes;

constexpr bool kHasShortShares = CHANNEL_BLOCKS > 1
                                     ? CeilDiv(CHANNELS, kChunkChannels) % RUNS
                                     : AxisOf(2).Taps(0) % RUNS ||
                                           AxisOf(2).Taps(AxisOf(2).groups - 1) % RUNS;

// A stage's products, which are started in parts.
struct Products {
  static constexpr int kPitch = RUNS > 1 ? kRunPitch<false> : kRowBytes, kStepSlots = 16,
                       kSteps = TILE / kStepSlots;
  const uint32 a, b;
  const int runs;

  Products(uint32 stage, const Share& share, bool is_wanted)
      : a(Uniform(Descriptor(stage + Stage<false>::Output(share.feature_block), kRowBytes))),
        b(Uniform(Descriptor(stage + TapGroup::Shift(share.h, share.w) * kRowBytes, kPitch))),
        runs(Uniform(is_wanted ? share.runs : 0)) {}

  template <int kRuns = RUNS>
  void Start(int part, int parts, Sums& sums) const {
    if (kHasShortShares ? runs == kRuns : runs) {
      FenceWgmma();
      UNROLLED for (int step = 0; step < kSteps; ++step) {
        const int ahead = step * kStepSlots * kRowBytes / 16;
        if (step * parts / kSteps == part)
          MultiplyBlocks<Half, true, kRuns>(a + ahead, b + ahead, kPitch, sums);
      }
      CommitWgmma();
    } else if constexpr (kHasShortShares && kRuns > 1) {
      Start<kRuns - 1>(part, parts, sums);
    }
  }
};

// wgmma cannot transpose TF32, so each warp loads its own operands for mma.sync: all the features,
// and 16 channels of each run. A thread's two slots are neighbours, which keeps the loads in
// different banks.
inline void AddTf32(uint32 stage, const int* offsets, const Share& share, Sums& sums) {
  using Own = Stage<true>;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32 % 4;
  const uint32 rows = stage + lane % 4 * 2 * kRowBytes;
  const uint32 image = rows + TapGroup::Shift(share.h, share.w) * kRowBytes + Own::Image(warp / 2);
  // A step of eight slots keeps the swizzle.
  uint32 outputs[2], images[RUNS][2];
  UNROLLED for (int i = 0; i < 2; ++i) {
    outputs[i] =
        Opaque(Swizzled(rows + Own::Output(2 * share.feature_block) + i * kRowBytes, lane / 4));
    UNROLLED for (int run = 0; run < RUNS; ++run) {
      const uint32 row = image + (run < share.runs ? run * kRunPitch<true> : 0) + i * kRowBytes;
      images[run][i] = Opaque(Swizzled(row, warp % 2 * 4 + lane / 8) + lane / 4 % 2 * 8);
    }
  }
#pragma unroll 2
  for (int slot = 0; slot < TILE; slot += 8) {
    const auto members = Load<2>(offsets + slot + lane % 4 * 2);
    uint32 b[RUNS][2][2];
    UNROLLED for (int i = 0; i < 2 * RUNS; ++i) {
      auto& pair = b[i / 2][i % 2];
      LoadShared(images[i / 2][i % 2] + slot * kRowBytes, pair);
      if (members[i % 2] == kAbsent) pair[0] = pair[1] = 0;
    }
    UNROLLED for (int matrix = 0; matrix < 2; ++matrix) {
      uint32 a[2][4];
      UNROLLED for (int i = 0; i < 2; ++i)
        LoadShared(outputs[i] + (matrix * TILE + slot) * kRowBytes, a[i]);
      UNROLLED for (int i = 0; i < 4 * RUNS; ++i) {
        const int run = i / 4, m = i & 2, n = i % 2;
        Multiply(float(), {a[0][m], a[0][m + 1], a[1][m], a[1][m + 1]}, b[run][0][n], b[run][1][n],
                 reinterpret_cast<float (&)[4]>(sums[run * 32 + matrix * 16 + i % 4 * 4]));
      }
    }
  }
}

// A partial filter lies by tap, channel and feature. The sums in TF32 are added to the others.
template <bool kIsTf32>
void WritePartials(const Unit& unit, const Share& share, const Sums& sums, float* partials) {
  const int row = threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2, warp = threadIdx.x / 32 % 4;
  UNROLLED for (int run = 0; run < RUNS; ++run) {
    if (run >= share.runs) break;
    float* const tap =
        partials + unit.group.Tap(share.h, share.w + run % kRowTaps) * (CHANNELS * FEATURES);
    UNROLLED for (int i = 0; i < 32; ++i) {
      const int feature = unit.feature + share.feature_block * kChunkChannels +
                          (kIsTf32 ? i / 16 * 32 + row * 4 + i / 8 % 2 * 2 + i / 2 % 2
                                   : warp * 16 + i / 2 % 2 * 8 + row);
      const int channel =
          unit.channel + run / kRowTaps * kChunkChannels +
          (kIsTf32 ? warp * 16 + (column + i % 2) * 2 + i / 4 % 2 : i / 4 * 8 + column + i % 2);
      if (feature >= FEATURES || channel >= CHANNELS) continue;
      float* const partial = tap + channel * FEATURES + feature;
      const float* const own = sums + run * 32 + i;
      if constexpr (!kIsTf32) {
        *partial = *own;
      } else if (i / 8 % 2 == 0 && i / 2 % 2 == 0) {
        // No other thread adds to it. But ptxas would wait for each plain load in turn.
        AddVector(partial, own[0], own[2], own[8], own[10]);
      }
    }
  }
}
