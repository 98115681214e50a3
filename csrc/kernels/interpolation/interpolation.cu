// Resamples [outer, IMAGE, INNER] to [outer, OUTPUT, INNER]. Along each axis an output is a
// weighted sum of up to TAPS neighbouring inputs, which two tables give. With the tables of the
// transpose, it is the gradient too, and so needs no scatter.
#include "kernels/common/packed.cuh"

using Index = INDEX;

constexpr int Taps(int axis) { return Pick(axis, TAPS); }
constexpr int kMostTaps = Taps(0) > Taps(1) && Taps(0) > Taps(2) ? Taps(0)
                          : Taps(1) > Taps(2)                    ? Taps(1)
                                                                 : Taps(2);

// One output's row in the tables, which list the three axes in turn.
template <int kAxis>
struct Window {
  Window(const int32* __restrict__ starts, const Number* __restrict__ table, Index output) {
    const Index row = output + (kAxis > 0) * Pick(0, OUTPUT) + (kAxis > 1) * Pick(1, OUTPUT);
    // A stored program brings its own tables, so they are kept inside the image here.
    start = max(0, min(starts[row], Pick(kAxis, IMAGE) - Taps(kAxis)));
    weights = table + row * kMostTaps;
  }

  int start;
  const Number* weights;
};

KERNEL interpolation(const Element* __restrict__ inputs, const int32* __restrict__ starts,
                     const Number* __restrict__ table, Element* __restrict__ outputs, int64 outer) {
  constexpr Index kPacks = INNER / LANES;
  ForEach(Index(outer) * Pick(0, OUTPUT) * Pick(1, OUTPUT) * Pick(2, OUTPUT) * kPacks,
          [&](Index i) {
            Index rest = i;
            const Index column = Take(rest, kPacks) * LANES;
            const Window<2> width(starts, table, Take(rest, Index(Pick(2, OUTPUT))));
            const Window<1> height(starts, table, Take(rest, Index(Pick(1, OUTPUT))));
            const Window<0> depth(starts, table, Take(rest, Index(Pick(0, OUTPUT))));
            Number sums[LANES] = {};
            for (int d = 0; d < Taps(0); ++d) {
#pragma unroll 4
              for (int h = 0; h < Taps(1); ++h) {
                const Index row =
                    (rest * Pick(0, IMAGE) + depth.start + d) * Pick(1, IMAGE) + height.start + h;
#pragma unroll 4
                for (int w = 0; w < Taps(2); ++w) {
                  const Number weight = depth.weights[d] * height.weights[h] * width.weights[w];
                  Number x[LANES];
                  // A tap without weight is not read, so that an infinity there stays there.
                  Packed<LANES>::Load(
                      inputs + (row * Pick(2, IMAGE) + width.start + w) * INNER + column,
                      weight != 0, x);
                  UNROLLED for (int lane = 0; lane < LANES; ++lane)
                    sums[lane] += weight * x[lane];
                }
              }
            }
            Packed<LANES>::Store(outputs + i * LANES, true, sums);
          });
}
