// Launches any of our own kernels.
#include <algorithm>

#include "ops/compiler.h"
#include "ops/plans.h"
#include "runtime/owned.h"

namespace jco {
namespace {

struct Stage {
  CUfunction function;
  unsigned blocks;
};

// A kernel takes the call's buffers, the workspace if it has one, and then the scalars. With
// "finish_threads", a second kernel follows on the same arguments.
class KernelPlan final : public Plan {
 public:
  KernelPlan(Device& device, const Attributes& attributes)
      : Plan(device),
        buffer_count_(attributes.List("slice_bytes").size()),
        workspace_bytes_(attributes.Has("workspace") ? attributes.Integer("workspace") : 0),
        scalars_(attributes.List("scalars")) {
    const std::string code = KernelCode(attributes, device.architecture());
    CUmodule module;
    JCO_DRIVER(cuModuleLoadData, &module, code.data());
    module_.reset(module);
    const std::string& name = attributes.Text("kernel");
    AddStage(name, attributes.Integer("threads"));
    if (attributes.Has("finish_threads")) {
      AddStage(name + "_finish", attributes.Integer("finish_threads"));
    }
  }

  int64_t workspace_bytes() const override { return workspace_bytes_; }
  size_t buffer_count() const override { return buffer_count_; }

 private:
  void AddStage(const std::string& name, int64_t threads) {
    const int64_t blocks = (threads - 1) / kThreadsPerBlock + 1;
    // Kernels with more work than the largest grid stride over it.
    Stage stage{nullptr, Narrow<unsigned>(std::clamp<int64_t>(blocks, 1, kMostBlocks))};
    JCO_DRIVER(cuModuleGetFunction, &stage.function, module_.get(), name.c_str());
    stages_.push_back(stage);
  }

  void Enqueue(CUstream stream, Buffers buffers, void* workspace) override {
    std::vector<void*> arguments;
    for (void* const& buffer : buffers) arguments.push_back(const_cast<void**>(&buffer));
    if (workspace_bytes_ > 0) arguments.push_back(&workspace);
    for (int64_t& scalar : scalars_) arguments.push_back(&scalar);
    for (const Stage& stage : stages_) {
      JCO_DRIVER(cuLaunchKernel, stage.function, stage.blocks, 1, 1, kThreadsPerBlock, 1, 1, 0,
                 stream, arguments.data(), nullptr);
    }
  }

  const size_t buffer_count_;
  const int64_t workspace_bytes_;
  Integers scalars_;
  OwnedByDriver<CUmodule> module_{nullptr, Driver().cuModuleUnload};
  std::vector<Stage> stages_;
};

}  // namespace

std::unique_ptr<Plan> PlanKernel(Device& device, const Attributes& attributes) {
  return std::make_unique<KernelPlan>(device, attributes);
}

}  // namespace jco
