// Two sums along the middle axis of [outer, length, INNER], in one read. Forward they are the mean
// and the variance. BACKWARD they are the gradients of the scale and the offset in
//     ACTIVATION((x - center) * scale + offset).
// A team of ROWS x COLUMNS threads takes one part of the axis, and each thread LANES neighbours.
#include "kernels/common/activations.cuh"

using Index = INDEX;
using Result = RESULT;

// Without an inner axis, a thread's lanes lie along the summed one.
constexpr bool kAlong = INNER == 1;
constexpr int kChannels = kAlong ? 1 : LANES;
constexpr Index kWidth = kAlong ? LANES : INNER;
constexpr Index kTiles = CeilDiv(kWidth / LANES, COLUMNS);
constexpr int kTeam = ROWS * COLUMNS, kTeams = kThreadsPerBlock / kTeam;
constexpr int kLoadsInFlight = 4;
constexpr int kWarp = 32;

// Forward: means, and summed squares about them.
template <int kCount>
struct Sums {
  Number count, first[kCount], second[kCount];

  Sums<1> operator[](int i) const { return {count, {first[i]}, {second[i]}}; }

  void Add(const Sums& other) {
    if (other.count == 0) return;
    const Number share = other.count / (count + other.count);
    UNROLLED for (int i = 0; i < kCount; ++i) {
      const Number step = other.first[i] - first[i];
      first[i] += BACKWARD ? other.first[i] : step * share;
      second[i] += other.second[i] + (BACKWARD ? 0 : step * count * (step * share));
    }
    count += other.count;
  }

  // Row 0 gets those of all kRows rows, whose threads lie kColumns apart. The order is fixed.
  template <int kRows, int kColumns>
  void AddRows(int row, bool is_in_team) {
    __shared__ Sums shared[kThreadsPerBlock];
    UNROLLED for (int step = 1; step < kRows; step *= 2) {
      if (row % (2 * step) == step) shared[threadIdx.x] = *this;
      __syncthreads();
      if (is_in_team && row % (2 * step) == 0 && row + step < kRows) {
        Add(shared[threadIdx.x + step * kColumns]);
      }
    }
  }
};

inline void Write(const Sums<1>& sums, Number* first, Number* second) {
  *first = sums.first[0];
  *second = BACKWARD ? sums.second[0] : sums.second[0] / sums.count;
}

#if BACKWARD
#define OPERANDS                                                             \
  const Element* __restrict__ inputs, const Number* __restrict__ centers,    \
      const Number* __restrict__ scales, const Number* __restrict__ offsets, \
      const Result* __restrict__ cotangents
#else
#define OPERANDS const Element* __restrict__ inputs
#endif
#define PARAMETERS                                                                        \
  OPERANDS, Number *firsts, Number *seconds, Sums<1>*partials, int64 outer, int64 length, \
      int64 parts

KERNEL channel_sums(PARAMETERS) {
  const int team = threadIdx.x / kTeam, row = threadIdx.x % kTeam / COLUMNS;
  // Last to first: the kernel before has left the end in the L2 cache, and the next wants the
  // start.
  Index task = Index(gridDim.x - 1 - blockIdx.x) * kTeams + team;
  const Index column = (Take(task, kTiles) * COLUMNS + threadIdx.x % COLUMNS) * LANES;
  const Index part = Take(task, Index(parts));
  const bool works = team < kTeams && task < outer && column < kWidth;
  const Index rows = kAlong ? length / LANES : length, rows_a_part = (rows - 1) / Index(parts) + 1;
  const Index start = part * rows_a_part + row, stop = min(rows, (part + 1) * rows_a_part);
  const Index channel = kAlong ? task : task * INNER + column;

  Sums<LANES> sums{};
  if (works && start < stop) {
    const Index origin = task * rows * kWidth + column;
    Number center[LANES];
#if BACKWARD
    Number scale[LANES], offset[LANES];
    UNROLLED for (int i = 0; i < LANES; ++i) {
      const Index at = channel + i % kChannels;
      center[i] = centers[at], scale[i] = scales[at], offset[i] = offsets[at];
    }
#else
    // Squares about a nearby value do not cancel, however large the mean is.
    const auto nearby = Load<LANES>(inputs + origin + start * kWidth);
    UNROLLED for (int i = 0; i < LANES; ++i)
      center[i] = nearby[i];
#endif
    for (Index at = start; at < stop; at += kLoadsInFlight * ROWS) {
      Pack<Element, LANES> x[kLoadsInFlight];
      [[maybe_unused]] Pack<Result, LANES> dy[kLoadsInFlight];
      UNROLLED for (int k = 0; k < kLoadsInFlight; ++k) {
        // Past the end it loads the first again, so that no load waits for a branch.
        const Index place = origin + (at + k * ROWS < stop ? at + k * ROWS : at) * kWidth;
        x[k] = Load<LANES>(inputs + place);
#if BACKWARD
        dy[k] = Load<LANES>(cotangents + place);
#endif
      }
      UNROLLED for (int k = 0; k < kLoadsInFlight; ++k) {
        const bool exists = at + k * ROWS < stop;
        UNROLLED for (int i = 0; i < LANES; ++i) {
          const Number centered = Number(x[k][i]) - center[i];
#if BACKWARD
          const Number g = Derive<Number>(ACTIVATION, __longlong_as_double(SLOPE_BITS),
                                          centered * scale[i] + offset[i], dy[k][i]);
          if (exists) sums.first[i] += g * centered, sums.second[i] += g;
#else
          if (exists) sums.first[i] += centered, sums.second[i] += centered * centered;
#endif
        }
      }
    }
    sums.count = (stop - start - 1) / ROWS + 1;
    UNROLLED for (int i = 0; i < LANES * !BACKWARD; ++i) {
      const Number mean = sums.first[i] * (1 / sums.count);
      const Number squares = sums.second[i] - mean * sums.first[i];
      sums.first[i] = center[i] + mean, sums.second[i] = squares < 0 ? 0 : squares;
    }
  }

#if INNER == 1
  Sums<1> total = sums[0];
  UNROLLED for (int i = 1; i < LANES; ++i)
    total.Add(sums[i]);
#else
  Sums<LANES>& total = sums;
#endif
  total.AddRows<ROWS, COLUMNS>(row, team < kTeams);
  if (!works || row > 0) return;
  UNROLLED for (int i = 0; i < kChannels; ++i) {
    if (parts == 1) {
      Write(total[i], firsts + channel + i, seconds + channel + i);
    } else {
      partials[(channel + i) * parts + part] = total[i];
    }
  }
}

// A warp adds up one channel's parts.
KERNEL add_parts(PARAMETERS) {
  const int64 channel = (int64(blockIdx.x) * kThreadsPerBlock + threadIdx.x) / kWarp;
  const int row = threadIdx.x % kWarp;
  const bool works = channel < outer * INNER;
  Sums<1> sums{};
  for (int part = row; works && part < parts; part += kWarp)
    sums.Add(partials[channel * parts + part]);
  sums.AddRows<kWarp, 1>(row, true);
  if (works && row == 0) Write(sums, firsts + channel, seconds + channel);
}
