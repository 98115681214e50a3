// How the kernel gradient shares out the filter, and lays out its tiles.
#pragma once

#include "kernels/convolution/partial_filters.cuh"
#include "kernels/convolution/wgmma/staging.cuh"

using Images = Tensor<CHANNELS, kSourcePlane>;
using Results = Tensor<FEATURES, kResultPlane>;

constexpr WgmmaGradientLayout kLayout(kSlots, AxisOf(0), AxisOf(1), AxisOf(2), CHANNELS, FEATURES,
                                      TILE, RUNS, CHANNEL_BLOCKS, FEATURE_BLOCKS, IMAGE_BYTES,
                                      OUTPUT_BYTES);
constexpr int kTiles = kLayout.tiles, kUnits = kLayout.units, kRowTaps = kLayout.row_taps;
constexpr int kHaloRows = kLayout.halo_rows, kStageBytes = kLayout.stage_bytes;
static_assert(kLayout.shared_bytes <= SHARED_BYTES);

// A stage holds the image's halo for each block of channels, and then the output's tile for each
// block of features. In TF32 a tile takes both stages, and a block is two matrices of 32 channels.
template <bool kIsTf32>
struct Stage {
  static constexpr int kMatrices = kIsTf32 ? 2 : 1;

  static constexpr int Image(int matrix) { return matrix * kHaloRows * kRowBytes; }
  static constexpr int Output(int matrix) {
    return Image(CHANNEL_BLOCKS * kMatrices) + matrix * TILE * kRowBytes;
  }
};

// The part of the filter that a block sums, over the tiles from `first` to before `end`.
struct Unit {
  int feature, channel, tap_block;
  TapGroup group;
  int split, splits, first, end;
  bool has_sums;  // Blocks that differ only in their channels or taps would have the same.

  explicit Unit(int index = blockIdx.x % kUnits)
      : feature(Take(index, int(kLayout.feature_units)) * FEATURE_BLOCKS * kChunkChannels),
        channel(Take(index, int(kLayout.channel_units)) * CHANNEL_BLOCKS * kChunkChannels),
        tap_block(Take(index, int(kLayout.tap_blocks))),
        group(index),
        split(blockIdx.x / kUnits),
        splits(gridDim.x / kUnits),
        first(int64(split) * kTiles / splits),
        end(int64(split + 1) * kTiles / splits),
        has_sums(kOutputSums > 0 && channel == 0 && tap_block == 0 && index == 0) {}
};

// A warpgroup's part of that.
struct Share {
  int feature_block, h, w;  // Its first tap.
  int runs;                 // Those that hold any of the filter.

  Share(const Unit& unit, int warpgroup) : feature_block(FEATURE_BLOCKS > 1 ? warpgroup : 0) {
    const int row_runs = (unit.group.Width() + kRowTaps - 1) / kRowTaps;
    const int run =
        FEATURE_BLOCKS > 1 ? unit.tap_block : unit.tap_block * kLayout.kWarpgroups + warpgroup;
    h = run / row_runs, w = run % row_runs * kRowTaps;
    const int feature = unit.feature + feature_block * kChunkChannels;
    runs = min(RUNS, CHANNEL_BLOCKS > 1 ? (CHANNELS - unit.channel - 1) / kChunkChannels + 1
                                        : unit.group.Width() - w);
    if (h >= unit.group.Height() || feature_block >= FEATURE_BLOCKS || feature >= FEATURES)
      runs = 0;
  }
};
