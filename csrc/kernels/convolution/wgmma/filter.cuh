// The first stage, which lays out the filter as shared memory will hold it.
#pragma once

#include "kernels/convolution/wgmma/gather.cuh"

// A block takes eight result channels. An f32 filter is written as f16, with a scale for each
// result channel, and by further blocks as TF32.
KERNEL wgmma_pack(GATHER_PARAMETERS char* workspace) {
  constexpr int kVectors = kLayout.chunks * 8, kWarps = kThreadsPerBlock / 32, kRows = kLayout.rows;
  const int result_channel = blockIdx.x * 8 % kRows + threadIdx.x % 8;
  const int block = result_channel / kChunkChannels, own = result_channel % kChunkChannels;
  // A thread's two rows of a product lie eight apart, and become neighbouring channels.
  const int row = own / 16 * 16 + own % 2 * 8 + own % 16 / 2;

  // A thread's loads are in flight together. If that is all of them, they serve both passes.
  constexpr int kStep = kThreadsPerBlock / 8, kAll = kTaps * kVectors;
  constexpr int kInFlight = Lesser(CeilDiv(kAll, kStep), 5);
  float loaded[kInFlight][8];
  const auto for_vectors = [&](bool is_again, auto use) {
#pragma unroll 1
    for (int start = 0; start < kAll; start += kInFlight * kStep) {
      const auto for_loaded = [&](auto visit) {
        UNROLLED for (int n = 0; n < kInFlight; ++n) {
          const int i = start + n * kStep + threadIdx.x / 8;
          visit(i < kAll, i / kVectors, i % kVectors * 8, loaded[n]);
        }
      };
      for_loaded([&](bool is_own, int tap, int first, float* values) {
        const bool exists =
            is_own & (first < Sources::kChannels) & (result_channel < Results::kChannels);
        UNROLLED for (int e = 0; e < 8 * (!is_again || kAll > kInFlight * kStep); ++e) {
          const int index = BACKWARD ? FilterIndex(first + e, result_channel, tap)
                                     : FilterIndex(result_channel, first + e, tap);
          values[e] = exists ? Number(weights[index]) : 0;
        }
      });
      for_loaded([&](bool is_own, int tap, int first, const float* values) {
        if (is_own) use(tap, first, values);
      });
    }
  };
  const auto write = [&](int tap, int first, const float* values, auto convert) {
    constexpr int kCount = decltype(convert)::kCount;
    uint32 words[4];
    convert(values, true, words);
    char* stage = workspace + FilterStage(kCount == ToTf32::kCount, block, first, tap);
    Store<4>(reinterpret_cast<uint32*>(stage + Swizzled(row * kRowBytes, first / kCount)), words);
  };

  Range range, unused;
  if constexpr (kIsF32) {
    if (blockIdx.x >= kRows / 8) {
      return for_vectors(false, [&](int tap, int first, const float* values) {
        write(tap, first, values, ToTf32()), write(tap, first + 4, values + 4, ToTf32());
      });
    }
    for_vectors(false, [&](int, int, const float* values) {
      UNROLLED for (int e = 0; e < 8; ++e)
        range.Add(values[e]);
    });
    __shared__ uint64 shared[kWarps][8];
    const auto bounds = reinterpret_cast<Range(*)[8]>(shared);
    UNROLLED for (int step = 8; step < 32; step *= 2) {
      range.Add({__shfl_xor_sync(~0u, range.most, step), __shfl_xor_sync(~0u, range.least, step)});
    }
    if (threadIdx.x % 32 < 8) bounds[threadIdx.x / 32][threadIdx.x % 8] = range;
    __syncthreads();
    UNROLLED for (int warp = 0; warp < kWarps; ++warp)
      range.Add(bounds[warp][threadIdx.x % 8]);
    if (threadIdx.x < 8) reinterpret_cast<Range*>(workspace + kRangesStart)[result_channel] = range;
  }
  const ToHalves<8> to_halves{unused, PowerOfTwo(range.Exponent(0))};
  for_vectors(kIsF32, [&](int tap, int first, const float* values) {
    write(tap, first, values, to_halves);
  });
}
