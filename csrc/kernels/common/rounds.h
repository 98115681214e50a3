// Work that runs in rounds, which share one workspace.
#pragma once

#include <algorithm>

#include "jit/constants.h"
#include "kernels/common/arithmetic.h"

namespace jco {

// A call's "scalars" say how many items there are, and how many of them a round takes.
struct Rounds {
  static constexpr int64_t kMost = 1024;

  explicit Rounds(const Attributes& attributes) {
    const Integers scalars = BoundedList(attributes, "scalars", 2, 1, kMostInteger);
    items = scalars[0], size = scalars[1];
    Require(size <= items && CeilDiv(items, size) <= kMost,
            "there must be 1 to " + std::to_string(kMost) + " rounds");
  }

  // Gives `round` each one's first item, and its count.
  template <typename Round>
  void ForEach(Round round) const {
    for (int64_t first = 0; first < items; first += size)
      round(first, std::min(size, items - first));
  }

  int64_t items, size;
};

}  // namespace jco
