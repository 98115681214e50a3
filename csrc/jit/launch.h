// How one call to a kernel of ours is launched. This is the only statement of its grid, block,
// shared memory and stages: the plan, the compiler and Python all read it.
#pragma once

#include "runtime/signature.h"

namespace jco {

constexpr int64_t kDefaultThreads = 128;
constexpr int64_t kMostBlocks = 1 << 22;

// Its function takes the call's buffers, the workspace if the launch has one, and the scalars.
struct Stage {
  std::string function;
  int64_t blocks;
  Integers scalars = {};
  int64_t shared_bytes = 0;  // Dynamic. The source sees the largest as SHARED_BYTES.
};

struct Launch {
  Signature signature;
  std::vector<Stage> stages;  // They run in order.
  int64_t workspace_bytes = 0;
  int64_t threads = kDefaultThreads;          // Of a block. The source sees it as THREADS.
  std::string definitions = {};               // Further macros for the source.
  std::map<std::string, int64_t> sizes = {};  // Of its layout, for the code that chooses a tiling.

  int64_t shared_bytes() const;  // The most of any stage.
};

// For a kernel that strides over its work, so that any grid is right.
int64_t BlocksFor(int64_t threads, int64_t threads_a_block = kDefaultThreads);

// How many of a block's threads share the parts of one sum, in sums.cuh's AddParts.
int64_t AddersFor(int64_t parts, int64_t threads);

// Needs no GPU. Throws where the call is beyond its kernel's limits, or contradicts itself.
Launch DescribeLaunch(const Attributes& attributes);

Signature KernelSignature(const Attributes& attributes);

}  // namespace jco
