// The kernel gradient of a wide convolution, on Hopper's warpgroup products.
//
// For each tap it is a matrix product of features by channels, summed over slots. Three warpgroups
// start one tile's products, and meanwhile bring in the next tile through its prologues. Each split
// leaves a partial filter, and those are added in a fixed order.
//
// An f32 tile is multiplied as f16 if its ranges fit, and else as TF32.
#include "kernels/convolution/wgmma/gradient_producer.cuh"
#include "kernels/convolution/wgmma/gradient_products.cuh"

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
  // The rest are then not even tried, unless the prologue's sums need that.
  const auto is_hopeless = [&] {
    return !kOutputSums && count > 2 && 4 * count > 3 * (tile - unit.first);
  };
  // If this loop might be skipped, ptxas waits for each product before it starts the next.
#pragma unroll 1
  do {
    const uint32 stage = stages + side * kStageBytes, other = stages + (side ^ 1) * kStageBytes;
    Range ranges[2];
    PinRegisters(sums);
    const Products products(other, share, is_pending);
    producer.Fill(stage, tile, ForImage{ranges[0], PowerOfTwo(scales.of_image)},
                  ForOutput{ranges[1], PowerOfTwo(scales.of_output)}, is_new,
                  [&](int step, int steps) {
                    // A warp stalls if it starts many products at once.
                    constexpr int kStepsAPart = STAGED ? 2 : 1;
                    if (step % kStepsAPart == 0 && step / kStepsAPart < steps / kStepsAPart)
                      products.Start(step / kStepsAPart, steps / kStepsAPart, sums);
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
  } while (tile < unit.end && !is_hopeless());
  for (; tile < unit.end; ++tile, ++count) {
    if (threadIdx.x == 0) deferred[count] = tile;
  }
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
