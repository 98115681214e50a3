#include <algorithm>

#include "jit/constants.h"
#include "jit/launch.h"

namespace jco {

Launch InterpolationLaunch(Constants& constants, const Attributes& attributes) {
  const Integers image = constants.Axes("IMAGE"), output = constants.Axes("OUTPUT");
  const Integers taps = constants.Axes("TAPS");
  const int64_t outer = BoundedList(attributes, "scalars", 1, 1, kMostInteger)[0];
  const int64_t inner = constants.Number("INNER"), lanes = constants.Number("LANES");
  const std::string& element = constants.Word("ELEMENT");
  constants.Word("INDEX");
  Require(element.find("float") != std::string::npos, "ELEMENT must be a float");
  Require(inner % lanes == 0 && kBufferAlignment % Slice(element, {lanes}).bytes() == 0,
          "LANES must divide INNER, and fit one load");
  Require(std::ranges::equal(taps, image, std::less_equal()), "TAPS must fit IMAGE");

  const int64_t rows = output[0] + output[1] + output[2];
  const Slice x(element, {outer, Product(image), inner}),
      y(element, {outer, Product(output), inner});
  const Slice weights(element == "float64" ? element : "float32", {rows, std::ranges::max(taps)});
  return {{{x, Slice("int32", {rows}), weights}, {y}},
          {{"interpolation", BlocksFor(y.elements / lanes), {outer}}}};
}

}  // namespace jco
