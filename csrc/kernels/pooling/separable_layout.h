// The passes of the separable kernel, and its workspace. The kernel and its launch share this.
#pragma once

#include "kernels/common/arithmetic.h"

// A summary stands for this many elements, or summaries of the level below.
constexpr int kRadix = 16;

struct SeparablePass {
  // It turns [outer, sources, inner] into [outer, destinations, inner].
  int64 outer = 0, sources = 0, destinations = 0, inner = 0;
  int64 inner_taps = 1;  // Of the axes after this one.
  int levels = 0;        // Of summaries.
  bool is_active = false, is_first = false, is_last = false;
  // In the workspace, counted in states.
  int64 input = 0, output = 0, summaries = 0;

  constexpr int64 Summaries(int level) const {
    return level ? Summaries(level - 1) / kRadix : sources;
  }
  constexpr int64 Offset(int level) const {
    return level == 1 ? summaries : Offset(level - 1) + outer * Summaries(level - 1) * inner;
  }
};

struct SeparableLayout {
  struct Axes {
    int64 of[3];
  };

  // Forward the last axis goes first, so that ties go to the first tap in row-major order.
  static constexpr int AxisAt(bool backward, int step) { return backward ? step : 2 - step; }

  constexpr SeparableLayout(bool backward, int64 outer, int64 inner, Axes image, Axes output,
                            Axes window, Axes stride, Axes low) {
    int last = -1;
    for (int step = 0; step < 3; ++step) {
      const int axis = AxisAt(backward, step);
      SeparablePass& pass = passes[axis];
      pass.outer = outer, pass.inner = inner;
      for (int other = 0; other < axis; ++other) pass.outer *= image.of[other];
      for (int other = axis + 1; other < 3; ++other) {
        pass.inner *= output.of[other], pass.inner_taps *= window.of[other];
      }
      pass.sources = (backward ? output : image).of[axis];
      pass.destinations = (backward ? image : output).of[axis];
      pass.is_active = window.of[axis] > 1 || stride.of[axis] > 1 || low.of[axis] > 0 ||
                       image.of[axis] != output.of[axis];
      if (!pass.is_active) continue;
      int64 reach = backward ? CeilDiv(window.of[axis], stride.of[axis]) : window.of[axis];
      for (reach = reach < pass.sources ? reach : pass.sources; reach > 4 * kRadix;
           reach /= kRadix) {
        ++pass.levels;
      }
      pass.is_first = last < 0;
      if (!pass.is_first) {
        pass.input = passes[last].output = states;
        states += pass.outer * pass.sources * pass.inner;
      }
      pass.summaries = states;
      states = pass.Offset(pass.levels + 1);
      last = axis;
    }
    if (last >= 0) passes[last].is_last = true;
  }

  SeparablePass passes[3] = {};
  int64 states = 0;
};
