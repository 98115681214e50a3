// The kernel gradient of a convolution with few channels, on tensor cores.
//
// For each tap it is a matrix product of channels by features, summed over positions. A warp keeps
// in registers a CHUNK of taps by CHANNEL_TILES by FEATURE_TILES tiles of 16. A block has WARPS of
// those along the taps, channels and features, and SHARERS of each that share a tile's positions.
// `splits` blocks share the tiles. Every sum has a fixed order, so the result is deterministic.
// With BIAS it also sums the output over its positions, which is the bias's gradient.
#include "kernels/common/partial_sums.cuh"
#include "kernels/common/sliding_axis.cuh"

constexpr int Chunks(int axis) { return CeilDiv(Pick(axis, WINDOW), Pick(axis, CHUNK)); }
// The taps that fill up a last chunk are summed, and dropped.
constexpr int Window(int axis) { return Chunks(axis) * Pick(axis, CHUNK); }

#include "kernels/convolution/tensor_core_tiles.cuh"

constexpr int kChunkDepth = Pick(0, CHUNK), kChunkHeight = Pick(1, CHUNK),
              kChunkWidth = Pick(2, CHUNK);
constexpr int kTapWarps = Pick(0, WARPS), kChannelWarps = Pick(1, WARPS),
              kFeatureWarps = Pick(2, WARPS);
constexpr int kOwners = kTapWarps * kChannelWarps * kFeatureWarps;
constexpr int kBlockChannels = 16 * CHANNEL_TILES * kChannelWarps;
constexpr int kBlockFeatures = 16 * FEATURE_TILES * kFeatureWarps;
constexpr int kChunks = Chunks(0) * Chunks(1) * Chunks(2), kTapBlocks = CeilDiv(kChunks, kTapWarps);
constexpr int kChannelBlocks = CeilDiv(CHANNELS, kBlockChannels);
constexpr int kFeatureBlocks = CeilDiv(FEATURES, kBlockFeatures);
constexpr int kUnits = GROUPS * kTapBlocks * kChannelBlocks * kFeatureBlocks;
// Of one warp. Each product gives a thread 4 sums.
constexpr int kProducts =
    kChunkDepth * kChunkHeight * kChunkWidth * CHANNEL_TILES * FEATURE_TILES * 2;
constexpr int kBlockSums = kOwners * kProducts * 128;

constexpr GradientLayout kLayout(kHalo, kElementBytes, ROWS, kBlockChannels / 16,
                                 kBlockFeatures / 16, kBlockSums, SHARERS, STAGES,
                                 BIAS* kThreadsPerBlock);
constexpr int kStep = kLayout.step, kSteps = kLayout.steps;
constexpr int kImagePitch = kLayout.image_pitch, kOutputPitch = kLayout.output_pitch;
constexpr int kImageBytes = kLayout.image_bytes, kStageBytes = kLayout.stage_bytes;
constexpr int kPartials = kLayout.partials;
static_assert(kLayout.shared_bytes <= SHARED_BYTES);

using Sums = float[kProducts][4];

// What one warp sums.
struct Share {
  int feature, channel;  // Its first, within the block's.
  int block_feature, block_channel, chunk, group;

  Share(int unit, int owner)
      : feature(Take(owner, kFeatureWarps) * 16 * FEATURE_TILES),
        channel(Take(owner, kChannelWarps) * 16 * CHANNEL_TILES),
        block_feature(Take(unit, kFeatureBlocks) * kBlockFeatures),
        block_channel(Take(unit, kChannelBlocks) * kBlockChannels),
        chunk(Take(unit, kTapBlocks) * kTapWarps + (kTapWarps > 1 ? owner : 0)),
        group(unit) {}

  int FirstTap(int axis) const {
    const int inner = axis == 0 ? Chunks(1) * Chunks(2) : axis == 1 ? Chunks(2) : 1;
    return unsigned(chunk) / inner % Chunks(axis) * Pick(axis, CHUNK);
  }
};

constexpr int ProductIndex(int d, int h, int w, int channel_tile, int feature_tile) {
  const int tap = (d * kChunkHeight + h) * kChunkWidth + w;
  return ((tap * CHANNEL_TILES + channel_tile) * FEATURE_TILES + feature_tile) * 2;
}

// A thread's part in loading 16 channels at a step's positions, transposed: the first operand of a
// product. In 16 bits a thread names one row of an ldmatrix. f32 has no such instruction, so a
// thread loads two neighbouring channels at two positions.
struct ImageLoad {
  static constexpr int kPositions = kElementBytes / 2;

  static int Position(int i) {
    const int lane = threadIdx.x % 32;
    return kElementBytes == 2 ? lane / 16 * 8 + lane % 8 : lane % 4 + 4 * i;
  }
  static int Byte() {
    return kElementBytes == 2 ? threadIdx.x / 8 % 2 * 16 : threadIdx.x % 32 / 4 * 8;
  }
  // Of a product's row.
  static constexpr int Channel(int row) { return kElementBytes == 2 ? row : row % 8 * 2 + row / 8; }

  const char* at[kPositions];

  void operator()(int offset, uint32 (&to)[4]) const {
    if constexpr (kElementBytes == 2) {
      LoadMatrices<true>(reinterpret_cast<const uint16*>(at[0] + offset), to);
    } else {
      UNROLLED for (int i = 0; i < kPositions; ++i) {
        const auto pair = Load<2>(reinterpret_cast<const uint32*>(at[i] + offset));
        to[2 * i] = pair[0], to[2 * i + 1] = pair[1];
      }
      RoundForTensorCores(to);
    }
  }
};

// Loads 16 features as the second operands of two products. Each gets neighbouring registers,
// because otherwise every product would first move them.
inline void LoadOutput(const char* step, uint32 (&to)[4]) {
  const int lane = threadIdx.x % 32;
  if constexpr (kElementBytes == 2) {
    const char* row = step + lane % 16 * kOutputPitch + lane / 16 * 16;
    LoadMatrices<true>(reinterpret_cast<const uint16*>(row), to);
  } else {
    UNROLLED for (int i = 0; i < 4; ++i) {
      const char* position = step + (lane % 4 + i % 2 * 4) * kOutputPitch;
      to[i] = reinterpret_cast<const uint32*>(position)[lane / 4 + i / 2 * 8];
    }
    RoundForTensorCores(to);
  }
}

inline void AddStep(const ImageLoad& load_image, const char* output, const Share& share,
                    Sums& sums) {
  uint32 outputs[ROWS][FEATURE_TILES][4];
  UNROLLED for (int i = 0; i < ROWS * FEATURE_TILES; ++i) {
    const int r = i / FEATURE_TILES, n = i % FEATURE_TILES;
    LoadOutput(output + r * kSteps * kStep * kOutputPitch + n * 16 * kElementBytes, outputs[r][n]);
  }
  UNROLLED for (int column = 0; column < kChunkDepth * kChunkWidth * CHANNEL_TILES; ++column) {
    const int m = column % CHANNEL_TILES, w = column / CHANNEL_TILES % kChunkWidth;
    const int d = column / (CHANNEL_TILES * kChunkWidth);
    const int slot = TapSlot(share.FirstTap(0) + d, share.FirstTap(1), share.FirstTap(2) + w);
    UNROLLED for (int row = 0; row < ROWS + kChunkHeight - 1; ++row) {
      uint32 values[4];
      load_image((slot + TapSlot(0, row, 0)) * kImagePitch + m * 16 * kElementBytes, values);
      UNROLLED for (int i = 0; i < ROWS * FEATURE_TILES * 2; ++i) {
        const int half = i % 2, n = i / 2 % FEATURE_TILES, r = i / (2 * FEATURE_TILES), h = row - r;
        if (h < 0 || h >= kChunkHeight) continue;
        Multiply(Element(), values, outputs[r][n][2 * half], outputs[r][n][2 * half + 1],
                 sums[ProductIndex(d, h, w, m, n) + half]);
      }
    }
  }
}

inline void AddTile(const Tile& tile, const char* buffer, const Share& share, int sharer,
                    Sums& sums) {
#pragma unroll 1
  for (int step = sharer; step < kSteps; step += SHARERS) {
    ImageLoad image;
    UNROLLED for (int i = 0; i < ImageLoad::kPositions; ++i) {
      const int base = step * kStep + ImageLoad::Position(i);
      // A member beyond the output has zeros for its features. It reads what the first member does,
      // because its own window could hold a NaN that no true window does.
      const int slot = tile.Result(base, 0).exists ? Member(base).Slot() : 0;
      image.at[i] = buffer + slot * kImagePitch + share.channel * kElementBytes + ImageLoad::Byte();
    }
    const char* output = buffer + kImageBytes + step * kStep * kOutputPitch;
    AddStep(image, output + share.feature * kElementBytes, share, sums);
  }
}

// Without tensor cores, which would round f32. A thread sums one vector of features.
struct BiasSums {
  static constexpr int kVectors = kBlockFeatures / kVectorElements;
  static constexpr int kRows = kThreadsPerBlock / kVectors;

  Pack<float, kVectorElements> sums{};

  void AddTile(const char* outputs) {
    if (threadIdx.x >= kRows * kVectors) return;
#pragma unroll 4
    for (int slot = threadIdx.x / kVectors; slot < ROWS * kSteps * kStep; slot += kRows) {
      const char* at = outputs + slot * kOutputPitch + threadIdx.x % kVectors * 16;
      const auto values = Load<kVectorElements>(reinterpret_cast<const Element*>(at));
      UNROLLED for (int e = 0; e < kVectorElements; ++e)
        sums[e] += values[e];
    }
  }

  void Write(float* partials) const {
    float* shared = reinterpret_cast<float*>(DynamicSharedMemory());
    __syncthreads();
    UNROLLED for (int e = 0; e < kVectorElements; ++e)
      shared[threadIdx.x * kVectorElements + e] = sums[e];
    __syncthreads();
    for (int feature = threadIdx.x; feature < kPartials - kBlockSums; feature += kThreadsPerBlock) {
      float total = 0;
      for (int row = 0; row < kRows && feature < kBlockFeatures; ++row)
        total += shared[row * kBlockFeatures + feature];
      partials[feature] = total;
    }
  }
};

#if BIAS
#define RESULTS Element* __restrict__ filter, Element* __restrict__ bias,
#else
#define RESULTS Element* __restrict__ filter,
#endif

RESIDENT_KERNEL(RESIDENT)
tensor_core_gradient(const Element* __restrict__ image, const Element* __restrict__ output,
                     RESULTS float* __restrict__ workspace, int64 splits) {
  const int unit = blockIdx.x % kUnits, split = blockIdx.x / kUnits, lane = threadIdx.x % 32;
  const int owner = threadIdx.x / 32 % kOwners,
            sharer = SHARERS > 1 ? threadIdx.x / 32 / kOwners : 0;
  const Share share(unit, owner);
  const Index jobs = (kTiles - split + Index(splits) - 1) / Index(splits);
  const auto tile_of = [&](Index job) { return Tile(split + job * Index(splits), 0); };
  const auto pipeline =
      StartPipeline<kStageBytes>(DynamicSharedMemory(), jobs, [&](Index job, char* buffer) {
        const Tile tile = tile_of(job);
        Planes<CHANNELS, kSourcePlane>::Stage<kHaloSlabs, kSlabPositions,
                                              kBlockChannels / kVectorElements, kImagePitch>(
            buffer, image, share.group, share.block_channel,
            [&](int slab, int place) { return tile.Source(slab, place); });
        constexpr int kPadded = kSteps * kStep;
        Planes<FEATURES, kResultPlane>::Stage<ROWS, kPadded, kBlockFeatures / kVectorElements,
                                              kOutputPitch>(
            buffer + kImageBytes, output, share.group, share.block_feature, [&](int row, int base) {
              Located at = tile.Result(base, row);
              at.slot = row * kPadded + base;
              return at;
            });
      });

  Sums sums = {};
  BiasSums bias_sums;
#pragma unroll 1
  for (Index job = 0; job < jobs; ++job) {
    char* buffer = pipeline.Begin(job);
    ActivateHalo<kBlockChannels / kVectorElements, kImagePitch>(buffer);
    if (share.chunk < kChunks) AddTile(tile_of(job), buffer, share, sharer, sums);
    if (BIAS) bias_sums.AddTile(buffer + kImageBytes);
  }
  workspace += int64(blockIdx.x) * kPartials;
  if (BIAS) bias_sums.Write(workspace + kBlockSums);

  // Each sharer passes the running total on through shared memory, and the last one writes it out.
  auto* running =
      reinterpret_cast<Pack<float, 4>*>(DynamicSharedMemory()) + owner * kProducts * 32 + lane;
  auto* partials = reinterpret_cast<Pack<float, 4>*>(workspace) + owner * kProducts * 32 + lane;
#pragma unroll 1
  for (int turn = 0; turn < SHARERS; ++turn) {
    if (SHARERS > 1) __syncthreads();
    if (turn != sharer) continue;
    UNROLLED for (int i = 0; i < kProducts; ++i) {
      Pack<float, 4> total{};
      if (turn > 0) total = running[32 * i];
      UNROLLED for (int e = 0; e < 4; ++e)
        total[e] += sums[i][e];
      if (turn < SHARERS - 1) {
        running[32 * i] = total;
      } else {
        partials[32 * i] = total;
      }
    }
  }
}

KERNEL tensor_core_gradient_finish(const Element*, const Element*,
                                   RESULTS const float* __restrict__ partials, int64 splits) {
  AddPartials(partials, splits, int64(kUnits) * kPartials, 32, [&](int64 element, float sum) {
    int rest = element % kPartials;
#if BIAS
    if (const int own = rest - kBlockSums; own >= 0) {
      const Share share(element / kPartials, 0);
      const int feature = share.block_feature + own;
      if (share.chunk + share.block_channel == 0 && own < kBlockFeatures && feature < FEATURES) {
        bias[share.group * FEATURES + feature] = sum;
      }
      return;
    }
#endif
    const int e = Take(rest, 4), lane = Take(rest, 32), half = Take(rest, 2);
    const int n = Take(rest, FEATURE_TILES), m = Take(rest, CHANNEL_TILES);
    int w = Take(rest, kChunkWidth), h = Take(rest, kChunkHeight), d = Take(rest, kChunkDepth);
    const Share share(element / kPartials, rest);
    d += share.FirstTap(0), h += share.FirstTap(1), w += share.FirstTap(2);
    const int channel =
        share.block_channel + share.channel + 16 * m + ImageLoad::Channel(lane / 4 + e / 2 * 8);
    const int feature =
        share.block_feature + share.feature + 16 * n + half * 8 + lane % 4 * 2 + e % 2;
    if (share.chunk >= kChunks || d >= Depth::window || h >= Height::window || w >= Width::window)
      return;
    if (channel >= CHANNELS || feature >= FEATURES) return;
    const int tap = (d * Height::window + h) * Width::window + w;
    filter[FilterIndex(share.group * FEATURES + feature, channel, tap)] = sum;
  });
}
