// The kernel gradient of a wide convolution, on Hopper's warpgroup products.
//
// For each tap it is a matrix product of features by channels, summed over slots. Four warps bring
// in the tiles through their prologues, and three warpgroups multiply. Each split leaves a partial
// filter, and those are added in a fixed order.
//
// An f32 tile is multiplied as f16 if its ranges fit, and else as TF32.
#include "kernels/convolution/wgmma/gradient_producer.cuh"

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

template <int kRuns = RUNS>
void AddHalves(uint32 stage, const Share& share, Sums& sums) {
  if constexpr (kHasShortShares && kRuns > 1) {
    if (share.runs < kRuns) return AddHalves<kRuns - 1>(stage, share, sums);
  }
  constexpr int kPitch = kRuns > 1 ? kRunPitch<false> : kRowBytes, kStepSlots = 16;
  const uint64 a = Descriptor(stage + Stage<false>::Output(share.feature_block), kRowBytes);
  const uint64 b = Descriptor(stage + TapGroup::Shift(share.h, share.w) * kRowBytes, kPitch);
  PinRegisters(sums);
  FenceWgmma();
  UNROLLED for (int slot = 0; slot < TILE; slot += kStepSlots) {
    const int ahead = slot * kRowBytes / 16;
    MultiplyBlocks<Half, true, kRuns>(a + ahead, b + ahead, kPitch, sums);
  }
  CommitWgmma();
  WaitForWgmma<0>();
  PinRegisters(sums);
}

// wgmma cannot transpose TF32, so each warp loads its own operands for mma.sync: all the features,
// and 16 channels of each run. A thread's two slots are neighbours, which keeps the loads in
// different banks.
inline void AddTf32(uint32 stage, int first_slot, const Share& share, Sums& sums) {
  using Own = Stage<true>;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32 % 4;
  const SegmentOffsets<Results> members(first_slot, 0);
#pragma unroll 1
  for (int step = 0; step < kTf32Slots / 8; ++step) {
    const uint32 rows = stage + (step * 8 + lane % 4 * 2) * kRowBytes;
    const uint32 image =
        rows + TapGroup::Shift(share.h, share.w) * kRowBytes + Own::Image(warp / 2);
    const bool is_member[2] = {members(step, 0) != kAbsent, members(step, 1) != kAbsent};
    UNROLLED for (int matrix = 0; matrix < 2; ++matrix) {
      uint32 a[2][4];
      UNROLLED for (int i = 0; i < 2; ++i)
        LoadShared(Swizzled(rows + Own::Output(2 * share.feature_block + matrix) + i * kRowBytes,
                            lane / 4),
                   a[i]);
      UNROLLED for (int run = 0; run < RUNS; ++run) {
        if (kHasShortShares && run >= share.runs) break;
        uint32 b[2][2];
        UNROLLED for (int i = 0; i < 2; ++i) {
          const uint32 row = image + run * kRunPitch<true> + i * kRowBytes;
          LoadShared(Swizzled(row, warp % 2 * 4 + lane / 8) + lane / 4 % 2 * 8, b[i]);
          if (!is_member[i]) b[i][0] = b[i][1] = 0;
        }
        UNROLLED for (int i = 0; i < 4; ++i) {
          const int m = i / 2 * 2, n = i % 2;
          Multiply(float(), {a[0][m], a[0][m + 1], a[1][m], a[1][m + 1]}, b[0][n], b[1][n],
                   reinterpret_cast<float (&)[4]>(sums[run * 32 + matrix * 16 + 4 * i]));
        }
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
      float& partial = tap[channel * FEATURES + feature];
      partial = kIsTf32 ? partial + sums[run * 32 + i] : sums[run * 32 + i];
    }
  }
}

inline void Consume(const Control& control, StageRing ring, const Unit& unit, const Share& share,
                    float* partials) {
  const auto next_exponent = [&] {
    ring.WaitUntilFull();
    return Uniform(control.exponents[ring.stage]);
  };
  Sums sums = {};
  int exponent, held = 0;  // That of the sums' scale.
#pragma unroll 1
  for (;; ArriveAsWarp(ring.Empty()), ring.Advance()) {
    exponent = next_exponent();
    if (const int wanted = exponent < kInTf32 ? exponent : 0; kIsF32 && wanted != held) {
      UNROLLED for (int i = 0; i < RUNS * 32; ++i)
        sums[i] *= PowerOfTwo(wanted - held);
      held = wanted;
    }
    if (exponent >= kInTf32) break;
    if (share.runs) AddHalves(ring.Buffer(), share, sums);
  }
  WritePartials<false>(unit, share, sums, partials);
  if (exponent == kNoMore) return;

  Sums in_tf32 = {};
#pragma unroll 1
  do {
    if (share.runs) AddTf32(ring.Buffer(), control.slots[ring.stage], share, in_tf32);
    ArriveAsWarp(ring.Empty()), ring.Advance();
  } while (next_exponent() != kNoMore);
  SyncWarps<32 * kConsumerWarps>();
  WritePartials<true>(unit, share, in_tf32, partials);
}

RESIDENT_KERNEL(1) wgmma_gradient(GRADIENT_PARAMETERS float* workspace, int64, int64) {
  const Unit unit;
  if (!Share(unit, 0).runs) return;  // Its group has fewer taps than the first.
  Control& control = *reinterpret_cast<Control*>(SwizzledSharedMemory());
  const StageRing ring(SharedAddress(&control) + kControlBytes, control.barriers);
  if (threadIdx.x == 0) control.barriers.Init(kProducers / 32, kConsumerWarps);
  __syncthreads();

  float* partials = workspace + unit.split * kPartialSize;
  const int warp = Uniform(threadIdx.x / 32);
  if (warp < kConsumerWarps) {
    Consume(control, ring, unit, Share(unit, warp / 4), partials);
  } else {
    constexpr int kOffsetsStart = kLayout.offsets;
    auto* offsets = reinterpret_cast<TileOffsets*>(SwizzledSharedMemory() + kOffsetsStart);
    int* deferred = reinterpret_cast<int*>(workspace + unit.splits * kPartialSize);
    GradientProducer producer{
        control, offsets, ring, unit, {PROLOGUE_ARGUMENTS}, {OUTPUT_PROLOGUE_ARGUMENTS},
        image,   output};
    producer.ProduceTiles(deferred + blockIdx.x * ((kTiles + unit.splits - 1) / unit.splits));
    if (unit.has_sums) producer.WriteSums(partials + kFilterSize);
  }
}

KERNEL wgmma_add(GRADIENT_PARAMETERS const float* partials, int64 splits, int64 columns) {
  AddPartials<4>(partials, splits, kPartialSize, columns, [&](int i, float sum) {
    if (i >= kFilterSize) return WriteOutputSum({OUTPUT_PROLOGUE_ARGUMENTS}, i - kFilterSize, sum);
    const int feature = Take(i, FEATURES), channel = Take(i, CHANNELS);
    filter[FilterIndex(feature, channel, i)] = sum;
  });
}
