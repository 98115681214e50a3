// Forward, input-gradient and kernel-gradient convolution on cuDNN's graph API.
#include "cudnn/block_list.h"
#include "cudnn/engines.h"
#include "cudnn/plans.h"
#include "kernels/convolution/check.h"
#include "runtime/code_cache.h"
#include "runtime/memory.h"

namespace jco {
namespace {

Descriptor NewPlan(const ConvolutionGraph& graph) {
  return Descriptor(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR)
      .Set(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, graph.handle.get());
}

Descriptor Build(const ConvolutionGraph& graph, const Engine& engine) {
  return NewPlan(graph)
      .Set(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, Configure(graph, engine))
      .Finalize();
}

// Engines that compile take up to a second over it, so their plans are kept, code and all.
Descriptor BuildNamed(const ConvolutionGraph& graph, const Attributes& attributes) {
  const Engine engine = NamedEngine(attributes);
  if (!engine.compiles_at_run_time) return Build(graph, engine);

  constexpr auto kSerialised = CUDNN_ATTR_EXECUTION_PLAN_JSON_REPRESENTATION;
  const std::string key = ConvolutionKey(attributes);
  std::optional<Descriptor> plan;
  if (const auto kept = FindCode(key)) {
    Refusal([&] {
      plan = NewPlan(graph)
                 .SetArray(kSerialised, CUDNN_TYPE_CHAR, kept->size(), kept->data())
                 .Finalize();
    });
  }
  if (plan) return *plan;
  plan = Build(graph, engine);
  Refusal([&] {
    const auto text = plan->GetArray<char>(kSerialised, CUDNN_TYPE_CHAR,
                                           plan->Count(kSerialised, CUDNN_TYPE_CHAR));
    KeepCode(key, {text.begin(), text.end()});
  });
  return *plan;
}

class ConvolutionPlan final : public Plan {
 public:
  ConvolutionPlan(Device& device, const ConvolutionGraph& graph, Descriptor plan)
      : Plan(device),
        buffer_ids_(graph.buffer_ids),
        plan_(std::move(plan)),
        workspace_bytes_(plan_.GetInteger(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE)) {}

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
  const Descriptor plan_;
  const int64_t workspace_bytes_;
};

// For an engine that the handler has picked itself, and that no tuner has seen.
void RequireRight(Plan& plan, const Attributes& attributes) {
  std::optional<DeviceMemory> memory;
  try {
    memory.emplace(plan.device(), CheckBytes(plan, attributes));
  } catch (const OutOfMemory&) {
    return;  // A stored program must run even then, on the block list's word alone.
  }
  if (const auto fault = CheckConvolution(plan, attributes, memory->address()))
    throw Failure(*fault);
}

}  // namespace

std::string ConvolutionKey(const Attributes& attributes) {
  std::string key;
  for (const auto& [name, value] : attributes.values()) {
    // Empty lists do not survive the way through XLA.
    const std::string text = attributes.Spell(name);
    if (name != "workspace" && !text.empty()) key += name + "=" + text + "\n";
  }
  return key;
}

std::unique_ptr<Plan> PlanConvolution(Device& device, const Attributes& attributes) {
  const ConvolutionGraph graph(device, attributes);
  const auto named = [&] { return BuildNamed(graph, attributes); };
  // The tuner declares no workspace: it wants the engine it names, or the reason why not.
  if (!attributes.Has("workspace"))
    return std::make_unique<ConvolutionPlan>(device, graph, named());

  const int64_t declared = attributes.Integer("workspace");
  std::unique_ptr<Plan> plan;
  std::optional<std::string> refusal = "cuDNN proposes no admissible engine";
  const auto fits = [&](auto build) {
    refusal = Refusal([&] {
      plan = std::make_unique<ConvolutionPlan>(device, graph, build());
      if (plan->workspace_bytes() > declared) {
        throw Failure("one needs " + std::to_string(plan->workspace_bytes()) + " bytes");
      }
    });
    return !refusal;
  };

  // Engine ids and knobs mean nothing on another cuDNN version or GPU architecture.
  const Integers stamp{Narrow<int64_t>(Cudnn().cudnnGetVersion()), device.architecture()};
  const bool is_known = attributes.List("stamp") == stamp;
  const auto is_listed = [&](auto list) {
    return is_known && list(attributes, NamedEngine(attributes), stamp[0]);
  };
  const bool is_blocked = is_listed(IsBlocked);
  if (is_known && !is_blocked && fits(named)) return plan;
  for (const Engine& engine : RankEngines(graph, attributes, false)) {
    if (!fits([&] { return Build(graph, engine); })) continue;
    if (!(refusal = Refusal([&] { RequireRight(*plan, attributes); }))) return plan;
  }
  // A program that was stored before its engine was blocked must still run, unless it was wrong.
  if (is_listed(IsUnusable)) {
    refusal = "the one that it names gives wrong results";
  } else if (is_blocked && fits(named)) {
    return plan;
  }
  throw Failure("no cuDNN engine runs within the " + std::to_string(declared) +
                " bytes of workspace that the program declares (" + *refusal +
                "); lower it again on this machine");
}

}  // namespace jco
