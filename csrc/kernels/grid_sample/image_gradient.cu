// The image's gradient: each point adds its cotangent to its corners, by atomics.
//
// Those cost by the sector that a warp touches. So the sums lie as [sample, group, position, GROUP]
// channels, and neighbouring threads take neighbouring channels, or a point's left and right.
// Unless that is the result's own layout and type, they are in the workspace. If they are PAIRED,
// each has beside it a second sum for the row below, so a point's corners in a plane are
// neighbours.
#include "kernels/grid_sample/fixed_point.cuh"
#include "kernels/grid_sample/points.cuh"

using Sum = Choose<DETERMINISTIC, FixedPointSum<kOutputPlane>, Number>::Type;

constexpr Index kGroups = CeilDiv(CHANNELS, GROUP),
                kSumsASample = kGroups * kImagePlane * GROUP * (1 + PAIRED);
constexpr int kBelow = 2;  // The bit of a corner's number.

#if HAS_WORKSPACE
#define SUMS_PARAMETER Sum *workspace,
#define SUMS workspace
#else
#define SUMS_PARAMETER
#define SUMS (gradient + first * kSumsASample)
#endif
// Each stage takes `count` samples, from `first` on.
#define PARAMETERS                                                                                \
  const Element *__restrict__ cotangent, const GridElement *__restrict__ grid, Element *gradient, \
      SUMS_PARAMETER int64 first, int64 count

constexpr int kThreadsAPoint = ACROSS * SIDES;

// One thread's part of a point's terms. `own` are the sums of the point's sample.
template <typename Add>
void AddTerms(const Element* __restrict__ cotangent, const Point point, int lane, int side,
              Sum* own, Add add) {
#pragma unroll 4
  for (Index channel = lane; channel < CHANNELS; channel += ACROSS) {
    const Number dy = cotangent[Offset(kOutputPlane, point.sample, point.position, channel)];
    UNROLLED for (int k = 0; k < kCorners; k += SIDES) {
      if (PAIRED && k & kBelow) continue;
      Index group = channel;
      const Index member = Take(group, Index(GROUP));
      const auto sum_at = [&](const Corner& corner) {
        return own + ((group * kImagePlane + corner.position) * GROUP + member) * (1 + PAIRED);
      };
      const Corner corner = point.At(k + side);
#if PAIRED
      // Above the first row there is no pair, so that row's own sum takes the term.
      const Corner below = point.At(k + side + kBelow), upper = corner.exists ? corner : below;
      if (upper.exists)
        AddPair(sum_at(upper), dy * upper.weight, corner.exists ? dy * below.weight : 0);
#else
      if (corner.exists) add(*sum_at(corner), dy * corner.weight);
#endif
    }
  }
}

// A block finds so many POINTS at a time, each just once, and then shares them among its threads.
template <typename Add>
void Scatter(const Element* __restrict__ cotangent, const GridElement* __restrict__ grid, Sum* sums,
             Index first, Index count, Add add) {
  auto& points = Shared<Point[POINTS]>();
  for (Index start = Index(blockIdx.x) * POINTS; start < count * kTiledPlane;
       start += Index(gridDim.x) * POINTS) {
    if (threadIdx.x < POINTS) points[threadIdx.x] = Point(grid, start + threadIdx.x, first, count);
    __syncthreads();
    UNROLLED for (int turn = 0; turn < CeilDiv(POINTS * kThreadsAPoint, THREADS); ++turn) {
      int place = turn * THREADS + threadIdx.x;
      const int lane = Take(place, ACROSS), side = Take(place, SIDES);
      if (place >= POINTS || !points[place].exists) continue;
      Sum* const own = sums + (points[place].sample - first) * kSumsASample;
      AddTerms(cotangent, points[place], lane, side, own, add);
    }
    __syncthreads();
  }
}

KERNEL clear_sums(PARAMETERS) {
  ForEach(Index(count) * kSumsASample, [&](Index i) { SUMS[i] = Sum(); });
}

#if DETERMINISTIC
KERNEL measure_terms(PARAMETERS) {
  Scatter(cotangent, grid, SUMS, first, count, [](Sum& sum, Number term) { sum.Measure(term); });
}

KERNEL add_terms(PARAMETERS) {
  Scatter(cotangent, grid, SUMS, first, count, [](Sum& sum, Number term) { sum.Add(term); });
}
#else
KERNEL add_terms(PARAMETERS) {
  Scatter(cotangent, grid, SUMS, first, count,
          [](Sum& sum, Number term) { atomicAdd(&sum, term); });
}
#endif

#if HAS_WORKSPACE
// A thread takes kRun channels of kRows rows, so that few pairs are read twice.
constexpr int kRun = CHANNELS_LAST ? 1 : GROUP, kRows = PAIRED ? 4 : 1;
constexpr int kSumsARun = kRun * (1 + PAIRED);

inline void LoadRun(const Sum* from, bool exists, Number* to) {
#if DETERMINISTIC
  UNROLLED for (int n = 0; n < kSumsARun; ++n)
    to[n] = exists ? Number(from[n]) : 0;
#else
  LoadNumbers<kSumsARun>(from, exists, to);
#endif
}

KERNEL store_sums(PARAMETERS) {
  constexpr Index kHeight = Pick(1, IMAGE), kStrips = CeilDiv(kHeight, kRows);
  constexpr Index kColumns = Index(Pick(2, IMAGE)) * GROUP / kRun;
  Element* const results = gradient + first * CHANNELS * kImagePlane;
  ForEach(Index(count) * kGroups * Pick(0, IMAGE) * kStrips * kColumns, [&](Index plane) {
    const Index column = Take(plane, kColumns), top = Take(plane, kStrips) * kRows;
    const auto run_at = [&](int row) { return (plane * kHeight + top + row) * kColumns + column; };
    Number sums[PAIRED + kRows][kSumsARun];
    UNROLLED for (int row = -PAIRED; row < kRows; ++row) {
      const bool exists = top + row >= 0 && top + row < kHeight;
      LoadRun(SUMS + (exists ? run_at(row) : 0) * kSumsARun, exists, sums[PAIRED + row]);
    }
    UNROLLED for (int row = 0; row < kRows; ++row) {
      if (top + row >= kHeight) break;
      Index sample = run_at(row);
      const Index position = Take(sample, kImagePlane), channel = Take(sample, kGroups) * GROUP;
      UNROLLED for (int n = 0; n < kRun; ++n) {
        const Number total = PAIRED ? sums[row + 1][2 * n] + sums[row][2 * n + 1] : sums[row][n];
        if (CHANNELS_LAST) {
          results[run_at(row)] = total;
        } else if (channel + n < CHANNELS) {
          results[Offset(kImagePlane, sample, position, channel + n)] = total;
        }
      }
    }
  });
}
#endif
