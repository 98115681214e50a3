// Two sums over the first and third axes of [samples, outer, length, INNER], in one read. Forward
// they are the mean and the variance. BACKWARD they are the gradients of the scale and the offset
// in
//     ACTIVATION((x - center) * scale + offset).
// Teams of ROWS x COLUMNS threads take turns along the summed axes, in `parts`, and each thread
// takes LANES neighbours. Without OVER_SAMPLES there is one sample.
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

  // Row 0 gets those of all the rows, whose threads lie `columns` apart. The order is fixed.
  void AddRows(int rows, int columns, int row, bool is_in_team) {
    __shared__ Sums shared[kThreadsPerBlock];
    for (int step = 1; step < rows; step *= 2) {
      const int place = row & (2 * step - 1);
      if (place == step) shared[threadIdx.x] = *this;
      __syncthreads();
      if (is_in_team && place == 0 && row + step < rows) Add(shared[threadIdx.x + step * columns]);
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
#define PARAMETERS                                                                         \
  OPERANDS, Number *firsts, Number *seconds, Sums<1>*partials, int64 samples, int64 outer, \
      int64 length, int64 parts

RESIDENT_KERNEL(RESIDENT) channel_sums(PARAMETERS) {
  const int team = threadIdx.x / kTeam, row = threadIdx.x % kTeam / COLUMNS;
  // Last to first: the kernel before has left the end in the L2 cache, and the next wants the
  // start.
  Index task = Index(gridDim.x - 1 - blockIdx.x) * kTeams + team;
  const Index column = (Take(task, kTiles) * COLUMNS + threadIdx.x % COLUMNS) * LANES;
  const Index part = Take(task, Index(parts));
  const bool works = team < kTeams && task < outer && column < kWidth;
  const Index rows_a_sample = kAlong ? length / LANES : length, rows = samples * rows_a_sample;
  const Index channel = kAlong ? task : task * INNER + column;
  const auto place_of = [&](Index from_end) {
    Index sample = rows - 1 - from_end;
    const Index own = OVER_SAMPLES ? Take(sample, rows_a_sample) : sample;
    return ((OVER_SAMPLES * sample * Index(outer) + task) * rows_a_sample + own) * kWidth + column;
  };

  Sums<LANES> sums{};
  if (Index at = part * kLoadsInFlight * ROWS + row; works && at < rows) {
    Number center[LANES];
#if BACKWARD
    Number scale[LANES], offset[LANES];
    UNROLLED for (int i = 0; i < LANES; ++i) {
      const Index own = channel + i % kChannels;
      center[i] = centers[own], scale[i] = scales[own], offset[i] = offsets[own];
    }
#else
    // Squares about a nearby value do not cancel, however large the mean is.
    const auto nearby = Load<LANES>(inputs + place_of(at));
    UNROLLED for (int i = 0; i < LANES; ++i)
      center[i] = nearby[i];
#endif
    struct Terms {
      Pack<Element, LANES> x;
      Pack<Result, LANES> dy;
    };
    const auto load = [&](Index place) {
      Terms terms{Load<LANES>(inputs + place)};
#if BACKWARD
      terms.dy = Load<LANES>(cotangents + place);
#endif
      return terms;
    };
    const auto add = [&](const Terms& terms) {
      UNROLLED for (int i = 0; i < LANES; ++i) {
        const Number centered = Number(terms.x[i]) - center[i];
#if BACKWARD
        const Number g = Derive<Number>(ACTIVATION, __longlong_as_double(SLOPE_BITS),
                                        centered * scale[i] + offset[i], terms.dy[i]);
        sums.first[i] += g * centered, sums.second[i] += g;
#else
        sums.first[i] += centered, sums.second[i] += centered * centered;
#endif
      }
    };
    Index count = 0;
#pragma unroll 1
    for (; at + (kLoadsInFlight - 1) * ROWS < rows; at += Index(parts) * kLoadsInFlight * ROWS) {
      Terms terms[kLoadsInFlight];
      UNROLLED for (int k = 0; k < kLoadsInFlight; ++k)
        terms[k] = load(place_of(at + k * ROWS));
      UNROLLED for (int k = 0; k < kLoadsInFlight; ++k)
        add(terms[k]);
      count += kLoadsInFlight;
    }
#pragma unroll 1
    for (; at < rows; at += ROWS, ++count) add(load(place_of(at)));

    sums.count = count;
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
  total.AddRows(ROWS, COLUMNS, row, team < kTeams);
  if (!works || row > 0) return;
  UNROLLED for (int i = 0; i < kChannels; ++i) {
    if (parts == 1) {
      Write(total[i], firsts + channel + i, seconds + channel + i);
    } else {
      partials[(channel + i) * parts + part] = total[i];
    }
  }
}

// So many `adders` share a channel's parts.
KERNEL add_parts(PARAMETERS, int64 adders) {
  const int64 channel =
      int64(blockIdx.x) * (kThreadsPerBlock / int(adders)) + threadIdx.x / int(adders);
  const int row = threadIdx.x % int(adders);
  const bool works = channel < outer * INNER;
  Sums<1> sums{};
  for (int first = row; works && first < parts; first += kLoadsInFlight * adders) {
    Sums<1> loaded[kLoadsInFlight] = {};
    UNROLLED for (int k = 0; k < kLoadsInFlight; ++k) {
      if (first + k * adders < parts) loaded[k] = partials[channel * parts + first + k * adders];
    }
    UNROLLED for (int k = 0; k < kLoadsInFlight; ++k)
      sums.Add(loaded[k]);
  }
  sums.AddRows(adders, 1, row, true);
  if (works && row == 0) Write(sums, firsts + channel, seconds + channel);
}
