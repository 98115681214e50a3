// Layer norm, or without CENTERED, RMS norm, of each row of [rows, LENGTH]:
//     EPILOGUE(normalised * weight + bias).
// A TEAM of threads holds a row in registers, so every element is read once. The gradient finds
// the statistics again, which costs no traffic. Its EPILOGUE gives the cotangent of that argument,
// and stores those of any other operands.
#include "kernels/common/partial_sums.cuh"
#include "kernels/common/pointwise.cuh"
#include "kernels/common/teams.cuh"

using Index = INDEX;
using Result = RESULT;

constexpr int kWarp = 32, kTeams = kThreadsPerBlock / TEAM;
constexpr int kPacks = CeilDiv(LENGTH / LANES, TEAM), kValues = kPacks * LANES;
using Values = Number[kValues];

// Where one of the thread's packs starts in a row.
inline int Column(int pack) { return (pack * TEAM + threadIdx.x % TEAM) * LANES; }
inline bool Exists(int pack) {
  return (pack + 1) * TEAM * LANES <= LENGTH || Column(pack) < LENGTH;
}

// Zeros take the place of what lies past the row's end.
template <typename T>
void Read(const T* __restrict__ row, Values& values) {
  // A wider pack would need more alignment than a buffer has.
  constexpr int kStep = Gcd(LANES, 16 / sizeof(T));
  UNROLLED for (int i = 0; i < kValues; i += kStep) {
    Pack<T, kStep> pack{};
    if (Exists(i / LANES)) pack = Load<kStep>(row + Column(i / LANES) + i % LANES);
    UNROLLED for (int lane = 0; lane < kStep; ++lane)
      values[i + lane] = pack[lane];
  }
}

template <typename T>
void Write(T* __restrict__ row, const Values& values) {
  UNROLLED for (int pack = 0; pack < kPacks; ++pack) {
    if (Exists(pack)) Store<LANES>(row + Column(pack), values + pack * LANES);
  }
}

// The row's mean of term(i), for every thread of the team. The whole block must call it.
template <typename Term>
Number Mean(Term term) {
  Number sum = 0;
  UNROLLED for (int i = 0; i < kValues; ++i)
    sum += Exists(i / LANES) ? term(i) : 0;
  sum = SumOfTeam<Lesser(TEAM, kWarp)>(sum);
  if constexpr (TEAM > kWarp) {
    __shared__ Number of_warps[kThreadsPerBlock / kWarp];
    __syncthreads();
    if (threadIdx.x % kWarp == 0) of_warps[threadIdx.x / kWarp] = sum;
    __syncthreads();
    sum = 0;
    UNROLLED for (int warp = 0; warp < TEAM / kWarp; ++warp) {
      sum += of_warps[threadIdx.x / TEAM * (TEAM / kWarp) + warp];
    }
  }
  return sum / LENGTH;  // A reciprocal would miss an exact quotient.
}

struct Statistics {
  Number factor;
  Number slope;  // Of what is under the root, by the variance.
};

// Normalises in place. With FLOORED the variance is raised to eps, which is otherwise added to it.
inline Statistics Normalise(Values& x) {
  // The second round takes off what rounding left of a large mean, so a flat row becomes zeros.
  UNROLLED for (int round = 0; round < 2 * CENTERED; ++round) {
    const Number mean = Mean([&](int i) { return x[i]; });
    UNROLLED for (int i = 0; i < kValues; ++i)
      x[i] -= mean;
  }
  const Number variance = Mean([&](int i) { return x[i] * x[i]; });
  const Number eps = __longlong_as_double(EPS_BITS);
  const Number factor = rsqrt(!FLOORED ? variance + eps : variance < eps ? eps : variance);
  UNROLLED for (int i = 0; i < kValues; ++i)
    x[i] *= factor;
  return {factor, Number(!FLOORED || variance > eps ? 1 : variance < eps ? 0 : 0.5)};
}

// Calls body(offset, exists). A team without a row reads the last, to keep step with the others.
template <typename Body>
void ForRows(Index rows, Body body) {
  for (Index first = Index(blockIdx.x) * kTeams; first < rows; first += Index(gridDim.x) * kTeams) {
    const Index row = first + threadIdx.x / TEAM;
    body(min(row, rows - 1) * LENGTH, row < rows);
  }
}

struct Epilogue {
  EPILOGUE_BODY
};

// The epilogue for the row that starts `at`. Its loads start before the row is normalised.
struct RowEpilogue {
  const Epilogue epilogue;
  const Index at;
  Operands<Epilogue, LANES> operands[kPacks];

  RowEpilogue(const Epilogue& epilogue, Index at) : epilogue(epilogue), at(at) {
    UNROLLED for (int pack = 0; pack < kPacks; ++pack)
      operands[pack] = {epilogue, Site<Index>{{at + Column(pack)}, Exists(pack)}};
  }

  void Run(bool exists, const Values& x, const Values& weight, const Values& bias, Values& to) {
    UNROLLED for (int pack = 0; pack < kPacks; ++pack) {
      Number z[LANES];
      UNROLLED for (int lane = 0, i = pack * LANES; lane < LANES; ++lane, ++i)
        z[lane] = x[i] * weight[i] + bias[i];
      const Outputs<Epilogue, LANES> outputs(operands[pack], z);
      if (exists && Exists(pack)) outputs.StoreExtras(epilogue, at + Column(pack));
      UNROLLED for (int lane = 0; lane < LANES; ++lane)
        to[pack * LANES + lane] = outputs.at[0][lane];
    }
  }
};

#define OPERANDS                                                          \
  const Element* __restrict__ inputs, const Number* __restrict__ weights, \
      const Number* __restrict__ biases, EPILOGUE_OPERANDS

#if !BACKWARD
KERNEL row_norm(OPERANDS Result* __restrict__ outputs, int64 rows) {
  Values weight, bias;
  Read(weights, weight), Read(biases, bias);
  ForRows(rows, [&](Index at, bool exists) {
    Values x;
    Read(inputs + at, x);
    RowEpilogue epilogue({EPILOGUE_ARGUMENTS}, at);
    Normalise(x);
    epilogue.Run(exists, x, weight, bias, x);
    if (exists) Write(outputs + at, x);
  });
}
#else
#define PARAMETERS                                                                            \
  OPERANDS Element *__restrict__ gradients, Number *weight_gradients, Number *bias_gradients, \
      EPILOGUE_RESULTS Number *partials, int64 count

// Adds up the teams' sums for each column, in a fixed order.
inline void WriteBlockSums(const Values& sums, Number* to) {
  __shared__ Number shared[kTeams][TEAM * LANES];
  UNROLLED for (int pack = 0; pack < kPacks; ++pack) {
    __syncthreads();
    UNROLLED for (int lane = 0; lane < LANES; ++lane) {
      shared[threadIdx.x / TEAM][Column(0) + lane] = sums[pack * LANES + lane];
    }
    __syncthreads();
    const int first = pack * TEAM * LANES;
    for (int i = threadIdx.x; i < TEAM * LANES && first + i < LENGTH; i += kThreadsPerBlock) {
      Number sum = 0;
      for (int team = 0; team < kTeams; ++team) sum += shared[team][i];
      to[first + i] = sum;
    }
  }
}

KERNEL row_norm_gradient(PARAMETERS) {
  Values weight, bias, weight_sums{}, bias_sums{};
  Read(weights, weight), Read(biases, bias);
  ForRows(count, [&](Index at, bool exists) {
    Values x, g;
    Read(inputs + at, x);
    RowEpilogue epilogue({EPILOGUE_ARGUMENTS}, at);
    const auto [factor, slope] = Normalise(x);
    epilogue.Run(exists, x, weight, bias, g);
    UNROLLED for (int i = 0; i < kValues; ++i) {
      if (exists) weight_sums[i] += g[i] * x[i], bias_sums[i] += g[i];
    }
    UNROLLED for (int i = 0; i < kValues; ++i)
      g[i] *= weight[i];
    const Number mean = CENTERED ? Mean([&](int i) { return g[i]; }) : 0;
    const Number along = slope * Mean([&](int i) { return g[i] * x[i]; });
    UNROLLED for (int i = 0; i < kValues; ++i)
      g[i] = (g[i] - mean - x[i] * along) * factor;
    if (exists) Write(gradients + at, g);
  });
  Number* own = partials + int64(blockIdx.x) * 2 * LENGTH;
  WriteBlockSums(weight_sums, own), WriteBlockSums(bias_sums, own + LENGTH);
}

KERNEL add_blocks(PARAMETERS) {
  AddPartials(partials, count, 2 * LENGTH, SUM_COLUMNS, [&](int64 i, Number sum) {
    (i < LENGTH ? weight_gradients : bias_gradients)[i % LENGTH] = sum;
  });
}
#endif
