// Launches any of our own kernels.
#include <algorithm>

#include "ops/compiler.h"
#include "ops/plans.h"
#include "runtime/owned.h"

namespace jco {
namespace {

constexpr unsigned kThreadsPerBlock = 128;  // As in prelude.cu.
// Kernels stride over their work, so any grid is right; a larger one gains nothing.
constexpr int64_t kMostBlocks = 1 << 22;

class KernelPlan final : public Plan {
 public:
  KernelPlan(Device& device, const Attributes& attributes)
      : Plan(device),
        buffer_count_(attributes.List("slice_bytes").size()),
        scalars_(attributes.List("scalars")),
        blocks_(Narrow<unsigned>(std::clamp<int64_t>(
            (attributes.Integer("threads") + kThreadsPerBlock - 1) / kThreadsPerBlock, 1,
            kMostBlocks))) {
    const std::string code = KernelCode(attributes, device.architecture());
    CUmodule module;
    JCO_DRIVER(cuModuleLoadData, &module, code.data());
    module_.reset(module);
    JCO_DRIVER(cuModuleGetFunction, &function_, module, attributes.Text("kernel").c_str());
  }

  size_t buffer_count() const override { return buffer_count_; }

 private:
  void Enqueue(CUstream stream, Buffers buffers, void*) override {
    std::vector<void*> arguments;
    for (void* const& buffer : buffers) arguments.push_back(const_cast<void**>(&buffer));
    for (int64_t& scalar : scalars_) arguments.push_back(&scalar);
    JCO_DRIVER(cuLaunchKernel, function_, blocks_, 1, 1, kThreadsPerBlock, 1, 1, 0, stream,
               arguments.data(), nullptr);
  }

  const size_t buffer_count_;
  Integers scalars_;
  const unsigned blocks_;
  OwnedByDriver<CUmodule> module_{nullptr, Driver().cuModuleUnload};
  CUfunction function_;
};

}  // namespace

std::unique_ptr<Plan> PlanKernel(Device& device, const Attributes& attributes) {
  return std::make_unique<KernelPlan>(device, attributes);
}

}  // namespace jco
