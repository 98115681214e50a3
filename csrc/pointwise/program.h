// A pointwise program, which a call holds as a list of integers. docs/internals.md has the format.
#pragma once

#include <algorithm>
#include <array>

#include "runtime/signature.h"

namespace jco {

// One value for each element, for each channel, or for each sample and channel.
enum class Extent { kFull, kChannel, kSample };

inline constexpr std::string_view kPointwiseTypes[] = {"float16", "bfloat16", "float32", "float64",
                                                       "uint8"};
constexpr int64_t kMostPointwiseSteps = 512, kMostPointwiseOperands = 12, kMostPointwiseExtras = 8;

// Value 0 is the element that the kernel gives it. The operands follow, and then each step's value.
struct Pointwise {
  struct Tensor {
    Extent extent;
    std::string dtype;
  };
  struct Step {
    int64_t primitive;
    std::array<int64_t, 3> arguments;
  };

  // Throws unless every number is within its limits.
  static Pointwise Decode(const Integers& numbers);
  Integers Encode() const;

  // These give the number of the new value. Operands must come before any step.
  int64_t Add(std::string_view primitive, std::array<int64_t, 3> arguments);
  int64_t Constant(double value);

  int64_t inputs() const { return 1 + std::ssize(operands); }
  int64_t operands_of(Extent extent) const {
    return std::ranges::count(operands, extent, &Tensor::extent);
  }
  int64_t sums() const;
  // That of the sums, which is the same for them all.
  Extent summed() const { return sums() ? extras.back().extent : Extent::kChannel; }

  std::vector<Tensor> operands;
  std::vector<Tensor> extras;  // Results beyond the first: those that are stored, and then sums.
  std::vector<Step> steps;
  Integers outputs{0};
};

// The sizes of the tensor that a program runs over.
struct Domain {
  int64_t batch, channels, elements;

  Slice Of(const Pointwise::Tensor& tensor) const;
  // Appends the program's operands and extra results.
  void AddBuffers(const Pointwise& program, Signature& signature) const;
};

// The macros by which a kernel's source knows a program. `name` is in upper case.
std::string Definitions(const std::string& name, const Pointwise& program);

}  // namespace jco
