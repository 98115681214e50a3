// The warps that bring in the kernel gradient's tiles.
#pragma once

#include "kernels/convolution/wgmma/gradient.cuh"

// The two scales of a product together. The limits keep the rescaled sums within f32's range.
constexpr int kLeastProductExponent = 0, kMostProductExponent = 68;

#ifndef PSPARE
#define PSPARE 52
#endif
constexpr int kLoadingRegisters = 128 - PSPARE;

struct TileOffsets {
  RowOffsets<kProducers, Stage<false>::kHaloRows> image;
  RowOffsets<kProducers, TILE> output;
};

struct GradientProducer {
  using OutputProducer = Producer<kProducers, FEATURE_BLOCKS, HalvesFor<OutputPrologue>>;
  static constexpr int kCount = OutputProducer::kCount;

  Control& control;
  TileOffsets* const offsets;  // Of this tile and the next, by turns.
  StageRing ring;
  const Unit& unit;
  const Prologue prologue;
  const OutputPrologue output_prologue;
  const Element* __restrict__ image, * __restrict__ output;
  const int thread = threadIdx.x - 32 * kConsumerWarps;
  PlainSums<kOutputSums, kCount> sums = {};
  int exponents[2] = {kFirstExponent, kFirstExponent}, turn = 0, side = 0;

  template <bool kIsTf32>
  void Locate(int slot, TileOffsets& to) const {
    to.image.Locate(
        thread, [&](int row) { return unit.group.SourceOffset<Images>(slot + row); },
        Stage<kIsTf32>::kHaloRows);
    to.output.Locate(
        thread, [&](int row) { return ResultOffset<Results>(slot + row, 0); },
        Stage<kIsTf32>::kSlotCount);
  }

  // Also locates the tile at `next`. A barrier must follow.
  template <typename OfImage, typename OfOutput>
  void Fill(int slot, int next, OfImage of_image, OfOutput of_output, bool is_summed) {
    constexpr bool kIsTf32 = sizeof(typename OfImage::Operand) == 4;
    using Own = Stage<kIsTf32>;
    TileOffsets& later = offsets[side ^ 1];
    Producer<kProducers, CHANNEL_BLOCKS * Own::kMatrices, OfImage>(thread)
        .template Fill<Images, Own::kHaloRows, kLoadingRegisters - kOutputSums * kCount>(
            ring.Buffer(), image, prologue, unit.channel, slot, offsets[side].image.at, of_image,
            [&] { Locate<kIsTf32>(next, later), ring.WaitUntilEmpty(); }, Nothing());
    Producer<kProducers, FEATURE_BLOCKS * Own::kMatrices, OfOutput>(thread)
        .template Fill<Results, Own::kSlotCount, kLoadingRegisters>(
            ring.Buffer() + Own::Output(0), output, output_prologue, unit.feature, slot, offsets[side].output.at, of_output,
            [&] {
              if (kIsTf32) return;
              later.image.Prefetch<Images, CHANNEL_BLOCKS * kChunkChannels>(thread, image, prologue,
                                                                            unit.channel);
              later.output.Prefetch<Results, FEATURE_BLOCKS * kChunkChannels>(
                  thread, output, output_prologue, unit.feature);
            },
            [&](const auto& outputs, bool exists) {
              UNROLLED for (int e = 0; e < !kIsTf32 * kOutputSums * kCount; ++e)
                sums.at[e / kCount][e % kCount] +=
                    exists & is_summed ? outputs.Term(e / kCount, e % kCount) : 0;
            });
  }

  void Publish(int exponent, int slot) {
    if (thread == 0) control.exponents[ring.stage] = exponent, control.slots[ring.stage] = slot;
    ring.Publish();
  }

  // Says whether it could be done. A border's zeros in the output would turn an infinity in the
  // image into NaN, at taps that never read it. So such a tile cannot, in any type.
  bool ProduceInHalves(int slot) {
#pragma unroll 1
    for (bool is_first = true;; is_first = false) {
      Range ranges[2];
      Fill(slot, slot + unit.splits * TILE, HalvesFor<Prologue>{ranges[0], PowerOfTwo(exponents[0])},
           HalvesFor<OutputPrologue>{ranges[1], PowerOfTwo(exponents[1])}, is_first);
      if (!kIsF32) ranges[1] = {};  // It need not be worked out.
      control.exchange.Combine(ranges, thread / 32, turn);
      const auto fits = [&](int of_image, int of_output) {
        if (!kIsF32) return ranges[0].HasFinitePairs();
        return ranges[0].Fits(of_image) && ranges[1].Fits(of_output) &&
               kLeastProductExponent <= of_image + of_output &&
               of_image + of_output <= kMostProductExponent;
      };
      const bool is_done = fits(exponents[0], exponents[1]);
      if (is_done) Publish(exponents[0] + exponents[1], slot);
      if (!kIsF32) return is_done;
      const int best[2] = {ranges[0].NextExponent(exponents[0]),
                           ranges[1].NextExponent(exponents[1])};
      if (!fits(best[0], best[1])) return is_done;
      exponents[0] = best[0], exponents[1] = best[1];
      if (is_done) return true;
    }
  }

  // Sums in TF32 may be too large to be scaled again, so those tiles come last. `deferred` has room
  // for all of the block's.
  void ProduceTiles(int* deferred) {
    int count = 0;
    Locate<false>(unit.split * TILE, offsets[side]);
    SyncWarps<kProducers>();
#pragma unroll 1
    for (int tile = unit.split; tile < kTiles; tile += unit.splits, side ^= 1) {
      if (ProduceInHalves(tile * TILE)) continue;
      if (thread == 0) deferred[count] = tile * TILE;
      ++count;
    }
    SyncWarps<kProducers>();
    const auto part = [&](int i) {
      return deferred[min(i / kLayout.kTf32Parts, count - 1)] + i % kLayout.kTf32Parts * kTf32Slots;
    };
    if (count) Locate<true>(part(0), offsets[side]);
#pragma unroll 1
    for (int i = 0; i < count * kLayout.kTf32Parts; ++i, side ^= 1) {
      SyncWarps<kProducers>();
      const int slot = part(i);
      Fill(slot, part(i + 1), ToTf32(), ToTf32(), false);
      Publish(kInTf32, slot);
    }
    ring.WaitUntilEmpty();
    Publish(kNoMore, 0);
  }

  // Adds up the threads' sums of the output's prologue.
  void WriteSums(float* partials) {
    float* const shared = reinterpret_cast<float*>(offsets);
    UNROLLED for (int sum = 0; sum < kOutputSums; ++sum) {
      SyncWarps<kProducers>();
      UNROLLED for (int e = 0; e < kCount; ++e)
        shared[thread * kCount + e] = sums.at[sum][e];
      SyncWarps<kProducers>();
      const int count = min(FEATURE_BLOCKS * kChunkChannels, FEATURES - unit.feature);
      for (int own = thread; own < count; own += kProducers) {
        float total = 0;
        for (int group = 0; group < OutputProducer::kGroups; ++group) {
          total += shared[OutputProducer::Thread(own / kCount, group) * kCount + own % kCount];
        }
        partials[sum * FEATURES + unit.feature + own] = total;
      }
    }
  }
};
