// A convolution with few channels on tensor cores, or going BACKWARD its input gradient.
//
// It is an implicit matrix product of members by result channels. A first stage packs the filter as
// the products take it. Each block then keeps one group's RESULT_TILES times 8 result channels of
// it in shared memory, and shares the tiles with `splits` others. No product has a zero that the
// true filter lacks, except against another zero.
#include "kernels/common/sliding_axis.cuh"

constexpr int Window(int axis) { return Pick(axis, WINDOW); }

#include "kernels/convolution/mma/tensor_core_tiles.cuh"

constexpr int kSourceChannels = BACKWARD ? FEATURES : CHANNELS;
constexpr int kResultChannels = BACKWARD ? CHANNELS : FEATURES;
constexpr GatherLayout kLayout(kHalo, kElementBytes, kTaps, kSourceChannels, kResultChannels,
                               VECTORS, RESULT_TILES, STAGES, kThreadsPerBlock, kEpilogueSumBytes);
constexpr int kChunks = kLayout.chunks, kSteps = kLayout.steps, kPitch = kLayout.pitch;
constexpr int kResultBlocks = kLayout.result_blocks, kFilterBytes = kLayout.filter_bytes;
constexpr int kStageBytes = kLayout.stage_bytes, kUnits = GROUPS * kResultBlocks;
static_assert(kLayout.shared_bytes <= SHARED_BYTES);

// Of 16 bases each, for one warp.
constexpr int kFragments = CeilDiv(kBases, kThreadsPerBlock / 2);
// One load from shared memory brings the weights of this many result tiles.
constexpr int kTilesALoad = RESULT_TILES % 2 ? 1 : 2;
// The columns of this many result tiles are dealt so that a thread ends with neighbouring channels.
constexpr int kTilesAStore = Gcd(RESULT_TILES, kVectorElements / 2);
constexpr int kAccess = CHANNELS_LAST ? Gcd(2 * kTilesAStore, kResultChannels) : 1;
constexpr bool kFillsTiles = kResultChannels % (8 * RESULT_TILES) == 0;

using Sources = Planes<kSourceChannels, kSourcePlane>;
using Results = Planes<kResultChannels, kResultPlane>;
using Sums = float[kFragments][ROWS][RESULT_TILES][4];

constexpr int ResultChannel(int tile, int column) {
  return (tile / kTilesAStore * 4 + column / 2) * 2 * kTilesAStore + tile % kTilesAStore * 2 +
         column % 2;
}

// Words lie by unit, tap, step, load, lane, tile of the load, and vector of the step.
KERNEL tensor_core_pack(GATHER_PARAMETERS uint32* __restrict__ packed) {
  ForEach(int64(kUnits) * kFilterBytes / 4, [&](int64 word) {
    int unit = word / (kFilterBytes / 4), rest = word % (kFilterBytes / 4);
    const int half = Take(rest, 2), inner_tile = Take(rest, kTilesALoad), lane = Take(rest, 32);
    const int tile = Take(rest, RESULT_TILES / kTilesALoad) * kTilesALoad + inner_tile;
    const int vector = 2 * Take(rest, kChunks * kSteps) + half, tap = rest;
    const int result = Take(unit, kResultBlocks) * 8 * RESULT_TILES + ResultChannel(tile, lane / 4);
    Pack<Element, 4 / kElementBytes> pack{};
    UNROLLED for (int i = 0; i < 4 / kElementBytes; ++i) {
      const int source = vector * kVectorElements + lane % 4 * (4 / kElementBytes) + i;
      if (source >= kSourceChannels || result >= kResultChannels) continue;
      const int feature = unit * FEATURES + (BACKWARD ? source : result);
      pack[i] = weights[FilterIndex(feature, BACKWARD ? result : source, tap)];
    }
    const uint32 bits = reinterpret_cast<const uint32&>(pack);
    packed[word] = kElementBytes == 4 ? RoundToTf32(bits) : bits;
  });
}

// One step of channels, at one depth and width of the window and at all of its heights.
inline void AddColumn(const Tile& tile, const char* halo, const int (&bases)[kFragments],
                      const char* weights, bool is_half_step, Sums& sums) {
  constexpr int kStepBytes = RESULT_TILES * 256;
  constexpr int kUnroll = ROWS > 1 || Height::most_taps <= 7 ? Height::most_taps : 1;
  uint32 rows[kFragments][ROWS > 1 ? ROWS + Height::most_taps - 1 : 1][4];
#pragma unroll kUnroll
  for (int h = 0; h < Height::most_taps; ++h) {
    if (Height::phases > 1 && h >= tile.h.taps) break;
    UNROLLED for (int f = 0; f < kFragments; ++f) {
      UNROLLED for (int r = 0; r < ROWS; ++r) {
        if (h > 0 && r < ROWS - 1) continue;
        auto& row = rows[f][ROWS > 1 ? h + r : 0];
        const char* at = halo + bases[f] + (TapSlot(0, h, 0) + r * kRowSlots) * kPitch;
        LoadMatrices<false>(reinterpret_cast<const uint16*>(at), row);
        if (is_half_step) row[2] = row[3] = 0;
        RoundForTensorCores(row);
      }
    }
    const char* tap = weights + tile.h.Tap(h) * (Width::window * kChunks * kSteps * kStepBytes);
    UNROLLED for (int n = 0; n < RESULT_TILES; n += kTilesALoad) {
      const auto b = Load<2 * kTilesALoad>(reinterpret_cast<const uint32*>(tap + n * 256));
      UNROLLED for (int i = 0; i < kFragments * ROWS * kTilesALoad; ++i) {
        const int j = i % kTilesALoad, r = i / kTilesALoad % ROWS, f = i / (kTilesALoad * ROWS);
        Multiply(Element(), rows[f][ROWS > 1 ? h + r : 0], b[2 * j], b[2 * j + 1],
                 sums[f][r][n + j]);
      }
    }
  }
}

inline void AddChunk(const Tile& tile, const char* halo, const int (&bases)[kFragments],
                     const char* weights, Sums& sums) {
  constexpr int kStepBytes = RESULT_TILES * 256;
  constexpr int kColumnProducts = Height::most_taps * kFragments * ROWS * RESULT_TILES;
  constexpr int kUnrollSteps = kSteps * kColumnProducts <= 400 || VECTORS % 2 ? kSteps : 1;
  constexpr int kUnrollWidth =
      Width::most_taps * kSteps * kColumnProducts <= 600 ? Width::most_taps : 1;
#pragma unroll 1
  for (int d = 0; d < (Depth::phases > 1 ? tile.d.taps : Depth::window); ++d) {
#pragma unroll kUnrollWidth
    for (int w = 0; w < Width::most_taps; ++w) {
      if (Width::phases > 1 && w >= tile.w.taps) break;
      const int tap = tile.d.Tap(d) * Height::window * Width::window + tile.w.Tap(w);
#pragma unroll kUnrollSteps
      for (int step = 0; step < kSteps; ++step) {
        AddColumn(tile, halo + TapSlot(d, 0, w) * kPitch + 32 * step, bases,
                  weights + (tap * kChunks * kSteps + step) * kStepBytes,
                  VECTORS % 2 && step == kSteps - 1, sums);
      }
    }
  }
}

using ThreadSums = EpilogueSums<2 * RESULT_TILES>;
using OneSum = ThreadSums::One;

// Apart from Write, and without its branches, so that all the loads are in flight together.
inline void RunEpilogue(const Epilogue& epilogue, const Tile& tile, int group, int first_channel,
                        Sums& sums, ThreadSums& totals) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  UNROLLED for (int i = 0; i < kFragments * 2 * ROWS; ++i) {
    const int r = i % ROWS, half = i / ROWS % 2, f = i / (2 * ROWS);
    const Located at = tile.Result((warp * kFragments + f) * 16 + half * 8 + lane / 4, r);
    const Number share = CountPosition(totals, at.exists);
    UNROLLED for (int k = 0; k < 2 * RESULT_TILES; k += kAccess) {
      const int channel = first_channel + ResultChannel(k / 2, lane % 4 * 2 + k % 2);
      const bool is_channel = kFillsTiles || channel < kResultChannels;
      const auto sum = [&](int e) -> float& {
        return sums[f][r][(k + e) / 2][2 * half + (k + e) % 2];
      };
      float values[kAccess];
      UNROLLED for (int e = 0; e < kAccess; ++e)
        values[e] = sum(e);
      const Site<Index> site = Results::SiteOf(at, group, channel, is_channel);
      const Outputs<Epilogue, kAccess> outputs({epilogue, site}, values);
      if (at.exists & is_channel) outputs.StoreExtras(epilogue, site.offsets[kFull]);
      UNROLLED for (int e = 0; e < kAccess; ++e) {
        sum(e) = outputs.at[0][e];
        AddElement(totals, k + e, outputs, e, share);
      }
    }
  }
}

// Adds up the block's sums for one tile, which is the `part`th of all. The wait for the next tile's
// halo keeps `shared` from being written too early.
inline void WritePartials(ThreadSums& totals, OneSum* shared, Index part, int group,
                          int first_channel, OneSum* partials) {
  constexpr int kWidth = 8 * RESULT_TILES;
  constexpr Index kParts = kTiles * kPhases / kSummedSamples;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  AddLanes<4>(totals);
  UNROLLED for (int k = 0; k < 2 * RESULT_TILES; ++k) {
    if (lane < 4) shared[warp * kWidth + ResultChannel(k / 2, lane * 2 + k % 2)] = totals[k];
  }
  __syncthreads();
  for (int own = threadIdx.x; own < kWidth && first_channel + own < kResultChannels;
       own += kThreadsPerBlock) {
    OneSum total = shared[own];
#pragma unroll 1
    for (int other = 1; other < kThreadsPerBlock / 32; ++other)
      total.Add(shared[other * kWidth + own]);
    const int64 channel = (part / kParts * GROUPS + group) * kResultChannels + first_channel + own;
    partials[channel * kParts + part % kParts] = total;
  }
}

inline void Write(const Tile& tile, int group, int first_channel, const Sums& sums,
                  Element* result) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  UNROLLED for (int i = 0; i < kFragments * 2 * ROWS; ++i) {
    const int r = i % ROWS, half = i / ROWS % 2, f = i / (2 * ROWS);
    const Located at = tile.Result((warp * kFragments + f) * 16 + half * 8 + lane / 4, r);
    if (!at.exists) continue;
    UNROLLED for (int k = 0; k < 2 * RESULT_TILES; k += kAccess) {
      const int channel = first_channel + ResultChannel(k / 2, lane % 4 * 2 + k % 2);
      if (!kFillsTiles && channel >= kResultChannels) continue;
      const Index offset = Results::Offset(at, group, channel);
      float values[kAccess];
      UNROLLED for (int e = 0; e < kAccess; ++e)
        values[e] = sums[f][r][(k + e) / 2][2 * half + (k + e) % 2];
      Packed<kAccess>::Store(result + offset, true, values);
    }
  }
}

RESIDENT_KERNEL(RESIDENT)
tensor_core(GATHER_PARAMETERS char* packed, int64 splits) {
  const Prologue prologue{PROLOGUE_ARGUMENTS};
  const Epilogue epilogue{EPILOGUE_ARGUMENTS};
  const int unit = blockIdx.x % kUnits, split = blockIdx.x / kUnits, group = unit / kResultBlocks;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  char* const filter = DynamicSharedMemory();
  for (int i = 16 * threadIdx.x; i < kFilterBytes; i += 16 * kThreadsPerBlock) {
    CopyAsync<16>(filter + i, packed + int64(unit) * kFilterBytes + i, true);
  }

  // A block takes a tile's phases in turn, and each phase's chunks.
  const Index items = (kTiles - split + Index(splits) - 1) / Index(splits) * kPhases;
  const auto tile_of = [&](Index item) {
    const int phase = Take(item, Index(kPhases));
    return Tile(split + item * Index(splits), phase);
  };
  const auto pipeline = StartPipeline<kStageBytes>(
      filter + kFilterBytes, items * kChunks, [&](Index job, char* buffer) {
        const int first = Take(job, Index(kChunks)) * VECTORS * kVectorElements;
        const Tile tile = tile_of(job);
        const auto locate = [&](int slab, int place) { return tile.Source(slab, place); };
        Sources::Stage<kHaloSlabs, kSlabPositions, VECTORS, kPitch>(buffer, source, group, first,
                                                                    locate);
        Sources::Prefetch<kHaloSlabs, kSlabPositions, VECTORS * kVectorElements>(prologue, group,
                                                                                 first, locate);
      });

  int bases[kFragments];
  UNROLLED for (int f = 0; f < kFragments; ++f) {
    const int base = min((warp * kFragments + f) * 16 + lane % 16, kBases - 1);
    bases[f] = Member(base).Slot() * kPitch + lane / 16 * 16;
  }
#pragma unroll 1
  for (Index item = 0; item < items; ++item) {
    const Tile tile = tile_of(item);
    const int first_channel = unit % kResultBlocks * 8 * RESULT_TILES;
    Results::Prefetch<ROWS, kBases, 8 * RESULT_TILES>(
        epilogue, group, first_channel, [&](int row, int base) { return tile.Result(base, row); });
    Sums sums = {};
#pragma unroll 1
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      char* halo = pipeline.Begin(item * kChunks + chunk);
      TransformHalo<Sources, VECTORS, kPitch>(halo, prologue, tile, group,
                                              chunk * VECTORS * kVectorElements);
      const char* own = filter + chunk * kSteps * RESULT_TILES * 256 + lane * 8 * kTilesALoad;
      if (warp * kFragments * 16 < kBases) AddChunk(tile, halo, bases, own, sums);
    }
    ThreadSums totals{};
    RunEpilogue(epilogue, tile, group, first_channel, sums, totals);
    Write(tile, group, first_channel, sums, result);
    if constexpr (kEpilogueSumBytes > 0) {
      const Index part = (split + item / kPhases * Index(splits)) * kPhases + item % kPhases;
      WritePartials(totals, reinterpret_cast<OneSum*>(filter + kFilterBytes + STAGES * kStageBytes),
                    part, group, first_channel,
                    reinterpret_cast<OneSum*>(packed + int64(kUnits) * kFilterBytes));
    }
  }
}
