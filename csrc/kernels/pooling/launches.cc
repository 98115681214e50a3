#include "jit/launch.h"
#include "kernels/common/arithmetic.h"
#include "kernels/common/windows.h"

namespace jco {

Launch PoolingLaunch(Constants& constants, const Attributes&) {
  const Windows windows(constants, 0);
  const int64_t inner = constants.Number("INNER"), outer = constants.Number("OUTER");
  const int64_t lanes = constants.Number("LANES");
  Require(inner % lanes == 0, "LANES must divide INNER");
  constants.Axes("HIGH", 0);
  const Integers tile = constants.Axes("TILE", 1, kMostUnrolled);
  constants.Number("DIVISOR", -kMostInteger);
  for (const char* name : {"ADAPTIVE", "COUNT_PADDING", "SELECTS_AS_LAX"}) constants.Flag(name);

  const Slice image(constants.Word("ELEMENT"), {outer, Product(windows.image), inner});
  const Slice output(image.dtype, {outer, Product(windows.output), inner});
  const Slice taps(constants.Word("TAP"), {output.elements});
  const std::string& reduction = constants.Word("REDUCTION");
  const bool backward = constants.Flag("BACKWARD");
  const bool takes_taps = constants.Flag("TAPS_IN"), gives_taps = constants.Flag("TAPS_OUT");
  Require(takes_taps == (reduction == "selection") && gives_taps == (reduction == "argmax") &&
              (takes_taps || reduction == "average" ||
               (!backward && (gives_taps || reduction == "maximum"))),
          "REDUCTION does not go with TAPS_IN, TAPS_OUT and BACKWARD");
  Signature signature{{backward ? output : image}, {backward ? image : output}};
  if (takes_taps) signature.operands.insert(signature.operands.begin(), taps);
  if (gives_taps) signature.results.push_back(taps);

  Integers threads{outer, inner / lanes};
  for (size_t axis = 0; axis < 3; ++axis) {
    threads.push_back(CeilDiv((backward ? windows.image : windows.output)[axis], tile[axis]));
  }
  return {signature, {{"pooling", BlocksFor(Product(threads))}}};
}

}  // namespace jco
