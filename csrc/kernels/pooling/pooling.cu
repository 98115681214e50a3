// Pooling over a tensor seen as [OUTER, depth, height, width, INNER]. Channels-last data has its
// channels in INNER, channels-first data in OUTER.
//
// Both directions are gathers, so results are deterministic: a thread owns a TILE of destination
// positions, LANES wide, and visits each source position that touches the tile once. Forward, the
// source is the image and the destination is the output; BACKWARD swaps them.
#include "kernels/common/sliding_axis.cuh"
#include "kernels/pooling/reductions.cuh"

template <int kAxis, typename Base = SlidingAxis<kAxis>>
struct Axis : Base {
  using Base::image, Base::output, Base::window, Base::stride, Base::dilation, Base::low;
  using Base::tile, Base::sources;
  static constexpr int high = Pick(kAxis, HIGH);
  static constexpr int span = (window - 1) * dilation + 1;
  static constexpr int destinations = BACKWARD ? image : output;
  static constexpr int tiles = CeilDiv(destinations, tile);
  static constexpr int step = !BACKWARD && tile == 1 ? dilation : 1;
  // Every tile then meets its sources as the first does, and taps fold to constants.
  static constexpr bool periodic = !ADAPTIVE && (!BACKWARD || tile % stride == 0);

  // The image positions [Start, End) that output `o` covers.
  static constexpr int Start(int o) {
    return ADAPTIVE ? int(int64(o) * image / output) : o * stride - low;
  }
  static constexpr int End(int o) {
    return ADAPTIVE ? int(CeilDiv(int64(o + 1) * image, output)) : Start(o) + span;
  }

  static constexpr int FirstSourceOf(int destination) {
    if (!BACKWARD) return Start(destination);
    if (ADAPTIVE) return int64(destination) * output / image;
    return CeilDiv(destination + low - span + 1, stride);
  }
  static constexpr int LastSourceOf(int destination) {
    if (!BACKWARD) return End(destination) - 1;
    if (ADAPTIVE) return CeilDiv(int64(destination + 1) * output, image) - 1;
    return FloorDiv(destination + low, stride);
  }
  static constexpr int Visits(int origin) {
    const int from = periodic ? 0 : origin;
    return (LastSourceOf(from + tile - 1) - FirstSourceOf(from)) / step + 1;
  }

  int origin;  // The tile's first destination.

  int Source(int visit) const {
    if (!periodic) return FirstSourceOf(origin) + visit * step;
    return FirstSourceOf(0) + (BACKWARD ? origin / stride : origin * stride) + visit * step;
  }
  bool Inside(int visit) const { return unsigned(Source(visit)) < unsigned(sources); }
  // Loading from a clamped position needs no branch, so all of a tile's loads can overlap.
  int Clamped(int visit) const { return min(max(Source(visit), 0), sources - 1); }

  // The tap that ties a visit to the tile's member `t`, or -1.
  int TapOf(int visit, int t) const {
    const int from = periodic ? 0 : origin;
    const int source = FirstSourceOf(from) + visit * step;
    const int o = BACKWARD ? source : from + t, i = BACKWARD ? from + t : source;
    const int offset = i - Start(o);
    return offset >= 0 && i < End(o) && offset % dilation == 0 ? offset / dilation : -1;
  }

  // The first tap inside the image, which wins where no value exceeds the lowest.
  int FirstTap(int t) const {
    return min((max(-Start(origin + t), 0) + dilation - 1) / dilation, window - 1);
  }

  static int Count(int o) { return Counted(Start(o), End(o), image, high); }
};

using Depth = Axis<0>;
using Height = Axis<1>;
using Width = Axis<2>;

constexpr int kRows = Depth::tile * Height::tile;
constexpr int kRowLength = Width::tile * LANES;
constexpr bool kUnrollVisits =
    Depth::periodic && Height::periodic && Width::periodic &&
    int64(Depth::Visits(0)) * Height::Visits(0) * Width::Visits(0) <= 128;
constexpr int kUnroll = kUnrollVisits ? 128 : 1;

inline Number Divisor(int d, int h, int w) {
  if (DIVISOR) return Number(DIVISOR);
  return Number(Depth::Count(d)) * Height::Count(h) * Width::Count(w);
}

constexpr int TapIndex(int d, int h, int w) { return (d * Height::window + h) * Width::window + w; }

inline Number MaxOrNan(Number a, Number b) {
#if __CUDA_ARCH__ >= 800
  if constexpr (kIsFloat && sizeof(Number) == 4) {
    float result;
    asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(float(a)), "f"(float(b)));
    return result;
  }
#endif
  return (b > a) | (b != b) ? b : a;
}

struct Tile {
  Index outer, inner;
  Depth d;
  Height h;
  Width w;
  Number values[kRows][kRowLength];
  int taps[kRows][kRowLength];
  Number selected[kRows][kRowLength];  // The value at lax's tap, which may not be the maximum.

  explicit Tile(Index thread) {
    inner = Take(thread, INNER / LANES) * LANES;
    w.origin = Take(thread, Width::tiles) * Width::tile;
    h.origin = Take(thread, Height::tiles) * Height::tile;
    d.origin = Take(thread, Depth::tiles) * Depth::tile;
    outer = thread;
  }

  // Calls body(row, td, th, tw) for each member.
  template <typename Body>
  void ForMembers(Body body) {
    UNROLLED for (int row = 0; row < kRows; ++row) {
      UNROLLED for (int tw = 0; tw < Width::tile; ++tw) {
        body(row, row / Height::tile, row % Height::tile, tw);
      }
    }
  }

  bool Exists(int td, int th, int tw) const {
    return d.origin + td < Depth::destinations && h.origin + th < Height::destinations &&
           w.origin + tw < Width::destinations;
  }

  Index Destination(int td, int th, int tw) const {
    const Index plane = outer * Depth::destinations + d.origin + td;
    const Index row = plane * Height::destinations + h.origin + th;
    return (row * Width::destinations + w.origin + tw) * INNER + inner;
  }

  void Begin(const Tap* __restrict__ given) {
    ForMembers([&](int row, int td, int th, int tw) {
      Pack<Tap, LANES> picked{};
      if (kReduction == selection && !BACKWARD && Exists(td, th, tw)) {
        picked = Load<LANES>(given + Destination(td, th, tw));
      }
      const int first =
          SELECTS_AS_LAX ? 0 : TapIndex(d.FirstTap(td), h.FirstTap(th), w.FirstTap(tw));
      UNROLLED for (int lane = 0; lane < LANES; ++lane) {
        values[row][tw * LANES + lane] = kReduction <= argmax ? Lowest() : Number(0);
        selected[row][tw * LANES + lane] = Lowest();
        taps[row][tw * LANES + lane] = kReduction == argmax ? first : picked[lane];
      }
    });
  }

  void Visit(const Element* __restrict__ source, const Tap* __restrict__ given, int vd, int vh,
             int vw) {
    const bool inside = d.Inside(vd) && h.Inside(vh) && w.Inside(vw);
    const Index line = (outer * Depth::sources + d.Clamped(vd)) * Height::sources + h.Clamped(vh);
    const Index at = (line * Width::sources + w.Clamped(vw)) * INNER + inner;
    const auto loaded = Load<LANES>(source + at);
    Pack<Tap, LANES> picked{};
    if (kReduction == selection && BACKWARD) picked = Load<LANES>(given + at);
    Number share = 1;
    if (kReduction == average && BACKWARD) {
      share /= Divisor(d.Clamped(vd), h.Clamped(vh), w.Clamped(vw));
    }

    ForMembers([&](int row, int td, int th, int tw) {
      const int tap_d = d.TapOf(vd, td), tap_h = h.TapOf(vh, th), tap_w = w.TapOf(vw, tw);
      if (tap_d < 0 || tap_h < 0 || tap_w < 0) return;
      const int tap = TapIndex(tap_d, tap_h, tap_w);
      UNROLLED for (int lane = 0; lane < LANES; ++lane) {
        const Number value = Signed(loaded[lane]);
        Number& result = values[row][tw * LANES + lane];
        int& result_tap = taps[row][tw * LANES + lane];
        if (SELECTS_AS_LAX) {
          const Number rival = inside ? value : Lowest();
          Number& holder = selected[row][tw * LANES + lane];
          result_tap = holder >= rival ? result_tap : tap;
          holder = holder >= rival ? holder : rival;
          result = MaxOrNan(result, rival);
        } else if (kReduction <= argmax) {
          // As in PyTorch: the first of equal maxima wins, and so does the last NaN.
          const bool wins = inside & ((value > result) | (value != value));
          result = wins ? value : result;
          result_tap = wins ? tap : result_tap;
        } else if (kReduction == selection) {
          if (inside & ((BACKWARD ? picked[lane] : result_tap) == tap)) result += value;
        } else if (inside) {
          result += value * share;
        }
      }
    });
  }

  void Divide() {
    ForMembers([&](int row, int td, int th, int tw) {
      const Number divisor = Divisor(d.origin + td, h.origin + th, w.origin + tw);
      UNROLLED for (int lane = 0; lane < LANES; ++lane) {
        Number& sum = values[row][tw * LANES + lane];
        // A reciprocal's rounding vanishes in 16 bits, and a division is slow.
        sum = sizeof(Element) == 2 ? sum * (1 / divisor) : sum / divisor;
      }
    });
  }

  void Negate() {
    ForMembers([&](int row, int, int, int tw) {
      UNROLLED for (int i = tw * LANES; i < (tw + 1) * LANES; ++i)
        values[row][i] = -values[row][i];
    });
  }

  template <typename T, typename Value>
  void Write(T* __restrict__ to, const Value (&rows)[kRows][kRowLength]) {
    constexpr int kRowBytes = kRowLength * sizeof(T);
    constexpr bool kWholeRows = INNER == LANES && Width::destinations % Width::tile == 0 &&
                                kRowBytes <= 16 && (kRowBytes & (kRowBytes - 1)) == 0;
    ForMembers([&](int row, int td, int th, int tw) {
      if (!Exists(td, th, tw) || (kWholeRows && tw > 0)) return;
      Store<kWholeRows ? kRowLength : LANES>(to + Destination(td, th, tw), rows[row] + tw * LANES);
    });
  }
};

inline void Pool(const Tap* __restrict__ given, const Element* __restrict__ source,
                 Element* __restrict__ destination, Tap* __restrict__ found) {
  constexpr Index kThreads =
      Index(OUTER) * Depth::tiles * Height::tiles * Width::tiles * (INNER / LANES);
  ForEach(kThreads, [&](Index thread) {
    Tile tile(thread);
    tile.Begin(given);
#pragma unroll kUnroll
    for (int vd = 0; vd < Depth::Visits(tile.d.origin); ++vd) {
#pragma unroll kUnroll
      for (int vh = 0; vh < Height::Visits(tile.h.origin); ++vh) {
#pragma unroll kUnroll
        for (int vw = 0; vw < Width::Visits(tile.w.origin); ++vw) {
          tile.Visit(source, given, vd, vh, vw);
        }
      }
    }
    if (kReduction == average && !BACKWARD) tile.Divide();
    if (NEGATED) tile.Negate();
    tile.Write(destination, tile.values);
    if (kReduction == argmax) tile.Write(found, tile.taps);
  });
}

KERNEL pooling(BUFFERS) { Pool(POINTERS); }
