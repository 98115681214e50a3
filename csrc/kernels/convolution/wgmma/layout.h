// How the wgmma kernels lay out their tiles. The kernels and their launches share this.
//
// The batch is one long row of slots. Each row of an image has a slot for each of its members, the
// positions that get a result, and then a border for the windows to reach into. So a tap is a shift
// by a fixed number of slots, and a tile is any run of them. In shared memory a slot is a row of
// 128 bytes, which holds a chunk of its channels.
#pragma once

#include "kernels/common/arithmetic.h"

constexpr int kRowBytes = 128, kAtomRows = 8;  // The swizzle repeats after that many rows.
constexpr int kChunkChannels = 64;             // In 16 bits. It is also the rows of a product.
constexpr int kSegmentSlots = 64;              // The epilogue takes so many at a time.
constexpr int kOperandStageSlots = 32;
constexpr int kControlBytes = 1024;  // For the barriers, and what the warps tell each other.
constexpr int kFilterStageBytes = kChunkChannels * kRowBytes;

// The taps that read the same positions, each at its own shift, are a group and share a halo. With
// a stride, only every `ratio`th tap does. Unless the axis `shares`, each tap is a group.
// Going backward, the results that lie a stride apart are a phase, and a group serves one phase.
struct TapAxis {
  constexpr TapAxis(bool backward, int image, int output, int window, int stride, int dilation,
                    int low, bool shares)
      : backward(backward),
        window(window),
        stride(stride),
        dilation(dilation),
        low(low),
        sources(backward ? output : image),
        results(backward ? image : output),
        phases(backward ? stride : 1),
        step(backward ? 1 : stride),
        members((results + phases - 1) / phases),
        ratio(shares ? stride / Gcd(stride, dilation) : window),
        groups(ratio < window ? ratio : window),
        reach(dilation / Gcd(stride, dilation)) {}

  constexpr int Taps(int group) const { return (window - group + ratio - 1) / ratio; }
  // The one that is shifted by i times `reach` slots.
  constexpr int Tap(int group, int i) const {
    return group + (backward ? Taps(group) - 1 - i : i) * ratio;
  }
  constexpr int Border(int group) const { return (Taps(group) - 1) * reach; }
  constexpr int Phase(int group) const {
    return ((group * dilation - low) % phases + phases) % phases;
  }
  // The source in slot 0. Those of the later slots follow `step` apart.
  constexpr int Origin(int group) const {
    return backward ? (Phase(group) + low - Tap(group, 0) * dilation) / stride
                    : group * dilation - low;
  }

  // The slots of a whole row. Zeros at its end are left to the zeros at the start of the next.
  constexpr int Pitch(bool pads_with_zeros) const {
    int64 pitch = members;
    for (int group = 0; group < groups; ++group) {
      const int64 extent = members + Border(group);
      const int64 first = CeilDiv(-Origin(group), step),
                  end = CeilDiv(sources - Origin(group), step);
      pitch =
          Greater(pitch, pads_with_zeros ? Lesser(extent, Greater(end, extent - first)) : extent);
    }
    return int(pitch);
  }

  bool backward;
  int window, stride, dilation, low, sources, results, phases, step, members, ratio, groups, reach;
};

// Slots lie by sample, depth, strip, height and width. Strips of the width keep a halo short.
struct SlotLayout {
  constexpr SlotLayout(TapAxis depth, TapAxis height, TapAxis width, int64 batch, int64 strip,
                       bool pads_with_zeros, int64 sample_step)
      : strips(CeilDiv(width.members, strip)),
        columns(strips > 1 ? strip + width.Border(0) : width.Pitch(pads_with_zeros)),
        rows(height.Pitch(pads_with_zeros)),
        sample(RoundUp(depth.members * strips * rows * columns, sample_step)),
        total(batch * sample),
        border(height.Border(0) * columns + width.Border(0)) {}

  constexpr int64 HaloRows(int64 slots) const { return RoundUp(slots + border, kAtomRows); }

  int64 strips, columns, rows, sample, total, border;
};

// The forward pass and the input gradient. Each of two warpgroups has 64 result channels by
// `columns` slots. They share their slots if a block has two `channel_blocks`, and else the filter.
struct WgmmaLayout {
  static constexpr int kThreads = 512;

  constexpr WgmmaLayout(const SlotLayout& slots, bool is_f32, int64 taps, int64 source_channels,
                        int64 result_channels, int64 channel_blocks, int64 columns, int64 stages,
                        int64 filter_stages, int64 staged_bytes)
      : tile(2 / channel_blocks * columns),
        tiles(CeilDiv(slots.total, tile)),
        blocks(CeilDiv(result_channels, channel_blocks * kChunkChannels)),
        rows(blocks * channel_blocks * kChunkChannels),
        chunks(CeilDiv(source_channels, kChunkChannels)),
        halo_rows(slots.HaloRows(tile)),
        stage_bytes(halo_rows * kRowBytes),
        operands(kControlBytes + stages * stage_bytes + filter_stages * kFilterStageBytes),
        offsets(operands + 2 * kChunkChannels * kOperandStageSlots * staged_bytes),
        shared_bytes(offsets + 2 * 4 * halo_rows),
        tf32_filter(rows * chunks * taps * kRowBytes),
        ranges(tf32_filter * (is_f32 ? 3 : 1)),
        sums(ranges + 8 * rows) {}

  int64 tile, tiles;   // Its slots, and how many there are.
  int64 blocks, rows;  // Of result channels. The rows include those that fill up the last block.
  int64 chunks, halo_rows, stage_bytes;
  // After the stages, shared memory has the epilogue's operands, and the offsets of two halos'
  // rows.
  int64 operands, offsets, shared_bytes;
  // Where these start in the workspace, after the 16-bit filter.
  int64 tf32_filter, ranges, sums;
};

// The kernel gradient. Each of three warpgroups sums 64 features by `runs` times 64 channels.
// The runs are neighbouring taps of the width, or with several `channel_blocks` they are those. The
// warpgroups take different taps, or with several `feature_blocks` they take those.
struct WgmmaGradientLayout {
  static constexpr int kWarpgroups = 3, kThreads = 128 * kWarpgroups;

  // An element of the image and of the output stage so many bytes, with their operands.
  constexpr WgmmaGradientLayout(const SlotLayout& slots, TapAxis depth, TapAxis height,
                                TapAxis width, int64 channels, int64 features, int64 tile,
                                int64 runs, int64 channel_blocks, int64 feature_blocks,
                                int64 image_bytes, int64 output_bytes)
      : tiles(CeilDiv(slots.total, tile)),
        row_taps(runs / channel_blocks),
        tap_blocks(CeilDiv(height.Taps(0) * CeilDiv(width.Taps(0), row_taps),
                           feature_blocks > 1 ? 1 : kWarpgroups)),
        channel_units(CeilDiv(channels, channel_blocks * kChunkChannels)),
        feature_units(CeilDiv(features, feature_blocks * kChunkChannels)),
        units(channel_units * feature_units * tap_blocks * depth.groups * height.groups *
              width.groups),
        halo_rows(slots.HaloRows(tile)),
        stage_bytes((channel_blocks * halo_rows + feature_blocks * tile) * kRowBytes),
        staged_image(kControlBytes + 2 * stage_bytes),
        staged_output(staged_image + channel_blocks * kChunkChannels * halo_rows * image_bytes),
        offsets(staged_output + feature_blocks * kChunkChannels * tile * output_bytes),
        shared_bytes(offsets + 3 * 4 * (halo_rows + tile)) {}

  int64 tiles, row_taps, tap_blocks, channel_units, feature_units, units, halo_rows, stage_bytes;
  // Where these start in shared memory, after two stages. The offsets are those of three tiles.
  int64 staged_image, staged_output, offsets, shared_bytes;
};
