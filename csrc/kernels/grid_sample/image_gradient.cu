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
// Of the `i`th element, in the order of the sums.
inline Number Total(const Sum* sums, Index i) {
  if (!PAIRED) return sums[i];
  constexpr Index kRow = Index(Pick(2, IMAGE)) * GROUP;
  const bool has_row_above = i / kRow % Pick(1, IMAGE) > 0;
  return Number(sums[2 * i]) + (has_row_above ? Number(sums[2 * (i - kRow) + 1]) : 0);
}

KERNEL store_sums(PARAMETERS) {
  Element* const results = gradient + first * CHANNELS * kImagePlane;
  if (CHANNELS_LAST) {
    return ForEach(Index(count) * CHANNELS * kImagePlane,
                   [&](Index i) { results[i] = Total(SUMS, i); });
  }
  ForEach(Index(count) * kGroups * kImagePlane, [&](Index i) {
    Index sample = i;
    const Index position = Take(sample, kImagePlane), channel = Take(sample, kGroups) * GROUP;
    constexpr int kRun = CHANNELS_LAST ? 1 : GROUP;
    Number values[kRun];
    UNROLLED for (int n = 0; n < kRun; ++n)
      values[n] = Total(SUMS, i * GROUP + n);
    UNROLLED for (int n = 0; n < kRun; ++n) {
      if (channel + n < CHANNELS)
        results[Offset(kImagePlane, sample, position, channel + n)] = values[n];
    }
  });
}
#endif
