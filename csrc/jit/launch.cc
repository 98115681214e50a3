#include "jit/launch.h"

#include <algorithm>
#include <bit>

#include "kernels/common/arithmetic.h"
#include "kernels/list.h"
#include "migrations/upgrade.h"

namespace jco {
namespace {

constexpr int64_t kMostThreads = 1024, kPartsAnAdder = 4;

void CheckIndexType(Constants& constants, const Signature& signature) {
  const std::string& index = constants.Word("INDEX");
  const auto is_small = [](const Slice& slice) { return slice.elements <= kMostIndexed; };
  Require(
      index == "int64" || (index == "int32" && std::ranges::all_of(signature.buffers(), is_small)),
      "INDEX must be int64, or int32 for tensors under 2^30 elements");
}

}  // namespace

int64_t Launch::shared_bytes() const {
  return std::ranges::max(stages, {}, &Stage::shared_bytes).shared_bytes;
}

int64_t BlocksFor(int64_t threads, int64_t threads_a_block) {
  return CeilDiv(std::min(threads, kMostBlocks * kDefaultThreads), threads_a_block);
}

int64_t AddersFor(int64_t parts, int64_t threads) {
  const auto wanted = std::bit_ceil(Narrow<uint64_t>(CeilDiv(parts, kPartsAnAdder)));
  return Narrow<int64_t>(wanted) < threads ? Gcd(Narrow<int>(wanted), Narrow<int>(threads))
                                           : threads;
}

Launch DescribeLaunch(const Attributes& call) {
  const Attributes attributes = Upgraded(call);
  Constants constants(attributes);
  Launch launch = attributes.Lookup("kernel", Kernels()).describe(constants, attributes);
  if (attributes.Has("INDEX")) CheckIndexType(constants, launch.signature);
  constants.RequireNoOthers();
  launch.definitions = constants.definitions();
  Require(0 < launch.threads && launch.threads <= kMostThreads,
          "a block must have from 1 to 1024 threads");
  for (const Stage& stage : launch.stages) {
    Require(0 < stage.blocks && stage.blocks <= kMostBlocks,
            stage.function + " must have from 1 to 2^22 blocks");
  }
  Require(!attributes.Has("workspace") || attributes.Integer("workspace") >= launch.workspace_bytes,
          "workspace is smaller than the kernel needs");
  return launch;
}

Signature KernelSignature(const Attributes& attributes) {
  return DescribeLaunch(attributes).signature;
}

}  // namespace jco
