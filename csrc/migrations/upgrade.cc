// Up to commit bf8257b a call named its activations by number, and had flags for its addends. An
// interpolation had one pass, and no workspace.
#include "migrations/upgrade.h"

#include <bit>
#include <limits>

#include "pointwise/primitives.h"
#include "pointwise/program.h"
#include "runtime/signature.h"

namespace jco {
namespace {

// Programs of the argument, the slope and, for a derivative, the direction.
struct NumberedActivation {
  Integers value, derivative;
};

const NumberedActivation kNumberedActivations[] = {
#include "migrations/activations.inc"
};
constexpr int64_t kSigmoidNumber = 2;

// Appends another program's steps, and gives its result.
int64_t Inline(Pointwise& program, const Integers& numbers, Integers values) {
  const Pointwise inner = Pointwise::Decode(numbers);
  for (auto [primitive, arguments] : inner.steps) {
    for (size_t i = 0; i < Narrow<size_t>(kPrimitives[primitive].arity); ++i) {
      arguments[i] = values.at(Narrow<size_t>(arguments[i]));
    }
    values.push_back(program.Add(kPrimitives[primitive].name, arguments));
  }
  return values.at(Narrow<size_t>(inner.outputs[0]));
}

class OldCall {
 public:
  explicit OldCall(const Attributes& call) : call_(call), values_(call.values()) {}

  // Removes a constant, and gives its value.
  int64_t Take(const std::string& name, int64_t most, int64_t least = 0) {
    const int64_t value = values_.erase(name) ? call_.Integer(name) : 0;
    Require(least <= value && value <= most,
            name + " must be from " + std::to_string(least) + " to " + std::to_string(most));
    return value;
  }

  // The activation of `z`, or with a direction, its derivative.
  int64_t Activate(Pointwise& program, const std::string& prefix, int64_t z,
                   int64_t direction = -1) {
    const auto& [value, derivative] =
        kNumberedActivations[Take(prefix + "ACTIVATION", std::ssize(kNumberedActivations) - 1)];
    const std::string bits = prefix + "SLOPE_BITS";
    using Limits = std::numeric_limits<int64_t>;
    const double slope = call_.Text("kernel").starts_with("tensor_core")
                             ? std::bit_cast<float>(static_cast<uint32_t>(Take(bits, UINT32_MAX)))
                             : std::bit_cast<double>(Take(bits, Limits::max(), Limits::min()));
    if (&value == &kNumberedActivations[0].value) return direction < 0 ? z : direction;
    if (direction < 0) return Inline(program, value, {z, program.Constant(slope)});
    return Inline(program, derivative, {z, program.Constant(slope), direction});
  }

  void UpgradeInput() {
    Pointwise prologue;
    values_["KEEPS_ZERO"] = int64_t{call_.Integer("INPUT_ACTIVATION") != kSigmoidNumber};
    prologue.outputs = {Activate(prologue, "INPUT_", 0)};
    values_["PROLOGUE"] = prologue.Encode();
  }

  void UpgradeBiasGradient() {
    if (!Take("BIAS", 1)) return;
    const Pointwise summing{{}, {{Extent::kChannel, call_.Text("ELEMENT")}}, {}, {0, 0}};
    values_["OUTPUT_PROLOGUE"] = summing.Encode();
  }

  void UpgradeConvolution() {
    Pointwise epilogue;
    const bool is_derivative = Take("DERIVATIVE", 1), has_residual = Take("RESIDUAL", 1);
    Require(!is_derivative || has_residual, "a DERIVATIVE needs a RESIDUAL");
    if (Take("BIAS", 1)) epilogue.operands.push_back({Extent::kChannel, call_.Text("ELEMENT")});
    if (has_residual) epilogue.operands.push_back({Extent::kFull, call_.Text("ELEMENT")});
    const int64_t last = epilogue.inputs() - 1;
    int64_t z = 0;
    for (int64_t addend = 1; addend <= last - is_derivative; ++addend)
      z = epilogue.Add("add", {z, addend});
    epilogue.outputs = {Activate(epilogue, "", z, is_derivative ? last : -1)};
    values_["EPILOGUE"] = epilogue.Encode();
  }

  void UpgradeNorm() {
    Pointwise epilogue;
    const bool has_residual = Take("RESIDUAL", 1), backward = call_.Flag("BACKWARD");
    const Pointwise::Tensor full{Extent::kFull, call_.Text("RESULT")};
    epilogue.operands.assign(size_t{has_residual} + backward, full);
    const int64_t z = has_residual ? epilogue.Add("add", {0, 1}) : 0;
    epilogue.outputs = {Activate(epilogue, "", z, backward ? epilogue.inputs() - 1 : -1)};
    if (has_residual && backward) {
      epilogue.extras = {full};
      epilogue.outputs.push_back(epilogue.outputs[0]);
    }
    values_["EPILOGUE"] = epilogue.Encode();
  }

  void UpgradeInterpolation() {
    Take("LANES", kBufferAlignment, 1);
    const int64_t outer = BoundedList(call_, "scalars", 1, 1, INT64_MAX)[0];
    values_["scalars"] = Integers{outer, outer};
    values_["PASSES"] = Integers{0, 0, 0};
    values_["VALUES"] = int64_t{1};
  }

  Attributes upgraded() const { return Attributes(values_); }

 private:
  const Attributes& call_;
  Attributes::Values values_;
};

}  // namespace

Attributes Upgraded(const Attributes& call) {
  const bool is_old_interpolation = call.Has("TAPS") && call.Has("LANES");
  if (!call.Has("ACTIVATION") && !call.Has("BIAS") && !is_old_interpolation) return call;
  const std::string& kernel = call.Text("kernel");
  OldCall old(call);
  if (call.Has("INPUT_ACTIVATION")) old.UpgradeInput();
  if (kernel == "tensor_core_gradient" || kernel == "direct_gradient") old.UpgradeBiasGradient();
  if (kernel == "tensor_core" || kernel == "direct") old.UpgradeConvolution();
  if (kernel == "row_norm" || kernel == "channel_sums") old.UpgradeNorm();
  if (kernel == "interpolation") old.UpgradeInterpolation();
  return old.upgraded();
}

}  // namespace jco
