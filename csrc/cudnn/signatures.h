// The signature reader of each handler family that calls cuDNN.
#pragma once

#include "runtime/signature.h"

namespace jco {

Signature ConvolutionSignature(const Attributes& attributes);
Signature LrnSignature(const Attributes& attributes);
Signature PoolingSignature(const Attributes& attributes);
// Of an activation or a softmax, whose gradients need only the forward result.
Signature SameShapeSignature(const Attributes& attributes);

}  // namespace jco
