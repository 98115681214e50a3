// Forward, input-gradient and kernel-gradient convolution on cuDNN's graph API.
#include "ops/engines.h"
#include "ops/plans.h"

namespace jco {
namespace {

class ConvolutionPlan final : public Plan {
 public:
  ConvolutionPlan(Device& device, const ConvolutionGraph& graph, const Engine& engine)
      : Plan(device), buffer_ids_(graph.buffer_ids) {
    plan_.Set(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, device.handle())
        .Set(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, Configure(graph, engine))
        .Finalize();
    workspace_bytes_ = plan_.GetInteger(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE);
  }

  int64_t workspace_bytes() const override { return workspace_bytes_; }
  size_t buffer_count() const override { return buffer_ids_.size(); }

 private:
  void Enqueue(CUstream stream, Buffers buffers, void* workspace) override {
    Descriptor pointers(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR);
    pointers.Set(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, buffer_ids_)
        .SetArray(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR, buffers.size(),
                  buffers.data())
        .Set(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR, workspace)
        .Finalize();
    JCO_CUDNN(cudnnBackendExecute, device().HandleOn(stream), plan_.get(), pointers.get());
  }

  const Integers buffer_ids_;
  Descriptor plan_{CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR};
  int64_t workspace_bytes_;
};

}  // namespace

std::unique_ptr<Plan> PlanConvolution(Device& device, const Attributes& attributes) {
  const ConvolutionGraph graph(device, attributes);
  const auto named = [&] { return Engine{attributes.Integer("engine"), attributes.List("knobs")}; };
  // The tuner declares no workspace: it wants the engine it names, or the reason why not.
  if (!attributes.Has("workspace")) return std::make_unique<ConvolutionPlan>(device, graph, named());

  const int64_t declared = attributes.Integer("workspace");
  std::string last_refusal = "cuDNN proposes no admissible engine";
  const auto attempt = [&](const Engine& engine) -> std::unique_ptr<Plan> {
    try {
      auto plan = std::make_unique<ConvolutionPlan>(device, graph, engine);
      if (plan->workspace_bytes() <= declared) return plan;
      last_refusal = "one needs " + std::to_string(plan->workspace_bytes()) + " bytes";
    } catch (const OutOfMemory&) {
      throw;
    } catch (const Failure& failure) {
      last_refusal = failure.what();
    }
    return nullptr;
  };

  // Engine ids and knobs mean nothing on another cuDNN version or GPU architecture.
  const Integers stamp{Narrow<int64_t>(Cudnn().cudnnGetVersion()), device.architecture()};
  if (attributes.List("stamp") == stamp) {
    if (auto plan = attempt(named())) return plan;
  }
  for (const Engine& engine : RankEngines(device, graph, attributes, false)) {
    if (auto plan = attempt(engine)) return plan;
  }
  throw Failure("no cuDNN engine runs within the " + std::to_string(declared) +
                " bytes of workspace that the program declares (" + last_refusal +
                "); lower it again on this machine");
}

}  // namespace jco
