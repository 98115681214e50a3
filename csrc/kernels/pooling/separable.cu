// Pooling over wide windows, one axis at a time, in a few operations an element. Tensors lie as in
// pooling.cu. Between passes, sums are kept in 32 bits or more.
//
// A thread owns a TILE of neighbouring destinations. Their windows share a core, which it reduces
// once, mostly from summaries of 16, 256... elements that earlier stages have made. It then extends
// that core to each window's start and end. Nothing is subtracted, so an infinity stays in place.
#include "kernels/common/sliding_axis.cuh"
#include "kernels/pooling/reductions.cuh"
#include "kernels/pooling/separable_layout.h"

constexpr SeparableLayout kLayout(BACKWARD, OUTER, INNER, {IMAGE}, {OUTPUT}, {WINDOW}, {STRIDE},
                                  {LOW});
constexpr int kNone = -0x7fffffff - 1;

#if !SUMS
// For a maximum, `key` is twice the winner's tap, plus one if a NaN was met. Within a pass the tap
// counts from the axis's start. For a selection it is what is left of the tap, or negative.
struct alignas(sizeof(Number) > 4 ? 16 : 8) State {
  Number value;
  int key;
};
#else
struct State {
  Number value;
};
#endif

// For a selection: the least and the greatest position that some sources pick.
struct alignas(sizeof(State) < 8 ? 8 : sizeof(State)) Picked {
  int least, greatest;
};

struct Buffers {
  const Tap* __restrict__ given;
  const Element* __restrict__ source;
  Element* __restrict__ destination;
  Tap* __restrict__ found;
  State* workspace;
};

#if SUMS
inline State Nothing() { return {0}; }
inline State Combine(State a, State b) { return {a.value + b.value}; }
#else
inline State Nothing() { return {Lowest(), kNone}; }

// `a` comes before `b`.
inline State Combine(State a, State b) {
  // As in PyTorch the first of equal maxima wins, and so does the last NaN. As in lax, the search
  // starts again after each NaN.
  const bool wins = SELECTS_AS_LAX ? (b.key != kNone) & ((b.key & 1) | !(a.value >= b.value))
                                   : (b.value > a.value) | (b.value != b.value);
  State both = wins | (a.key == kNone) ? b : a;
  if (SELECTS_AS_LAX) both.key |= a.key & 1;
  return both;
}
#endif

// One line of one pass.
template <int kAxis, typename Base = SlidingAxis<kAxis>>
struct Line : Base {
  using Base::image, Base::window, Base::stride, Base::low, Base::tile, Base::sources;
  static constexpr int destinations = kLayout.passes[kAxis].destinations;
  static constexpr int levels = kLayout.passes[kAxis].levels;
  static constexpr int inner_taps = kLayout.passes[kAxis].inner_taps;
  static constexpr Index outers = kLayout.passes[kAxis].outer, inners = kLayout.passes[kAxis].inner;
  static constexpr int64 input = kLayout.passes[kAxis].input, output = kLayout.passes[kAxis].output;
  static constexpr int64 summaries = kLayout.passes[kAxis].summaries;
  static constexpr bool is_first = kLayout.passes[kAxis].is_first;
  static constexpr bool is_last = kLayout.passes[kAxis].is_last;

  const Buffers& buffers;
  Index outer, inner;

  // The sources [Start, End) that a destination draws on.
  static int Start(int at) {
    return BACKWARD ? int(CeilDiv(at + low - window + 1, stride)) : at * stride - low;
  }
  static int End(int at) { return BACKWARD ? (at + low) / stride + 1 : Start(at) + window; }

  static Number Divisor(int o) {
    const int start = o * stride - low;
    if (DIVISOR) return is_last ? DIVISOR : 1;
    return Counted(start, start + window, image, Pick(kAxis, HIGH));
  }

  static int Count(int level) { return sources >> 4 * level; }
  Index Offset(int count, int at) const { return (outer * count + at) * inners + inner; }

  template <typename T>
  T& Summary(int level, int at) const {
    static_assert(kRadix == 1 << 4);
    State* first = buffers.workspace + summaries;
    UNROLLED for (int below = 1; below < levels; ++below) {
      if (below < level) first += outers * Count(below) * inners;
    }
    return reinterpret_cast<T&>(first[Offset(Count(level), at)]);
  }

  State Source(int at) const {
    const Index offset = Offset(sources, at);
    State state =
        is_first ? State{Signed(buffers.source[offset])} : buffers.workspace[input + offset];
#if SUMS
    if (BACKWARD) state.value *= 1 / Divisor(at);
#elif TAPS_IN
    if (is_first) state.key = buffers.given[offset];
#else
    if (is_first) state.key = SELECTS_AS_LAX && state.value != state.value;
    state.key += 2 * at * inner_taps;
#endif
    return state;
  }

#if TAPS_IN
  static int Winner(int at, State state) {
    return state.key < 0 ? -1 : at * stride - low + state.key / inner_taps;
  }

  void Summarise(int level, int index) const {
    Picked all{0x7fffffff, -1};
#pragma unroll 4
    for (int at = index * kRadix; at < (index + 1) * kRadix; ++at) {
      const int winner = level == 1 ? Winner(at, Source(at)) : 0;
      const Picked part = level == 1 ? Picked{winner, winner} : Summary<Picked>(level - 1, at);
      if (part.greatest >= 0) all = {min(all.least, part.least), max(all.greatest, part.greatest)};
    }
    Summary<Picked>(level, index) = all;
  }

  // How many sources from `at` on are known to pick nothing in the tile.
  int Skippable(int at, int origin) const {
    UNROLLED for (int level = levels; level > 0; --level) {
      if (at % (1 << 4 * level) || at >> 4 * level >= Count(level)) continue;
      const Picked picked = Summary<Picked>(level, at >> 4 * level);
      if (picked.greatest < origin || picked.least >= origin + tile) return 1 << 4 * level;
    }
    return 0;
  }

  // The windows that pick a position agree on the rest of the tap, because each row has one winner.
  void Reduce(int origin) const {
    State sums[tile];
    UNROLLED for (State& sum : sums)
      sum = {0, -1};
    // Those before the first pick nothing in the tile, and starting on a summary skips them sooner.
    const int first = max(Start(origin), 0) >> 4 * levels << 4 * levels;
    const int end = min(End(origin + tile - 1), sources);
    constexpr int kUnroll = levels ? 1 : 4;
#pragma unroll kUnroll
    for (int at = first; at < end; ++at) {
      if (const int skipped = Skippable(at, origin)) {
        at += skipped - 1;
        continue;
      }
      const State state = Source(at);
      const int member = Winner(at, state) - origin, rest = state.key % inner_taps;
      UNROLLED for (int t = 0; t < tile; ++t) {
        if (member == t) sums[t] = {sums[t].value + state.value, rest};
      }
    }
    UNROLLED for (int t = 0; t < tile; ++t)
      Write(origin + t, sums[t]);
  }
#else
  State At(int level, int at) const { return level ? Summary<State>(level, at) : Source(at); }

  void Summarise(int level, int index) const {
    State all = Nothing();
#pragma unroll 4
    for (int at = index * kRadix; at < (index + 1) * kRadix; ++at)
      all = Combine(all, At(level - 1, at));
    Summary<State>(level, index) = all;
  }

  // Each level takes the ends of the range that the next level's summaries do not cover.
  State Range(int start, int end) const {
    State left = Nothing(), right = Nothing();
    start = max(start, 0), end = min(end, sources);
    UNROLLED for (int level = 0; level <= levels; ++level) {
      const int stop = level == levels ? end : min(int(CeilDiv(start, kRadix)) * kRadix, end);
#pragma unroll 4
      for (; start < stop; ++start) left = Combine(left, At(level, start));
      const int floor = max(end / kRadix * kRadix, start);
#pragma unroll 4
      for (; end > floor; --end) right = Combine(At(level, end - 1), right);
      if (start >= end) break;
      start /= kRadix, end /= kRadix;
    }
    return Combine(left, right);
  }

  // The few sources between neighbouring windows' starts or ends. Loading from a clamped position
  // needs no branch, so all of a tile's loads can overlap.
  State Step(int start, int end) const {
    State all = Nothing();
#pragma unroll 4
    for (int i = 0; i < (BACKWARD ? 1 : stride); ++i) {
      const State state = Source(min(max(start + i, 0), sources - 1));
      const bool exists = start + i < end && unsigned(start + i) < unsigned(sources);
      all = Combine(all, exists ? state : Nothing());
    }
    return all;
  }

  static State Finished(int at, State state) {
#if SUMS
    return {BACKWARD ? state.value : state.value / Divisor(at)};
#else
    const auto padding = [](int position) { return State{Lowest(), 2 * position * inner_taps}; };
    if (SELECTS_AS_LAX && Start(at) < 0) state = Combine(padding(Start(at)), state);
    if (SELECTS_AS_LAX && End(at) > image) state = Combine(state, padding(max(Start(at), image)));
    state.key = state.key == kNone ? 0 : state.key - 2 * Start(at) * inner_taps;
    return state;
#endif
  }

  void Reduce(int origin) const {
    State heads[tile];  // From each window's start to the end of the core.
    heads[tile - 1] = Range(Start(origin + tile - 1), End(origin));
    UNROLLED for (int t = tile - 2; t >= 0; --t) {
      heads[t] = Combine(Step(Start(origin + t), Start(origin + t + 1)), heads[t + 1]);
    }
    State tail = Nothing();
    UNROLLED for (int t = 0; t < tile; ++t) {
      if (t > 0) tail = Combine(tail, Step(End(origin + t - 1), End(origin + t)));
      heads[t] = Finished(origin + t, Combine(heads[t], tail));
    }
    UNROLLED for (int t = 0; t < tile; ++t)
      Write(origin + t, heads[t]);
  }
#endif

  void Write(int at, State state) const {
    if (at >= destinations) return;
    const Index offset = Offset(destinations, at);
    if (!is_last) {
      buffers.workspace[output + offset] = state;
      return;
    }
#if TAPS_OUT
    buffers.found[offset] = state.key >> 1;
    if (SELECTS_AS_LAX && state.key & 1) state.value = __uint_as_float(0x7fc00000);
#endif
    buffers.destination[offset] = Signed(state.value);
  }
};

// Level 0 is the pass itself, and the others make its summaries.
template <int kAxis>
void RunStage(const Buffers& buffers, int level) {
  if constexpr (kLayout.passes[kAxis].is_active) {
    using L = Line<kAxis>;
    const auto for_lines = [&](Index count, auto body) {
      ForEach(L::outers * count * L::inners, [&](Index thread) {
        const Index inner = Take(thread, L::inners), index = Take(thread, count);
        body(L{{}, buffers, thread, inner}, index);
      });
    };
    if (L::levels > 0 && level > 0) {
      for_lines(L::Count(level), [&](const L& line, int index) { line.Summarise(level, index); });
    } else {
      constexpr Index kTiles = CeilDiv(L::destinations, L::tile);
      for_lines(kTiles, [](const L& line, int index) { line.Reduce(index * L::tile); });
    }
  }
}

KERNEL separable_pooling(BUFFERS, State* workspace, int64 axis, int64 level) {
  static_assert(sizeof(State) <= 2 * (sizeof(Number) > 4 ? 8 : 4) >> SUMS);
  const Buffers buffers{POINTERS, workspace};
  if (axis == 0) RunStage<0>(buffers, level);
  if (axis == 1) RunStage<1>(buffers, level);
  if (axis == 2) RunStage<2>(buffers, level);
}
