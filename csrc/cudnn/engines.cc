#include "cudnn/engines.h"

#include <set>

#include "cudnn/block_list.h"

namespace jco {
namespace {

// Room for the notes and knobs of releases newer than our headers.
constexpr size_t kMostNotes = 64;
constexpr size_t kMostKnobs = 64;

Descriptor EngineDescriptor(const ConvolutionGraph& graph, int64_t id) {
  return Descriptor(CUDNN_BACKEND_ENGINE_DESCRIPTOR)
      .Set(CUDNN_ATTR_ENGINE_OPERATION_GRAPH, graph.descriptor)
      .Set(CUDNN_ATTR_ENGINE_GLOBAL_INDEX, id)
      .Finalize();
}

template <typename Note>
std::set<Note> Notes(const Descriptor& engine, Descriptor::Name name, Descriptor::Type type) {
  const auto notes = engine.GetArray<Note>(name, type, kMostNotes);
  return {notes.begin(), notes.end()};
}

bool IsAdmissible(const std::set<cudnnBackendNumericalNote_t>& notes,
                  const Attributes& attributes) {
  const bool inexact = notes.contains(CUDNN_NUMERICAL_NOTE_WINOGRAD) ||
                       notes.contains(CUDNN_NUMERICAL_NOTE_FFT) ||
                       notes.contains(CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION);
  const bool uses_tf32 =
      attributes.Text("dtype") == "float32" && notes.contains(CUDNN_NUMERICAL_NOTE_TENSOR_CORE);
  return !notes.contains(CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS) &&
         !(inexact && !attributes.Flag("allow_inexact")) &&
         !(uses_tf32 && !attributes.Flag("tf32")) &&
         !(notes.contains(CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC) &&
           attributes.Flag("deterministic"));
}

Integers KnobsOf(const Descriptor& configuration) {
  Integers knobs;
  for (const Descriptor& knob : configuration.GetParts(
           CUDNN_ATTR_ENGINECFG_KNOB_CHOICES, CUDNN_BACKEND_KNOB_CHOICE_DESCRIPTOR, kMostKnobs)) {
    knobs.push_back(
        knob.GetArray<int>(CUDNN_ATTR_KNOB_CHOICE_KNOB_TYPE, CUDNN_TYPE_KNOB_TYPE, 1).at(0));
    knobs.push_back(knob.GetInteger(CUDNN_ATTR_KNOB_CHOICE_KNOB_VALUE));
  }
  return knobs;
}

std::vector<Descriptor> Proposals(const ConvolutionGraph& graph, cudnnBackendHeurMode_t mode) {
  std::vector<Descriptor> proposals;
  Refusal([&] {
    Descriptor heuristic(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR);
    heuristic.Set(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, graph.descriptor)
        .Set(CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, mode)
        .Finalize();
    proposals = heuristic.GetParts(
        CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR,
        heuristic.Count(CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_TYPE_BACKEND_DESCRIPTOR));
  });
  return proposals;
}

}  // namespace

Engine NamedEngine(const Attributes& attributes) {
  return {attributes.Integer("engine"), attributes.List("knobs"), attributes.Flag("compiles")};
}

std::vector<Engine> RankEngines(const ConvolutionGraph& graph, const Attributes& attributes,
                                bool exhaustive) {
  const auto version = Narrow<int64_t>(Cudnn().cudnnGetVersion());
  std::vector<Engine> engines, demoted;
  std::set<std::pair<int64_t, Integers>> seen;
  const auto consider = [&](const Descriptor& engine, const Integers& knobs) {
    const int64_t id = engine.GetInteger(CUDNN_ATTR_ENGINE_GLOBAL_INDEX);
    const auto numerics = Notes<cudnnBackendNumericalNote_t>(
        engine, CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE);
    const auto behaviour = Notes<cudnnBackendBehaviorNote_t>(
        engine, CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE, CUDNN_TYPE_BEHAVIOR_NOTE);
    const bool compiles = behaviour.contains(CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION);
    // The precompiled engines accept an int32 result, and then fill it with int8 values. The
    // compiled tensor-core ones are exact, as far back as they were checked.
    const bool sums_exactly =
        attributes.Text("dtype") != "int8" ||
        (version >= 91900 && compiles && numerics.contains(CUDNN_NUMERICAL_NOTE_TENSOR_CORE));
    const Engine candidate{id, knobs, compiles};
    if (!seen.emplace(id, knobs).second || !sums_exactly || !IsAdmissible(numerics, attributes) ||
        IsBlocked(attributes, candidate, version)) {
      return;
    }
    // cuDNN ranks input gradients by atomic adds first, and they are up to 17 times slower.
    const bool scatters = attributes.Text("kind") == "input_gradient" &&
                          numerics.contains(CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC);
    (scatters ? demoted : engines).push_back(candidate);
  };

  // Never mode B: on 9.19 it crashes on some kernel gradients of images narrower than the window.
  for (cudnnBackendHeurMode_t mode : {CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK}) {
    for (const Descriptor& proposal : Proposals(graph, mode)) {
      Refusal([&] {
        consider(proposal.GetParts(CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_BACKEND_ENGINE_DESCRIPTOR, 1)
                     .at(0),
                 KnobsOf(proposal));
      });
    }
  }
  if (exhaustive) {
    const int64_t count =
        graph.descriptor.GetInteger(CUDNN_ATTR_OPERATIONGRAPH_ENGINE_GLOBAL_COUNT);
    for (int64_t id = 0; id < count; ++id) {
      Refusal([&] { consider(EngineDescriptor(graph, id), {}); });
    }
  }
  engines.insert(engines.end(), demoted.begin(), demoted.end());
  return engines;
}

Descriptor Configure(const ConvolutionGraph& graph, const Engine& engine) {
  std::vector<Descriptor> knobs;
  for (size_t i = 0; i + 1 < engine.knobs.size(); i += 2) {
    knobs.push_back(Descriptor(CUDNN_BACKEND_KNOB_CHOICE_DESCRIPTOR)
                        .Set(CUDNN_ATTR_KNOB_CHOICE_KNOB_TYPE, CUDNN_TYPE_KNOB_TYPE,
                             Narrow<int>(engine.knobs[i]))
                        .Set(CUDNN_ATTR_KNOB_CHOICE_KNOB_VALUE, engine.knobs[i + 1])
                        .Finalize());
  }
  Descriptor configuration(CUDNN_BACKEND_ENGINECFG_DESCRIPTOR);
  configuration.Set(CUDNN_ATTR_ENGINECFG_ENGINE, EngineDescriptor(graph, engine.id));
  if (!knobs.empty()) configuration.Set(CUDNN_ATTR_ENGINECFG_KNOB_CHOICES, knobs);
  return configuration.Finalize();
}

}  // namespace jco
