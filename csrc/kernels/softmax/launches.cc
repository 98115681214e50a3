#include "jit/constants.h"
#include "jit/launch.h"

namespace jco {

Launch SoftmaxLaunch(Constants& constants, const Attributes&) {
  const int64_t outer = constants.Number("OUTER"), inner = constants.Number("INNER");
  const int64_t lanes = constants.Number("LANES");
  Require(inner % lanes == 0, "LANES must divide INNER");
  constants.Flag("LOG");
  const Slice slice(constants.Word("ELEMENT"),
                    {outer, constants.Number("LENGTH", 1, kMostUnrolled), inner});
  return {{std::vector(constants.Flag("BACKWARD") ? 2 : 1, slice), {slice}},
          {{"softmax", BlocksFor(outer * inner / lanes)}}};
}

}  // namespace jco
