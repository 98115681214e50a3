// Writes a program as CUDA. All of its text comes from our own tables, and none from the call.
// kernels/common/pointwise.cuh uses it.
#include <algorithm>
#include <cctype>

#include "pointwise/primitives.h"
#include "pointwise/program.h"

namespace jco {
namespace {

std::string ValueName(int64_t value) { return "v" + std::to_string(value); }

std::string Statement(int64_t value, const Pointwise::Step& step) {
  const std::string start = "const Number " + ValueName(value) + " = ";
  if (step.primitive == 0) {
    const auto bits = static_cast<uint64_t>(step.arguments[0]);
    return start + "__longlong_as_double(" + std::to_string(bits) + "ull); ";
  }
  const std::string_view formula = kPrimitives[step.primitive].formula;
  const auto is_in_word = [&](size_t at) {
    return at < formula.size() && std::isalnum(static_cast<unsigned char>(formula[at]));
  };
  std::string text;
  for (size_t at = 0; at < formula.size(); ++at) {
    const auto argument = static_cast<size_t>(formula[at] - 'a');
    const bool is_argument = argument < 3 && !is_in_word(at - 1) && !is_in_word(at + 1);
    text += is_argument ? ValueName(step.arguments[argument]) : std::string(1, formula[at]);
  }
  return start + text + "; ";
}

std::string RunFunction(const Pointwise& program) {
  std::string text = "static void Run(const Number* in, Number* out) { ";
  int64_t value = 0;
  for (; value < program.inputs(); ++value) {
    text += "const Number " + ValueName(value) + " = in[" + std::to_string(value) + "]; ";
  }
  for (const Pointwise::Step& step : program.steps) text += Statement(value++, step);
  for (size_t i = 0; i < program.outputs.size(); ++i) {
    text += "out[" + std::to_string(i) + "] = " + ValueName(program.outputs[i]) + "; ";
  }
  return text + "} ";
}

std::string ExtentName(Extent extent) {
  return extent == Extent::kFull ? "kFull" : extent == Extent::kChannel ? "kChannel" : "kSample";
}

}  // namespace

std::string Definitions(const std::string& name, const Pointwise& program) {
  std::string members, arguments, parameters[2], visits[2];
  for (const size_t is_result : {0ul, 1ul}) {
    int64_t number = 0;
    for (const auto& [extent, dtype] : is_result ? program.extras : program.operands) {
      const std::string place = std::to_string(++number);
      const std::string pointer = name + (is_result ? "_RESULT_" : "_OPERAND_") + place;
      const std::string type = (is_result ? "" : "const ") + dtype + "* ";
      members += type + pointer + "; ";
      arguments += pointer + ", ";
      parameters[is_result] += type + (is_result ? "" : "__restrict__ ") + pointer + ", ";
      visits[is_result] +=
          "visit(Port<" + place + ", " + ExtentName(extent) + ">(), " + pointer + "); ";
    }
  }
  const auto count = [](const std::string& constant, int64_t value) {
    return "static constexpr int " + constant + " = " + std::to_string(value) + "; ";
  };
  const std::string body =
      members + count("kInputs", program.inputs()) +
      count("kFullOperands", program.operands_of(Extent::kFull)) +
      count("kSampleOperands", program.operands_of(Extent::kSample)) +
      count("kSteps", std::ssize(program.steps)) + count("kOutputs", std::ssize(program.outputs)) +
      count("kSums", program.sums()) + count("kIsIdentity", program.outputs[0] == 0) +
      count("kIsBare", program.steps.empty() && program.operands.empty()) +
      "static constexpr Extent kSummed = " + ExtentName(program.summed()) + "; " +
      "template <typename Visit> void ForOperands(Visit visit) const { " + visits[0] + "} " +
      "template <typename Visit> void ForExtras(Visit visit) const { " + visits[1] + "} " +
      RunFunction(program);
  const auto define = [&](const std::string& suffix, const std::string& text) {
    return "#define " + name + suffix + " " + text + "\n";
  };
  return define("_BODY", body) + define("_OPERANDS", parameters[0]) +
         define("_RESULTS", parameters[1]) + define("_ARGUMENTS", arguments);
}

}  // namespace jco
