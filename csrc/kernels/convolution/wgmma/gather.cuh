// What the stages of the forward pass and the input gradient agree on.
#pragma once

#include "kernels/convolution/fusion.cuh"
#include "kernels/convolution/wgmma/producer.cuh"

constexpr bool kSumsBySample =
    kEpilogueSumBytes > 0 && (MOMENTS ? Extent(MOMENTS) : Epilogue::kSummed) == kSample;

using Sources = Tensor<BACKWARD ? FEATURES : CHANNELS, kSourcePlane>;
using Results = Tensor<BACKWARD ? CHANNELS : FEATURES, kResultPlane>;

constexpr WgmmaLayout kLayout(kSlots, kIsF32, kTaps, Sources::kChannels, Results::kChannels, BLOCKS,
                              COLUMNS, STAGES, FILTER_STAGES, OPERAND_STAGES* EPILOGUE_BYTES);
constexpr int kBlockChannels = BLOCKS * kChunkChannels;
constexpr int64 kRangesStart = kLayout.ranges, kSumsStart = kLayout.sums;
static_assert(kLayout.shared_bytes <= SHARED_BYTES);

// Where the workspace has one stage of the filter: a tap, for the `block`th 64 result channels and
// the chunk of source channels from `channel`. In TF32 a chunk has half as many.
inline int64 FilterStage(bool is_tf32, int block, int channel, int tap) {
  constexpr int64 kChunks = kLayout.chunks, kTf32Start = kLayout.tf32_filter;
  const int64 chunk = is_tf32 ? 2 * block * kChunks + channel / (kChunkChannels / 2)
                              : block * kChunks + channel / kChunkChannels;
  return (is_tf32 ? kTf32Start : 0) + (chunk * kTaps + tap) * kFilterStageBytes;
}
