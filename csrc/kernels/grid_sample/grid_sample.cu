// Samples an image at a grid's points, or going BACKWARD gives the grid's gradient. A TEAM of
// threads shares a point's channels.
#include "kernels/common/teams.cuh"
#include "kernels/grid_sample/points.cuh"

constexpr int kLanes = CHANNELS_LAST ? Gcd(CHANNELS, 16 / sizeof(Element)) : 1;
constexpr int kUnroll = Greater(16 / (kCorners * kLanes), 1);

// Gives `use` each run of the thread's channels: its place in the output, and the corners' values.
template <typename Use>
void Gather(const Element* __restrict__ image, const Point& point, int member, Use use) {
  Corner corners[kCorners];
  UNROLLED for (int k = 0; k < kCorners; ++k)
    corners[k] = point.At(k);
#pragma unroll kUnroll
  for (Index channel = member * kLanes; channel < CHANNELS; channel += TEAM * kLanes) {
    Number values[kCorners][kLanes];
    UNROLLED for (int k = 0; k < kCorners; ++k) {
      Packed<kLanes>::Load(image + Offset(kImagePlane, point.sample, corners[k].position, channel),
                           corners[k].exists, values[k]);
    }
    use(Offset(kOutputPlane, point.sample, point.position, channel), values);
  }
}

// Whole warps run, since a team's shuffles need them.
template <typename Body>
void ForEachPoint(const GridElement* __restrict__ grid, Index batch, Body body) {
  ForEach(Index(RoundUp(batch * kTiledPlane * TEAM, 32)), [&](Index rest) {
    const int member = Take(rest, Index(TEAM));
    body(Point(grid, rest, 0, batch), member);
  });
}

#if BACKWARD
KERNEL grid_sample(const Element* __restrict__ image, const GridElement* __restrict__ grid,
                   const Element* __restrict__ cotangent, GridElement* __restrict__ gradient,
                   int64 batch) {
  ForEachPoint(grid, Index(batch), [&](const Point& point, int member) {
    Number dots[kCorners] = {};
    Gather(image, point, member, [&](Index offset, const Number(&values)[kCorners][kLanes]) {
      Number dy[kLanes];
      Packed<kLanes>::Load(cotangent + offset, true, dy);
      UNROLLED for (int i = 0; i < kCorners * kLanes; ++i)
        dots[i / kLanes] += values[i / kLanes][i % kLanes] * dy[i % kLanes];
    });
    UNROLLED for (int n = 0; n < RANK; ++n) {
      Number sum = 0;
      UNROLLED for (int k = 0; k < kCorners; ++k) {
        Number term = k >> n & 1 ? dots[k] : -dots[k];
        UNROLLED for (int other = 0; other < RANK; ++other)
          term *= other == n ? 1 : point.along[other].Weight(k >> other & 1);
        sum += point.At(k).exists ? term : 0;
      }
      sum = SumOfTeam<TEAM>(sum) * point.along[n].slope;
      if (point.exists && member == 0) gradient[point.InGrid() + n] = sum;
    }
  });
}
#else
KERNEL grid_sample(const Element* __restrict__ image, const GridElement* __restrict__ grid,
                   Element* __restrict__ output, int64 batch) {
  ForEachPoint(grid, Index(batch), [&](const Point& point, int member) {
    Gather(image, point, member, [&](Index offset, const Number(&values)[kCorners][kLanes]) {
      Number sums[kLanes] = {};
      UNROLLED for (int i = 0; i < kCorners * kLanes; ++i)
        sums[i % kLanes] += values[i / kLanes][i % kLanes] * point.At(i / kLanes).weight;
      Packed<kLanes>::Store(output + offset, point.exists, sums);
    });
  });
}
#endif
