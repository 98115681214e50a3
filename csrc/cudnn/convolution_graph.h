// A convolution, with its bias, residual and activation, as a cuDNN operation graph.
#pragma once

#include "cudnn/descriptor.h"
#include "runtime/device.h"

namespace jco {

struct ConvolutionGraph {
  ConvolutionGraph(Device& device, const Attributes& attributes);

  std::shared_ptr<cudnnContext> handle;
  Descriptor descriptor{CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR};
  // The ids of the tensors, in the order of the call's buffers.
  Integers buffer_ids;
};

}  // namespace jco
