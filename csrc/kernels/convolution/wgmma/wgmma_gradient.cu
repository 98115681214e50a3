// The kernel gradient of a wide convolution, on Hopper's warpgroup products.
//
// For each tap it is a matrix product of features by channels, summed over slots. Three warpgroups
// start one tile's products, and meanwhile bring in the next tile through its prologues. Each split
// leaves a partial filter, and those are added in a fixed order.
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
#pragma unroll 1
  for (int step = 0; step < TILE / 8; ++step) {
    const uint32 rows = stage + (step * 8 + lane % 4 * 2) * kRowBytes;
    const uint32 image =
        rows + TapGroup::Shift(share.h, share.w) * kRowBytes + Own::Image(warp / 2);
    const auto members = Load<2>(offsets + step * 8 + lane % 4 * 2);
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
          if (members[i] == kAbsent) b[i][0] = b[i][1] = 0;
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

// The two scales of a product together. The limits keep the rescaled sums within f32's range.
constexpr int kLeastProductExponent = 0, kMostProductExponent = 68;

struct Scales {
  int of_image = kFirstExponent, of_output = kFirstExponent;

  int Product() const { return kIsF32 ? of_image + of_output : 0; }

  // A border's zeros in the output would turn an infinity in the image into NaN, at taps that never
  // read it. So none suit such a tile, in any type.
  bool Suit(const Range (&ranges)[2]) const {
    return kIsF32 ? ranges[0].Fits(of_image) && ranges[1].Fits(of_output)
                  : ranges[0].HasFinitePairs();
  }
};

inline void Rescale(Sums& sums, int exponent) {
  UNROLLED for (int i = 0; i < RUNS * 32; ++i)
    sums[i] *= PowerOfTwo(exponent);
}

// Sums in TF32 may be too large to be scaled again, so it only lists the tiles that need it. It
// says how many they are.
inline int SumHalves(GradientProducer& producer, const Share& share, uint32 stages, float* partials,
                     int* deferred) {
  using ForImage = HalvesFor<Prologue>;
  using ForOutput = HalvesFor<OutputPrologue>;
  auto& exchange =
      *reinterpret_cast<RangeExchange<kThreadsPerBlock / 32, 2>*>(SwizzledSharedMemory());
  const Unit& unit = producer.unit;
  Sums sums = {};
  Scales scales;
  const auto tile_at = [&](int tile) { return tile < unit.end ? tile : kTiles; };
  int count = 0, side = 0;
  bool is_pending = false, is_new = true;  // The other stage's products, and this tile.
  producer.Locate(0, tile_at(unit.first)), producer.Locate(1, tile_at(unit.first + 1));
  producer.Restart<ForImage, ForOutput>();
  int tile = unit.first;
  // If this loop might be skipped, ptxas waits for each product before it starts the next.
#pragma unroll 1
  do {
    const uint32 stage = stages + side * kStageBytes, other = stages + (side ^ 1) * kStageBytes;
    Range ranges[2];
    PinRegisters(sums);
    const Products products(other, share, is_pending);
#ifndef EARLY
#define EARLY 1
#endif
#ifndef EVERY
#define EVERY 1
#endif
    producer.Fill(
        stage, tile, ForImage{ranges[0], PowerOfTwo(scales.of_image)},
        ForOutput{ranges[1], PowerOfTwo(scales.of_output)}, is_new, [&](int step, int steps) {
          // A warp stalls if it starts many products at once. They should end before its last step
          // does.
          const int parts = STAGED ? Greater((steps - EARLY + EVERY - 1) / EVERY, 1) : steps;
          if (!STAGED)
            products.Start(step, parts, sums);
          else if (step % EVERY == 0 && step / EVERY < parts)
            products.Start(step / EVERY, parts, sums);
          if (step == 0) producer.Locate(2, tile_at(tile + 2));
        });
    FenceAsyncProxy();
    WaitForWgmma<0>();
    PinRegisters(sums);
    is_pending = !AnyOfWarps<kThreadsPerBlock>(!scales.Suit(ranges));
    if (kIsF32 && !is_pending) {
      exchange.Combine(ranges, threadIdx.x / 32);
      const Scales best{Uniform(ranges[0].Exponent(scales.of_image)),
                        Uniform(ranges[1].Exponent(scales.of_output))};
      is_new = !Uniform(best.Suit(ranges) && kLeastProductExponent <= best.Product() &&
                        best.Product() <= kMostProductExponent);
      if (!is_new) {
        Rescale(sums, best.Product() - scales.Product());
        scales = best;
        producer.Restart<ForImage, ForOutput>();
        continue;
      }
    }
    if (!is_pending && threadIdx.x == 0) deferred[count] = tile;
    count += !is_pending, side ^= 1, is_new = true, ++tile;
    producer.Advance();
  } while (tile < unit.end);
  PinRegisters(sums);
  Products(stages + (side ^ 1) * kStageBytes, share, is_pending).Start(0, 1, sums);
  WaitForWgmma<0>();
  PinRegisters(sums);
  Rescale(sums, -scales.Product());
  WritePartials<false>(unit, share, sums, partials);
  return count;
}

inline void SumTf32(GradientProducer& producer, const Share& share, uint32 stages, float* partials,
                    const int* deferred, int count) {
  const auto tile = [&](int i) { return i < count ? deferred[i] : kTiles; };
  Sums sums = {};
  __syncthreads();
  producer.Locate(0, tile(0)), producer.Locate(1, tile(1));
  producer.Restart<ToTf32, ToTf32>();
#pragma unroll 1
  for (int i = 0; i < count; ++i, producer.Advance()) {
    producer.Locate(2, tile(i + 2));
    producer.Fill(stages, tile(i), ToTf32(), ToTf32(), false, Nothing());
    __syncthreads();
    if (share.runs) AddTf32(stages, producer.Offsets(0) + kHaloRows, share, sums);
    __syncthreads();
  }
  WritePartials<true>(producer.unit, share, sums, partials);
}

RESIDENT_KERNEL(1) wgmma_gradient(GRADIENT_PARAMETERS float* workspace, int64, int64) {
  const Unit unit;
  if (!Share(unit, 0).runs) return;  // Its group has fewer taps than the first.
  const Share share(unit, Uniform(threadIdx.x / 128));
  const uint32 stages = SharedAddress(SwizzledSharedMemory()) + kControlBytes;
  float* partials = workspace + unit.split * kPartialSize;
  int* deferred = reinterpret_cast<int*>(workspace + unit.splits * kPartialSize) +
                  blockIdx.x % kUnits * kTiles + unit.first;
  GradientProducer producer{unit, {PROLOGUE_ARGUMENTS}, {OUTPUT_PROLOGUE_ARGUMENTS}, image, output};
  const int count = SumHalves(producer, share, stages, partials, deferred);
  if (unit.has_sums) producer.WriteSums(partials + kFilterSize);
  if (count) SumTf32(producer, share, stages, partials, deferred, count);
  WaitForCopies<0>();
}

KERNEL wgmma_add(GRADIENT_PARAMETERS const float* partials, int64 splits, int64 columns) {
  AddPartials<4>(partials, splits, kPartialSize, columns, [&](int i, float sum) {
    if (i >= kFilterSize) return WriteOutputSum({OUTPUT_PROLOGUE_ARGUMENTS}, i - kFilterSize, sum);
    const int feature = Take(i, FEATURES), channel = Take(i, CHANNELS);
    filter[FilterIndex(feature, channel, i)] = sum;
  });
}
