#include <algorithm>

#include "jit/constants.h"
#include "jit/launch.h"
#include "kernels/common/rounds.h"
#include "kernels/interpolation/layout.h"

namespace jco {

Launch InterpolationLaunch(Constants& constants, const Attributes& attributes) {
  constexpr int64_t kThreads = 256;
  const Integers image = constants.Axes("IMAGE"), output = constants.Axes("OUTPUT");
  const Integers taps = constants.Axes("TAPS"), passes = constants.Axes("PASSES", -1, 2);
  const int64_t inner = constants.Number("INNER");
  const Rounds rounds(attributes);
  const std::string& element = constants.Word("ELEMENT");
  Require(element.find("float") != std::string::npos, "ELEMENT must be a float");
  Require(std::ranges::equal(taps, image, std::less_equal()), "TAPS must fit IMAGE");

  const int64_t rows = output[0] + output[1] + output[2];
  const Slice x(element, {rounds.items, Product(image), inner}),
      y(element, {rounds.items, Product(output), inner});
  const Slice weights(element == "float64" ? element : "float32", {rows, std::ranges::max(taps)});
  const ResamplingLayout layout{{image[0], image[1], image[2]},
                                {output[0], output[1], output[2]},
                                {taps[0], taps[1], taps[2]},
                                {passes[0], passes[1], passes[2]},
                                inner,
                                x.element_bytes,
                                constants.Number("VALUES", 1, 32)};
  const int64_t count = layout.PassCount();
  constants.Define("PASS_COUNT", count);
  for (size_t axis = 0; axis < 3; ++axis) {
    Require(passes[axis] >= 0 || image[axis] == output[axis], "a copied axis must keep its size");
  }
  const bool has_wide_index = constants.Word("INDEX") == "int64";
  Launch launch{{{x, Slice("int32", {rows}), weights}, {y}}, {}, 0, kThreads};
  for (int64_t pass = 0; pass < std::max<int64_t>(count, 1); ++pass) {
    Require(std::ranges::count(passes, pass) > 0, "PASSES must count from 0, and skip none");
    if (pass == 0) continue;
    const Slice sums(weights.dtype, {rounds.size, layout.Size(pass, 0), layout.Size(pass, 1),
                                     layout.Size(pass, 2), inner});
    Require(sums.elements <= (has_wide_index ? kMostInteger / 32 : kMostIndexed),
            "a pass's results outgrow the INDEX");
    launch.workspace_bytes += RoundUp(sums.elements, 4) * sums.element_bytes;
  }
  rounds.ForEach([&](int64_t first, int64_t outer) {
    for (int64_t pass = 0; pass < count; ++pass) {
      const int64_t slices = CeilDiv(outer * layout.Leading(pass), layout.Copies(pass));
      launch.stages.push_back({"interpolation_" + std::to_string(pass),
                               BlocksFor(slices * layout.ThreadsASlice(pass), kThreads),
                               {first, outer}});
    }
  });
  return launch;
}

}  // namespace jco
