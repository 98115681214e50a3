// Separable resampling, in the passes that layout.h describes. Along each axis a result is a
// weighted sum of TAPS neighbouring sources, which two tables give. With the tables of the
// transpose, it is the gradient too, and so needs no scatter.
#include "kernels/common/packed.cuh"
#include "kernels/common/teams.cuh"
#include "kernels/interpolation/layout.h"

using Index = INDEX;

constexpr ResamplingLayout kLayout{{IMAGE}, {OUTPUT},        {TAPS}, {PASSES},
                                   INNER,   sizeof(Element), VALUES};
constexpr Index kMostTaps = Greater(Pick(0, TAPS), Greater(Pick(1, TAPS), Pick(2, TAPS)));

// They list the three axes in turn, with a row for each result.
struct Tables {
  const int32* starts;
  const Number* weights;
};

// What one result reads along an axis.
template <int kPass, int kAxis>
struct Window {
  static constexpr bool kIsResampled = Pick(kAxis, PASSES) == kPass;
  static constexpr bool kIsInside = kLayout.First(kPass) <= kAxis && kAxis <= kLayout.Last(kPass);
  static constexpr Index kTaps = kIsResampled ? Pick(kAxis, TAPS) : 1;
  static constexpr Index kSources = kIsInside ? kLayout.Size(kPass, kAxis) : 1;
  static constexpr Index kResults = kIsInside ? kLayout.Size(kPass + 1, kAxis) : 1;

  Window(const Tables& tables, Index& rest) : result(Take(rest, kResults)), start(result) {
    if (!kIsResampled) return;
    const Index row = result + (kAxis > 0) * Pick(0, OUTPUT) + (kAxis > 1) * Pick(1, OUTPUT);
    // A stored program brings its own tables, so they are kept inside the image here.
    start = max(0, min(tables.starts[row], int(kSources - kTaps)));
    weights = tables.weights + row * kMostTaps;
  }

  Number Weight(Index tap) const { return kIsResampled ? weights[tap] : 1; }

  Index result, start;
  const Number* weights = nullptr;
};

template <int kPass, typename From, typename To>
void Resample(const From* __restrict__ from, const Tables& tables, To* __restrict__ to,
              Index outer) {
  using Depth = Window<kPass, 0>;
  using Height = Window<kPass, 1>;
  using Width = Window<kPass, 2>;
  constexpr int kLanes = kLayout.Lanes(kPass), kCopies = kLayout.Copies(kPass);
  constexpr Index kLeading = kLayout.Leading(kPass), kTrailing = kLayout.Trailing(kPass);
  constexpr Index kStrips = kLayout.Strips(kPass), kColumns = kLayout.Columns(kPass);
  constexpr Index kThreadsASlice = kLayout.ThreadsASlice(kPass);
  constexpr int64 kSourceSlice = Depth::kSources * Height::kSources * Width::kSources * kTrailing;
  constexpr int64 kResultSlice = Depth::kResults * Height::kResults * Width::kResults * kTrailing;
  constexpr Index kTaps = kLayout.Taps(kPass), kTeam = kLayout.Team(kPass);
  constexpr int kUnroll = Lesser(CeilDiv(kTaps, kTeam), Greater(64 / (kLanes * kCopies), 2));

  const Index slices = outer * kLeading;
  // Whole warps run, since a team's shuffles need them.
  ForEach(Index(RoundUp(CeilDiv(slices, kCopies) * kThreadsASlice, 32)), [&](Index rest) {
    const Index member = Take(rest, kTeam);
    Index column = Take(rest, kColumns);
    const Width w(tables, rest);
    const Height h(tables, rest);
    const Depth d(tables, rest);
    column = (Take(rest, kStrips) * kColumns + column) * kLanes;
    const Index copies = column < kTrailing ? slices - rest * kCopies : 0;
    const Index slice = copies > 0 ? rest * kCopies : 0;
    const Index first = (d.start * Height::kSources + h.start) * Width::kSources + w.start;
    const From* source = from + (slice * Index(kSourceSlice) + first * kTrailing + column);

    Number sums[kCopies][kLanes] = {};
#pragma unroll kUnroll
    for (Index tap = member; tap < kTaps; tap += kTeam) {
      Index z = tap;
      const Index x = Take(z, Width::kTaps), y = Take(z, Height::kTaps);
      const Number weight = d.Weight(z) * h.Weight(y) * w.Weight(x);
      const From* at = source + ((z * Height::kSources + y) * Width::kSources + x) * kTrailing;
      UNROLLED for (int copy = 0; copy < kCopies; ++copy) {
        Number values[kLanes];
        // A tap without weight is not read, so that an infinity there stays there.
        LoadNumbers<kLanes>(at + copy * kSourceSlice, (weight != 0) & (copy < copies), values);
        UNROLLED for (int lane = 0; lane < kLanes; ++lane)
          sums[copy][lane] += weight * values[lane];
      }
    }

    const Index own = (d.result * Height::kResults + h.result) * Width::kResults + w.result;
    To* result = to + (slice * Index(kResultSlice) + own * kTrailing + column);
    UNROLLED for (int copy = 0; copy < kCopies; ++copy) {
      UNROLLED for (int lane = 0; lane < kLanes; ++lane)
        sums[copy][lane] = SumOfTeam<kTeam>(sums[copy][lane]);
      if (member > 0 || copy >= copies) continue;
      if constexpr (sizeof(To) == sizeof(Element)) {
        Packed<kLanes>::Store(result + copy * kResultSlice, true, sums[copy]);
      } else {
        Store<kLanes>(result + copy * kResultSlice, sums[copy]);
      }
    }
  });
}

// Of `count` slices of the outer axis, from `first` on.
template <int kPass>
void RunPass(const Element* inputs, const Tables& tables, Element* outputs, Number* workspace,
             int64 first, int64 count) {
  constexpr int64 kInputSlice = kLayout.Elements(0), kOutputSlice = kLayout.Elements(PASS_COUNT);
  constexpr int64 kFirstSums = kLayout.Elements(1);
  Number* const sums[2] = {workspace, workspace + RoundUp(count * kFirstSums, 4)};
  const auto from = [&] {
    if constexpr (kPass == 0)
      return inputs + first * kInputSlice;
    else
      return sums[kPass - 1];
  };
  const auto to = [&] {
    if constexpr (kPass == PASS_COUNT - 1)
      return outputs + first * kOutputSlice;
    else
      return sums[kPass];
  };
  Resample<kPass>(from(), tables, to(), Index(count));
}

#if PASS_COUNT > 1
#define WORKSPACE_PARAMETER Number *workspace,
#else
#define WORKSPACE_PARAMETER
constexpr Number* workspace = nullptr;
#endif

#define DEFINE_PASS(PASS)                                                                         \
  KERNEL interpolation_##PASS(const Element* __restrict__ inputs,                                 \
                              const int32* __restrict__ starts, const Number* __restrict__ table, \
                              Element* outputs, WORKSPACE_PARAMETER int64 first, int64 count) {   \
    RunPass<PASS>(inputs, {starts, table}, outputs, workspace, first, count);                     \
  }

DEFINE_PASS(0)
#if PASS_COUNT > 1
DEFINE_PASS(1)
#endif
#if PASS_COUNT > 2
DEFINE_PASS(2)
#endif
