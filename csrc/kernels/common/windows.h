// The constants of a kernel whose window slides over an image.
#pragma once

#include "jit/constants.h"

namespace jco {

// Each window's reach, from the start of the padding, must be a position too.
struct Windows {
  explicit Windows(Constants& constants, int64_t least_low)
      : image(constants.Axes("IMAGE")),
        output(constants.Axes("OUTPUT", 1, 4 * kLongest)),
        window(constants.Axes("WINDOW")),
        stride(constants.Axes("STRIDE")),
        dilation(constants.Axes("DILATION")),
        low(constants.Axes("LOW", least_low)) {
    for (size_t axis = 0; axis < 3; ++axis) {
      const int64_t reach = (output[axis] - 1) * stride[axis] + (window[axis] - 1) * dilation[axis];
      Require(reach <= 6 * kLongest, "the windows reach beyond 32-bit positions");
    }
  }

  const Integers image, output, window, stride, dilation, low;
};

}  // namespace jco
