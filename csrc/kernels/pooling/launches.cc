#include <algorithm>

#include "jit/launch.h"
#include "kernels/common/windows.h"
#include "kernels/pooling/separable_layout.h"

namespace jco {
namespace {

struct Pooling : Windows {
  explicit Pooling(Constants& constants)
      : Windows(constants, 0),
        outer(constants.Number("OUTER")),
        inner(constants.Number("INNER")),
        tile(constants.Axes("TILE", 1, kMostUnrolled)),
        reduction(constants.Word("REDUCTION")),
        backward(constants.Flag("BACKWARD")) {
    constants.Axes("HIGH", 0);
    constants.Number("DIVISOR", -kMostInteger);
    for (const char* name : {"ADAPTIVE", "COUNT_PADDING", "SELECTS_AS_LAX"}) constants.Flag(name);

    const Slice x(constants.Word("ELEMENT"), {outer, Product(image), inner});
    const Slice y(x.dtype, {outer, Product(output), inner});
    const Slice taps(constants.Word("TAP"), {y.elements});
    const bool takes_taps = constants.Flag("TAPS_IN"), gives_taps = constants.Flag("TAPS_OUT");
    const bool is_maximum = !backward && (gives_taps || reduction == "maximum");
    Require(takes_taps == (reduction == "selection") && gives_taps == (reduction == "argmax") &&
                (takes_taps || reduction == "average" || is_maximum),
            "REDUCTION does not go with TAPS_IN, TAPS_OUT and BACKWARD");
    Require(!constants.Flag("NEGATED") || is_maximum, "only a maximum can be NEGATED");
    signature = {{backward ? y : x}, {backward ? x : y}};
    if (takes_taps) signature.operands.insert(signature.operands.begin(), taps);
    if (gives_taps) signature.results.push_back(taps);
  }

  const int64_t outer, inner;
  const Integers tile;
  const std::string reduction;
  const bool backward;
  Signature signature;
};

SeparableLayout::Axes AxesOf(const Integers& sizes) { return {sizes[0], sizes[1], sizes[2]}; }

}  // namespace

Launch PoolingLaunch(Constants& constants, const Attributes&) {
  const Pooling pooling(constants);
  const int64_t lanes = constants.Number("LANES");
  Require(pooling.inner % lanes == 0, "LANES must divide INNER");
  Integers threads{pooling.outer, pooling.inner / lanes};
  for (size_t axis = 0; axis < 3; ++axis) {
    const int64_t destinations = (pooling.backward ? pooling.image : pooling.output)[axis];
    threads.push_back(CeilDiv(destinations, pooling.tile[axis]));
  }
  return {pooling.signature, {{"pooling", BlocksFor(Product(threads))}}};
}

Launch SeparablePoolingLaunch(Constants& constants, const Attributes& attributes) {
  const Pooling pooling(constants);
  const bool sums = constants.Flag("SUMS");
  Require(sums == (pooling.reduction == "average"), "SUMS does not go with REDUCTION");
  Require(!attributes.Flag("ADAPTIVE") && pooling.dilation == Integers(3, 1) &&
              (pooling.backward || pooling.reduction != "selection"),
          "the separable kernel takes regular windows, and selects only BACKWARD");
  // No pass has more elements than this, and a state has 16 bytes at most.
  Integers largest{pooling.outer, pooling.inner};
  for (size_t i = 0; i < 3; ++i) largest.push_back(std::max(pooling.image[i], pooling.output[i]));
  Product({Product(largest), 4 * 16});
  Require(Product(largest) <= kMostIndexed || attributes.Text("INDEX") == "int64",
          "the passes outgrow INDEX");

  const SeparableLayout layout(pooling.backward, pooling.outer, pooling.inner,
                               AxesOf(pooling.image), AxesOf(pooling.output),
                               AxesOf(pooling.window), AxesOf(pooling.stride), AxesOf(pooling.low));
  const int64_t number_bytes = std::max<int64_t>(pooling.signature.results[0].element_bytes, 4);
  // The kernel takes a workspace even where it needs none.
  Launch launch{
      pooling.signature, {}, std::max<int64_t>(layout.states, 1) * number_bytes * (sums ? 1 : 2)};
  for (int step = 0; step < 3; ++step) {
    const int axis = SeparableLayout::AxisAt(pooling.backward, step);
    const auto i = static_cast<size_t>(axis);
    const SeparablePass& pass = layout.passes[axis];
    if (!pass.is_active) continue;
    const int64_t tile = pooling.tile[i], stride = pooling.stride[i], window = pooling.window[i];
    Require((tile - 1) * (pooling.backward ? 1 : stride) <= window, "a TILE's windows must meet");
    const int64_t reach = std::max(pooling.image[i], pooling.output[i] * stride) + 2 * window;
    Require(sums || Product({reach + pooling.low[i], pass.inner_taps}) < 1 << 30,
            "a position and a tap outgrow 30 bits");
    const auto add = [&](int64_t count, int level) {
      launch.stages.push_back(
          {"separable_pooling", BlocksFor(pass.outer * count * pass.inner), {axis, level}});
    };
    for (int level = 1; level <= pass.levels; ++level) add(pass.Summaries(level), level);
    add(CeilDiv(pass.destinations, tile), 0);
  }
  Require(!launch.stages.empty(), "the separable kernel needs a window");
  return launch;
}

}  // namespace jco
