// One axis of a window that slides over an image. A thread's tile is of the output, or going
// BACKWARD of the image. The other tensor is the source.
#pragma once

#include "kernels/common/prelude.cuh"

template <int kAxis>
struct SlidingAxis {
  static constexpr int image = Pick(kAxis, IMAGE), output = Pick(kAxis, OUTPUT);
  static constexpr int window = Pick(kAxis, WINDOW), stride = Pick(kAxis, STRIDE);
  static constexpr int dilation = Pick(kAxis, DILATION), low = Pick(kAxis, LOW);
  static constexpr int tile = Pick(kAxis, TILE), sources = BACKWARD ? output : image;
};
