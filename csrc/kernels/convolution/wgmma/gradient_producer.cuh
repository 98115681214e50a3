// Brings in the kernel gradient's tiles. All of a block's threads take part.
#pragma once

#include "kernels/convolution/wgmma/gradient.cuh"

#ifndef REGS
#define REGS 44
#endif
constexpr int kLoadingRegisters = REGS;  // What the sums leave.

struct GradientProducer {
  template <typename Convert>
  static constexpr int kMatrices = sizeof(typename Convert::Operand) / 2;
  template <typename Convert>
  using OfImage = StagingProducer<kThreadsPerBlock, CHANNEL_BLOCKS * kMatrices<Convert>, kHaloRows,
                                  Images, Prologue, Convert>;
  template <typename Convert>
  using OfOutput = StagingProducer<kThreadsPerBlock, FEATURE_BLOCKS * kMatrices<Convert>, TILE,
                                   Results, OutputPrologue, Convert>;
  using Summing = OfOutput<HalvesFor<OutputPrologue>>;
  static constexpr int kCount = Summing::kCount;
  static constexpr int kStagedImage = kLayout.staged_image, kStagedOutput = kLayout.staged_output,
                       kOffsetsStart = kLayout.offsets;

  const Unit& unit;
  const Prologue prologue;
  const OutputPrologue output_prologue;
  const Element* __restrict__ image, * __restrict__ output;
  PlainSums<kOutputSums, kCount> sums = {};
  // Loading a program's operands would wait for all the copies in flight, so these are kept.
  OfImage<HalvesFor<Prologue>> kept_image{image, prologue, unit.channel, int(threadIdx.x)};
  Summing kept_output{output, output_prologue, unit.feature, int(threadIdx.x)};
  int turn = 0;  // Which of the three tiles' offsets are this one's.

  // The halo's, and then the output's.
  int* Offsets(int ahead) const {
    const int which = turn + ahead < 3 ? turn + ahead : turn + ahead - 3;
    return reinterpret_cast<int*>(SwizzledSharedMemory() + kOffsetsStart) +
           which * (kHaloRows + TILE);
  }

  void Advance() { turn = turn == 2 ? 0 : turn + 1; }

  // For the tile so many ahead. A barrier must lie between this and its use.
  void Locate(int ahead, int tile) const {
    const int slot = tile * TILE;
#pragma unroll 1
    for (int row = Opaque(threadIdx.x); row < kHaloRows + TILE; row += kThreadsPerBlock) {
      Offsets(ahead)[row] = row < kHaloRows ? unit.group.SourceOffset<Images>(slot + row)
                                            : ResultOffset<Results>(slot + row - kHaloRows, 0);
    }
  }

  // Starts on this tile's loads, in place of any that are in flight.
  template <typename ForImage, typename ForOutput>
  void Restart() const {
    if constexpr (STAGED) {
      WaitForCopies<0>();
      __syncthreads();
      OfImage<ForImage>(image, prologue, unit.channel, threadIdx.x)
          .Stage(SwizzledSharedMemory() + kStagedImage, Offsets(0));
      OfOutput<ForOutput>(output, output_prologue, unit.feature, threadIdx.x)
          .Stage(SwizzledSharedMemory() + kStagedOutput, Offsets(0) + kHaloRows);
    } else {
      __syncthreads();
    }
  }

  template <typename Convert>
  void FillImage(uint32 stage, int tile, Convert convert) {
    OfImage<Convert> producer(image, prologue, unit.channel, threadIdx.x);
    Fill(Kept(producer, kept_image), stage, kStagedImage, tile, 0, convert, Nothing());
  }

  template <typename Convert>
  void FillOutput(uint32 stage, int tile, Convert convert, bool is_summed) {
    constexpr bool kIsTf32 = kMatrices<Convert> > 1;
    OfOutput<Convert> producer(output, output_prologue, unit.feature, threadIdx.x);
    Fill(Kept(producer, kept_output), stage + Stage<kIsTf32>::Output(0), kStagedOutput, tile,
         kHaloRows, convert, [&](const auto& outputs, bool exists) {
           UNROLLED for (int e = 0; e < !kIsTf32 * kOutputSums * kCount; ++e)
             MultiplyAddIf(exists & is_summed, outputs.Term(e / kCount, e % kCount), 1,
                           sums.at[e / kCount][e % kCount]);
         });
  }

  // Adds up the threads' sums of the output's prologue, in the stages.
  void WriteSums(float* partials) const {
    float* const shared = reinterpret_cast<float*>(SwizzledSharedMemory() + kControlBytes);
    const int own = threadIdx.x;
    UNROLLED for (int sum = 0; sum < kOutputSums; ++sum) {
      __syncthreads();
      UNROLLED for (int e = 0; e < kCount; ++e)
        shared[own * kCount + e] = sums.at[sum][e];
      __syncthreads();
      if (own >= min(FEATURE_BLOCKS * kChunkChannels, FEATURES - unit.feature)) continue;
      float total = 0;
      for (int group = 0; group < Summing::kGroups; ++group) {
        total += shared[Summing::Thread(own / kCount, group) * kCount + own % kCount];
      }
      partials[sum * FEATURES + unit.feature + own] = total;
    }
  }

 private:
#ifndef KEEP
#define KEEP 32
#endif
  static constexpr bool kKeeps =
      STAGED && (Prologue::kInputs - 1 - Prologue::kFullOperands + OutputPrologue::kInputs - 1 -
                 OutputPrologue::kFullOperands) *
                        (CHANNELS_LAST ? 4 : 8) <=
                    KEEP;
  template <typename Own>
  static Own& Kept(Own& fresh, Own& kept) {
    return kKeeps ? kept : fresh;
  }
  template <typename Own, typename Other>
  static Own& Kept(Own& fresh, Other&) {
    return fresh;
  }

  template <typename Own, typename Convert, typename Add>
  void Fill(Own& producer, uint32 to, int staged, int tile, int first_row, Convert convert,
            Add add) const {
    if constexpr (STAGED) {
      WaitForCopies<1>();
      producer.Fill(to, SwizzledSharedMemory() + staged, tile * TILE, Offsets(0) + first_row,
                    Offsets(1) + first_row, convert, add);
    } else {
      producer.Own::Base::template Fill<kLoadingRegisters>(to, tile * TILE, Offsets(0) + first_row,
                                                           convert, Nothing(), add);
    }
  }
};
