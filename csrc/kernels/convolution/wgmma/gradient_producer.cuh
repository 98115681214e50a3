// Brings in the kernel gradient's tiles. All of a block's threads take part.
#pragma once

#include "kernels/convolution/wgmma/gradient.cuh"

constexpr int kLoadingRegisters = 44;  // What the sums leave.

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
  Summing kept_output{output, output_prologue, unit.feature, Mirrored()};
  int turn = 0;  // Which of the three tiles' offsets are this one's.

  // For the output. The threads that take a last, short run are then not those that do for the
  // image.
  static int Mirrored() {
    return (kThreadsPerBlock - 32) - threadIdx.x / 32 * 32 + threadIdx.x % 32;
  }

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
      OfOutput<ForOutput>(output, output_prologue, unit.feature, Mirrored())
          .Stage(SwizzledSharedMemory() + kStagedOutput, Offsets(0) + kHaloRows);
    } else {
      __syncthreads();
    }
  }

  // It calls progress(step, steps) at even intervals.
  template <typename ForImage, typename ForOutput, typename Progress>
  void Fill(uint32 stage, int tile, ForImage for_image, ForOutput for_output, bool is_summed,
            Progress progress) {
    constexpr bool kIsTf32 = kMatrices<ForImage> > 1;
    OfImage<ForImage> of_image(image, prologue, unit.channel, threadIdx.x);
    OfOutput<ForOutput> of_output(output, output_prologue, unit.feature, Mirrored());
    constexpr int kImageSteps = STAGED ? of_image.kRuns : 1,
                  kSteps = kImageSteps + (STAGED ? of_output.kRuns : 1);
    FillOne(
        Kept(of_image, kept_image), stage, kStagedImage, tile, 0, for_image,
        [&](int step) { progress(step, kSteps); }, Nothing());
    FillOne(
        Kept(of_output, kept_output), stage + Stage<kIsTf32>::Output(0), kStagedOutput, tile,
        kHaloRows, for_output, [&](int step) { progress(kImageSteps + step, kSteps); },
        [&](const auto& outputs, bool exists) {
          UNROLLED for (int e = 0; e < !kIsTf32 * kOutputSums * kCount; ++e)
            MultiplyAddIf(exists & is_summed, outputs.Term(e / kCount, e % kCount), 1,
                          sums.at[e / kCount][e % kCount]);
        });
  }

  // Adds up the threads' sums of the output's prologue, in the stages.
  void WriteSums(float* partials) const {
    float* const shared = reinterpret_cast<float*>(SwizzledSharedMemory() + kControlBytes);
    const int own = Mirrored();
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
  static constexpr bool kKeeps = STAGED && Prologue::kInputs + OutputPrologue::kInputs <= 11;

  template <typename Own>
  static Own& Kept(Own& fresh, Own& kept) {
    return kKeeps ? kept : fresh;
  }
  template <typename Own, typename Other>
  static Own& Kept(Own& fresh, Other&) {
    return fresh;
  }

  template <typename Own, typename Convert, typename Before, typename Add>
  void FillOne(Own& producer, uint32 to, int staged, int tile, int first_row, Convert convert,
               Before before, Add add) const {
    if constexpr (STAGED) {
      WaitForCopies<1>();
      producer.Fill(to, SwizzledSharedMemory() + staged, tile * TILE, Offsets(0) + first_row,
                    Offsets(1) + first_row, convert, before, add);
    } else {
      before(0);
      producer.Own::Base::template Fill<kLoadingRegisters>(to, tile * TILE, Offsets(0) + first_row,
                                                           convert, Nothing(), add);
    }
  }
};
