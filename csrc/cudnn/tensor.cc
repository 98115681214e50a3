#include "cudnn/tensor.h"

namespace jco {

cudnnDataType_t DataType(const Attributes& attributes, const std::string& name) {
  return attributes.Lookup<cudnnDataType_t>(name, {{"float16", CUDNN_DATA_HALF},
                                                   {"bfloat16", CUDNN_DATA_BFLOAT16},
                                                   {"float32", CUDNN_DATA_FLOAT},
                                                   {"float64", CUDNN_DATA_DOUBLE},
                                                   {"int8", CUDNN_DATA_INT8},
                                                   {"int32", CUDNN_DATA_INT32}});
}

Integers Strides(const Integers& sizes, bool channels_last) {
  if (sizes.size() < 4) throw Failure("cuDNN's tensors have at least 4 axes");
  Integers strides(sizes.size());
  int64_t stride = 1;
  const auto place = [&](size_t axis) {
    strides[axis] = stride;
    stride *= sizes[axis];
  };
  if (channels_last) place(1);
  for (size_t axis = sizes.size() - 1; axis >= 2; --axis) place(axis);
  if (!channels_last) place(1);
  place(0);
  return strides;
}

std::vector<int> NarrowAll(const Integers& values) {
  std::vector<int> narrowed;
  for (int64_t value : values) narrowed.push_back(Narrow<int>(value));
  return narrowed;
}

OwnedByCudnn<cudnnTensorDescriptor_t> FixedTensor(const Attributes& attributes,
                                                  const std::string& name) {
  const Integers sizes = attributes.List(name);
  const Integers strides = Strides(sizes, attributes.Flag("channels_last"));
  Narrow<int>(sizes[0] * strides[0]);  // This API indexes with 32 bits.
  cudnnTensorDescriptor_t raw;
  JCO_CUDNN(cudnnCreateTensorDescriptor, &raw);
  OwnedByCudnn<cudnnTensorDescriptor_t> tensor(raw, Cudnn().cudnnDestroyTensorDescriptor);
  JCO_CUDNN(cudnnSetTensorNdDescriptor, raw, DataType(attributes), Narrow<int>(sizes.size()),
            NarrowAll(sizes).data(), NarrowAll(strides).data());
  return tensor;
}

Scales::Scales(cudnnDataType_t type) {
  static constexpr float kFloats[] = {0, 1};
  static constexpr double kDoubles[] = {0, 1};
  const bool wide = type == CUDNN_DATA_DOUBLE;
  one = wide ? static_cast<const void*>(&kDoubles[1]) : &kFloats[1];
  zero = wide ? static_cast<const void*>(&kDoubles[0]) : &kFloats[0];
}

}  // namespace jco
