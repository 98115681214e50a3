// Takes a warpgroup's sums through the epilogue, to global memory.
#pragma once

#include "kernels/convolution/wgmma/epilogue_operands.cuh"

constexpr int kSegments = COLUMNS / kSegmentSlots;
constexpr int kThreadSlots = kSegmentSlots / 4;  // Of a segment.
// Each run of so many slots leaves its own part of the program's sums.
constexpr int kSummedSlots = kSumsBySample ? kSegmentSlots : COLUMNS;

// A thread has two neighbouring channels, at two neighbours of every eight slots.
using Sums = float[COLUMNS / 2];
constexpr int SumIndex(int slot, int channel) { return slot / 2 * 4 + channel * 2 + slot % 2; }

// Of a segment's values as they are stored. They are all at hand, so the mean can come first.
inline Moments<2> MomentsOf(const Sums& values, const int (&offsets)[kThreadSlots]) {
  Moments<2> moments{};
  UNROLLED for (int i = 0; i < kThreadSlots; ++i)
    moments.count += offsets[i] != kAbsent;
  const float share = Divide(1.f, max(moments.count, 1.f));
  UNROLLED for (int c = 0; c < 2; ++c) {
    const auto value = [&](int i) { return Number(Element(values[SumIndex(i, c)])); };
    UNROLLED for (int i = 0; i < kThreadSlots; ++i)
      moments.mean[c] += offsets[i] != kAbsent ? value(i) * share : 0;
    // What the mean's own rounding has left.
    float rest = 0;
    UNROLLED for (int i = 0; i < kThreadSlots; ++i) {
      const float step = offsets[i] != kAbsent ? value(i) - moments.mean[c] : 0;
      rest += step, moments.squares[c] += step * step;
    }
    moments.mean[c] += rest * share;
    moments.squares[c] -= min(rest * share * rest, moments.squares[c]);
  }
  return moments;
}

// Runs the epilogue in place on the first segment of `sums`, and stores the results.
template <typename Totals>
void FinishSegment(const Epilogue& epilogue, Operands<Epilogue, 2> operands,
                   const StagedOperands& staged, int segment, int channel, bool is_channel,
                   Sums& sums, Totals& totals, Element* result) {
  // So many positions' loads are in flight together.
  constexpr int kBatch = OPERAND_STAGES || Epilogue::kFullOperands < 2
                             ? StagedOperands::kThreadSlots
                         : Epilogue::kFullOperands < 3 ? 4
                                                       : 2;
  const SegmentOffsets<Results> located(staged.first_slot + segment * kSegmentSlots, staged.phase);
  int offsets[kThreadSlots];
  UNROLLED for (int first = 0; first < kThreadSlots; first += kBatch) {
    StoredOperands<Results, 2, Epilogue> full[kBatch];
    if constexpr (OPERAND_STAGES > 0) staged.Take(epilogue, 2 * segment + first / kBatch, full);
    UNROLLED for (int i = first; i < first + kBatch; ++i) {
      offsets[i] = located(i / 2, i % 2);
      if (!OPERAND_STAGES) full[i - first].Load(epilogue, offsets[i], channel);
    }
    UNROLLED for (int i = first; i < first + kBatch; ++i) {
      const bool exists = offsets[i] != kAbsent;
      const float values[2] = {sums[SumIndex(i, 0)], sums[SumIndex(i, 1)]};
      full[i - first].Widen(epilogue, operands);
      const Outputs<Epilogue, 2> outputs(operands, values);
      UNROLLED for (int c = 0; c < 2; ++c) {
        sums[SumIndex(i, c)] = outputs.at[0][c];
        if constexpr (MOMENTS == 0) AddElement(totals, c, outputs, c, exists);
      }
      StorePair<Results>(exists & is_channel, result, offsets[i], channel, outputs.at[0]);
      epilogue.ForExtras([&](auto port, auto* tensor) {
        using Given = decltype(port);
        if constexpr (Given::extent == kFull) {
          StorePair<Results>(exists & is_channel, tensor, offsets[i], channel,
                             outputs.at[Given::place]);
        }
      });
    }
  }
  if constexpr (MOMENTS != 0) totals.Add(MomentsOf(sums, offsets));
}

// Leaves them for add_epilogue_sums.
inline void WritePartials(EpilogueSums<2>& totals, int slot, int phase, int channel,
                          bool is_channel, char* workspace) {
  constexpr int kRuns = CeilDiv(kSumsBySample ? kSampleSlots : kAllSlots, kSummedSlots);
  auto* partials = reinterpret_cast<EpilogueSums<1>*>(workspace + kSumsStart);
  const int run = slot / kSummedSlots, sample = run / kRuns;
  AddLanes<1, 4>(totals);
  UNROLLED for (int c = 0; c < 2; ++c) {
    const int64 sum = sample * Results::kChannels + channel + c;
    if (threadIdx.x % 4 == 0 && is_channel && sample < kSummedSamples) {
      partials[(sum * kRuns + run % kRuns) * kPhases + phase] = totals[c];
    }
  }
  totals = {};
}

// Made before a tile's products, so that its loads arrive meanwhile.
struct Finisher {
  const Epilogue epilogue;
  const StagedOperands staged;
  const bool is_channel;
  const int channel;  // The first of the thread's two.
  SmallOperands<Results, 2, Epilogue> small;

  Finisher(const Epilogue& epilogue, int first_slot, int phase, int own)
      : epilogue(epilogue),
        staged{first_slot, phase, own / 16 * 16},
        is_channel(Results::kChannels % kBlockChannels == 0 || own < Results::kChannels),
        channel(is_channel ? own : 0) {
    small.LoadFor(epilogue, first_slot, channel);
    UNROLLED for (int part = 0; part < OPERAND_STAGES; ++part)
      staged.Start(epilogue, part);
  }

  void Finish(Sums& sums, Element* result, char* workspace) {
    EpilogueSums<2> totals{};
    // A long program is compiled for one segment, and the sums move down past it.
    constexpr int kUnroll =
        Epilogue::kSteps < 6 && !Epilogue::kFullOperands && MOMENTS == 0 ? kSegments : 1;
#pragma unroll kUnroll
    for (int segment = 0; segment < kSegments; ++segment) {
      const int slot = staged.first_slot + segment * kSegmentSlots;
      if (Epilogue::kSampleOperands) small.LoadFor(epilogue, slot, channel);
      FinishSegment(epilogue, small.operands, staged, segment, channel, is_channel, sums, totals,
                    result);
      if (kEpilogueSumBytes > 0 && (kSumsBySample || segment == kSegments - 1)) {
        WritePartials(totals, slot, staged.phase, channel, is_channel, workspace);
      }
      UNROLLED for (int i = 2 * kThreadSlots; i < COLUMNS / 2; ++i)
        sums[i - 2 * kThreadSlots] = sums[i];
    }
  }
};
