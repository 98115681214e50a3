// Which cuDNN engines may serve a convolution.
#pragma once

#include "cudnn/convolution_graph.h"

namespace jco {

struct Engine {
  int64_t id;
  Integers knobs;  // Type, value, type, value...
  bool compiles_at_run_time = false;
};

// The one that a call names.
Engine NamedEngine(const Attributes& attributes);

// Admissible engines, the most promising first. `exhaustive` adds those no heuristic proposes.
std::vector<Engine> RankEngines(const ConvolutionGraph& graph, const Attributes& attributes,
                                bool exhaustive);

Descriptor Configure(const ConvolutionGraph& graph, const Engine& engine);

}  // namespace jco
