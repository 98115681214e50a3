// How a resampling is cut into passes. The kernel and its launch share this.
//
// The tensors are [outer, depth, height, width, inner]. Each axis is resampled in one of up to
// three passes, or in none. What lies between two passes is kept in the workspace, in the type of
// sums.
#pragma once

#include "kernels/common/arithmetic.h"

struct ResamplingLayout {
  int64 image[3], output[3], taps[3];
  int64 passes[3];  // Each axis's, or -1 where it is copied.
  int64 inner, element_bytes;
  int64 values;  // About so many results are one thread's.

  constexpr int64 PassCount() const {
    return Greater(passes[0], Greater(passes[1], passes[2])) + 1;
  }
  constexpr int64 SumBytes() const { return Greater(element_bytes, 4); }

  // An axis's size before a pass, and that of a run of axes.
  constexpr int64 Size(int64 pass, int axis) const {
    return passes[axis] < pass ? output[axis] : image[axis];
  }
  constexpr int64 Size(int64 pass, int start, int stop) const {
    return start < stop ? Size(pass, start) * Size(pass, start + 1, stop) : 1;
  }
  constexpr int64 Elements(int64 pass) const { return Size(pass, 0, 3) * inner; }

  // A pass takes the axes before its first as more of `outer`, and those after its last as more of
  // `inner`, which lets it move whole vectors.
  constexpr int First(int64 pass) const {
    return passes[0] == pass ? 0 : passes[1] == pass ? 1 : 2;
  }
  constexpr int Last(int64 pass) const { return passes[2] == pass ? 2 : passes[1] == pass ? 1 : 0; }
  constexpr int64 Leading(int64 pass) const { return Size(pass, 0, First(pass)); }
  constexpr int64 Trailing(int64 pass) const { return Size(pass, Last(pass) + 1, 3) * inner; }
  constexpr int Lanes(int64 pass) const {
    return Gcd(int(16 / (PassCount() > 1 ? SumBytes() : element_bytes)), int(Trailing(pass) % 16));
  }

  // A thread takes one position in so many leading slices, which share their weights.
  constexpr int64 Copies(int64 pass) const { return Greater(Lesser(values / Lanes(pass), 8), 1); }
  // The trailing axis is cut into strips, and a block goes down one. Its warps then share sources.
  constexpr int64 Strips(int64 pass) const { return CeilDiv(Trailing(pass) / Lanes(pass), 32); }
  constexpr int64 Columns(int64 pass) const {
    return CeilDiv(Trailing(pass) / Lanes(pass), Strips(pass));
  }
  constexpr int64 Taps(int64 pass, int axis = 0) const {
    return axis > 2 ? 1 : (passes[axis] == pass ? taps[axis] : 1) * Taps(pass, axis + 1);
  }
  // So many neighbouring threads share a long sum. Without columns, that also joins their loads.
  constexpr int Team(int64 pass) const {
    const int64 most = Columns(pass) < 8 ? Lesser(Taps(pass) / 8, 32) : Lesser(Taps(pass) / 32, 4);
    int team = 1;
    while (2 * team <= Lesser(most, Elements(pass) / Elements(pass + 1))) team *= 2;
    return team;
  }
  constexpr int64 ThreadsASlice(int64 pass) const {
    return Team(pass) * Strips(pass) * Columns(pass) * Size(pass + 1, First(pass), Last(pass) + 1);
  }
};
