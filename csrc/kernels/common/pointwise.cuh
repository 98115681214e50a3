// Runs pointwise programs. For a program such as EPILOGUE, csrc/pointwise/source.cc defines
//
//   EPILOGUE_BODY                        the members of a struct, which holds its tensors
//   EPILOGUE_OPERANDS, EPILOGUE_RESULTS  a kernel's parameters for those, each ending in a comma
//   EPILOGUE_ARGUMENTS                   the same names, to initialise the struct
#pragma once

#include "kernels/common/packed.cuh"

inline double Logistic(double x) { return 1 / (1 + exp(-x)); }
// The exact functions would take longer than the loads around them.
inline float Logistic(float x) { return FastReciprocal(1 + FastExp2(x * -1.442695041f)); }

inline double Expm1(double x) { return expm1(x); }
// expm1 is long enough to be branched around, once for each element. Near zero its series serves.
inline float Expm1(float x) {
  const float tail = 1 / 24.f + x * (1 / 120.f + x * (1 / 720.f));
  const float series = x * (1 + x * (1 / 2.f + x * (1 / 6.f + x * tail))), far = __expf(x) - 1;
  return fabs(x) < 0.25f ? series : far;
}

inline double Sin(double x) { return sin(x); }
inline double Cos(double x) { return cos(x); }
// |x| / pi, as a whole number and a rest of at most a half. The library reduces a large x in a
// loop, which every element of an unrolled tile would repeat. This has no branch.
struct HalfTurns {
  float rest;
  uint32 sign;  // Its bit is set if the whole number is odd.

  explicit HalfTurns(float value) {
    const double x = fabs(value);
    // Their sum is 1/pi. From 2^78, x times the first is even, and the other two are needed.
    constexpr double kHigh = 0.31830988618379064, kMiddle = 3.583247455607534e-17,
                     kLow = -1.0721436282893004e-33;
    const bool is_huge = fabs(value) >= 0x1p78f;
    const double high = is_huge ? kMiddle : kHigh, low = is_huge ? kLow : kMiddle;
    // Adding the first rounds to a whole number, in the low bits. The second rounds what is
    // positive to an even one.
    constexpr double kRounding = 0x1.8p52, kToEven = 0x1.8p53;
    const double even = fma(x, high, kToEven) - kToEven;
    const double few = fma(x, low, fma(x, high, -even)), whole = few + kRounding;
    rest = few - (whole - kRounding);
    sign = uint32(__double_as_longlong(whole)) << 31;
  }
};

// Negates the value if the top bit is set.
inline float WithSignOf(uint32 bits, float value) {
  return __uint_as_float(__float_as_uint(value) ^ (bits & 0x80000000));
}

// The polynomials are least-squares fits, within 1e-8.
inline float Sin(float x) {
  const HalfTurns turns(x);
  const float s = turns.rest * turns.rest;
  const float tail = -5.16770983f + s * (2.55006957f + s * (-0.59824121f + s * 0.0775586367f));
  return WithSignOf(__float_as_uint(x) ^ turns.sign, turns.rest * (3.14159274f + s * tail));
}
inline float Cos(float x) {
  const HalfTurns turns(x);
  const float s = turns.rest * turns.rest;
  const float tail = 4.05870962f + s * (-1.33521557f + s * (0.234951735f + s * -0.0244173054f));
  return WithSignOf(turns.sign, 1 + s * (-4.93480206f + s * tail));
}

enum Extent { kFull, kChannel, kSample };

// Which of a program's inputs or outputs a tensor is.
template <int kPlace, Extent kExtent>
struct Port {
  static constexpr int place = kPlace;
  static constexpr Extent extent = kExtent;
};

// Where some neighbouring elements lie in a tensor of each extent.
template <typename Index>
struct Site {
  Index offsets[3];
  bool exists;  // Otherwise the full-size tensors are not touched. The other offsets must be valid.
};

// A program's operands for kCount neighbours in memory: channels, or else positions of one channel.
template <typename Program, int kCount, bool kAreChannels = true>
struct Operands {
  Number at[Program::kInputs][kCount];

  Operands() = default;
  template <typename Index>
  Operands(const Program& program, const Site<Index>& site) {
    program.ForOperands([&](auto port, const auto* tensor) {
      using Given = decltype(port);
      constexpr int kLoaded = Given::extent == kFull || kAreChannels ? kCount : 1;
      Number* to = at[Given::place];
      LoadNumbers<kLoaded>(tensor + site.offsets[Given::extent],
                           Given::extent != kFull || site.exists, to);
      UNROLLED for (int i = kLoaded; i < kCount; ++i)
        to[i] = to[0];
    });
  }
};

// Its outputs for the same elements.
template <typename Program, int kCount, bool kAreChannels = true>
struct Outputs {
  Number at[Program::kOutputs][kCount];

  Outputs(const Operands<Program, kCount, kAreChannels>& operands, const Number* values) {
    UNROLLED for (int i = 0; i < kCount; ++i) {
      Number in[Program::kInputs] = {values[i]}, out[Program::kOutputs];
      UNROLLED for (int n = 1; n < Program::kInputs; ++n)
        in[n] = operands.at[n][i];
      Program::Run(in, out);
      UNROLLED for (int n = 0; n < Program::kOutputs; ++n)
        at[n][i] = out[n];
    }
  }

  // The term that element `i` adds to one of the program's sums.
  Number Term(int sum, int i) const { return at[Program::kOutputs - Program::kSums + sum][i]; }

  // Writes the full-size results beyond the first.
  template <typename Index>
  void StoreExtras(const Program& program, Index offset) const {
    program.ForExtras([&](auto port, auto* tensor) {
      using Given = decltype(port);
      if constexpr (Given::extent == kFull) StoreNumbers<kCount>(tensor + offset, at[Given::place]);
    });
  }
};

// Writes one channel of each of a program's sums.
template <typename Program, typename Value>
void StoreSums(const Program& program, int64 channel, Value value) {
  program.ForExtras([&](auto port, auto* tensor) {
    using Given = decltype(port);
    if constexpr (Given::extent != kFull) {
      tensor[channel] = value(Given::place - (Program::kOutputs - Program::kSums));
    }
  });
}
