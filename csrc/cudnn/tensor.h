// How tensors and scaling factors are described to cuDNN.
#pragma once

#include "runtime/attributes.h"
#include "runtime/owned.h"

namespace jco {

cudnnDataType_t DataType(const Attributes& attributes, const std::string& name = "dtype");

// Strides of a dense tensor whose sizes are given as batch, channels, spatial axes.
Integers Strides(const Integers& sizes, bool channels_last);

std::vector<int> NarrowAll(const Integers& values);

// The tensor whose sizes the named attribute holds, for cuDNN's fixed-function API.
OwnedByCudnn<cudnnTensorDescriptor_t> FixedTensor(const Attributes& attributes,
                                                  const std::string& name);

// cuDNN reads scaling factors as doubles for f64 data and as floats for any other.
struct Scales {
  explicit Scales(cudnnDataType_t type);
  const void* one;
  const void* zero;
};

}  // namespace jco
