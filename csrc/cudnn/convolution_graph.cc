#include "cudnn/convolution_graph.h"

#include "cudnn/tensor.h"

namespace jco {
namespace {

enum TensorId : int64_t { kImage = 1, kFilter, kOutput, kBias, kResidual, kFirstVirtual };

// The three kinds tie the same three tensors, each under attribute names of its own.
struct Kind {
  cudnnBackendDescriptorType_t operation;
  Descriptor::Name image, filter, output, geometry, alpha, beta;
  Integers operands;
  TensorId result;
};

Kind KindOf(const Attributes& attributes) {
#define JCO_KIND(TYPE, NAME, X, W, Y)                      \
  CUDNN_BACKEND_OPERATION_CONVOLUTION_##TYPE##_DESCRIPTOR, \
      CUDNN_ATTR_OPERATION_CONVOLUTION_##NAME##_##X,       \
      CUDNN_ATTR_OPERATION_CONVOLUTION_##NAME##_##W,       \
      CUDNN_ATTR_OPERATION_CONVOLUTION_##NAME##_##Y,       \
      CUDNN_ATTR_OPERATION_CONVOLUTION_##NAME##_CONV_DESC, \
      CUDNN_ATTR_OPERATION_CONVOLUTION_##NAME##_ALPHA,     \
      CUDNN_ATTR_OPERATION_CONVOLUTION_##NAME##_BETA
  return attributes.Lookup<Kind>(
      "kind", {{"forward", {JCO_KIND(FORWARD, FORWARD, X, W, Y), {kImage, kFilter}, kOutput}},
               {"input_gradient",
                {JCO_KIND(BACKWARD_DATA, BWD_DATA, DX, W, DY), {kOutput, kFilter}, kImage}},
               {"kernel_gradient",
                {JCO_KIND(BACKWARD_FILTER, BWD_FILTER, X, DW, DY), {kImage, kOutput}, kFilter}}});
#undef JCO_KIND
}

class Builder {
 public:
  explicit Builder(const Attributes& attributes)
      : attributes_(attributes),
        type_(DataType(attributes)),
        compute_type_(type_ == CUDNN_DATA_DOUBLE ? CUDNN_DATA_DOUBLE
                      : type_ == CUDNN_DATA_INT8 ? CUDNN_DATA_INT32
                                                 : CUDNN_DATA_FLOAT),
        output_type_(DataType(attributes, "result_dtype")),
        steps_left_(attributes.Flag("residual") + attributes.Flag("bias") +
                    attributes.Has("activation")) {}

  std::vector<Descriptor> Operations(const Kind& kind) {
    Descriptor value = NextValue();
    Descriptor convolution(kind.operation);
    convolution.Set(kind.image, Tensor(kImage, attributes_.List("image"), type_))
        .Set(kind.filter, Tensor(kFilter, attributes_.List("filter"), type_))
        .Set(kind.output, value)
        .Set(kind.geometry, Geometry());
    SetScale(convolution, kind.alpha, 1);
    SetScale(convolution, kind.beta, 0);
    std::vector<Descriptor> operations{convolution.Finalize()};

    const auto append = [&](cudnnPointwiseMode_t mode, const Descriptor* addend) {
      Descriptor operation(CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR);
      operation.Set(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, Pointwise(mode))
          .Set(CUDNN_ATTR_OPERATION_POINTWISE_XDESC, value);
      if (addend) operation.Set(CUDNN_ATTR_OPERATION_POINTWISE_BDESC, *addend);
      SetScale(operation, CUDNN_ATTR_OPERATION_POINTWISE_ALPHA1, 1);
      SetScale(operation, CUDNN_ATTR_OPERATION_POINTWISE_ALPHA2, 1);
      value = NextValue();
      operations.push_back(operation.Set(CUDNN_ATTR_OPERATION_POINTWISE_YDESC, value).Finalize());
    };
    // cuDNN's precompiled engines match this order only.
    const Integers output = attributes_.List("output");
    if (attributes_.Flag("residual")) {
      const Descriptor residual = Tensor(kResidual, output, output_type_);
      append(CUDNN_POINTWISE_ADD, &residual);
    }
    if (attributes_.Flag("bias")) {
      Integers sizes(output.size(), 1);
      sizes.at(1) = output.at(1);
      const Descriptor bias = Tensor(kBias, sizes, output_type_);
      append(CUDNN_POINTWISE_ADD, &bias);
    }
    if (attributes_.Has("activation")) {
      append(attributes_.Lookup<cudnnPointwiseMode_t>("activation",
                                                      {{"relu", CUDNN_POINTWISE_RELU_FWD},
                                                       {"sigmoid", CUDNN_POINTWISE_SIGMOID_FWD},
                                                       {"tanh", CUDNN_POINTWISE_TANH_FWD}}),
             nullptr);
    }
    return operations;
  }

 private:
  Descriptor Tensor(int64_t id, const Integers& sizes, cudnnDataType_t type) const {
    return Descriptor(CUDNN_BACKEND_TENSOR_DESCRIPTOR)
        .Set(CUDNN_ATTR_TENSOR_UNIQUE_ID, id)
        .Set(CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE, type)
        .Set(CUDNN_ATTR_TENSOR_DIMENSIONS, sizes)
        .Set(CUDNN_ATTR_TENSOR_STRIDES, Strides(sizes, attributes_.Flag("channels_last")))
        .Set(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, attributes_.Integer("alignment"))
        .Set(CUDNN_ATTR_TENSOR_IS_VIRTUAL, CUDNN_TYPE_BOOLEAN, id >= kFirstVirtual)
        .Finalize();
  }

  // Values between steps stay in the accumulator's type; only the last one reaches memory.
  Descriptor NextValue() {
    const Integers sizes = attributes_.List("output");
    if (steps_left_ == 0) return Tensor(kOutput, sizes, output_type_);
    return Tensor(kFirstVirtual + steps_left_--, sizes, compute_type_);
  }

  Descriptor Geometry() const {
    const Integers stride = attributes_.List("stride");
    return Descriptor(CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR)
        .Set(CUDNN_ATTR_CONVOLUTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, compute_type_)
        .Set(CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_TYPE_CONVOLUTION_MODE, CUDNN_CROSS_CORRELATION)
        .Set(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, Narrow<int64_t>(stride.size()))
        .Set(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, stride)
        .Set(CUDNN_ATTR_CONVOLUTION_DILATIONS, attributes_.List("dilation"))
        .Set(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, attributes_.List("low"))
        .Set(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, attributes_.List("high"))
        .Finalize();
  }

  Descriptor Pointwise(cudnnPointwiseMode_t mode) const {
    Descriptor pointwise(CUDNN_BACKEND_POINTWISE_DESCRIPTOR);
    pointwise.Set(CUDNN_ATTR_POINTWISE_MODE, CUDNN_TYPE_POINTWISE_MODE, mode)
        .Set(CUDNN_ATTR_POINTWISE_MATH_PREC, CUDNN_TYPE_DATA_TYPE, compute_type_);
    if (mode == CUDNN_POINTWISE_RELU_FWD) {
      pointwise.Set(CUDNN_ATTR_POINTWISE_NAN_PROPAGATION, CUDNN_TYPE_NAN_PROPOGATION,
                    CUDNN_PROPAGATE_NAN);
    }
    return pointwise.Finalize();
  }

  // An f64 graph given float factors runs, and returns wrong numbers.
  void SetScale(Descriptor& operation, Descriptor::Name name, float value) const {
    if (compute_type_ == CUDNN_DATA_DOUBLE) {
      operation.Set(name, CUDNN_TYPE_DOUBLE, static_cast<double>(value));
    } else {
      operation.Set(name, CUDNN_TYPE_FLOAT, value);
    }
  }

  const Attributes& attributes_;
  const cudnnDataType_t type_, compute_type_, output_type_;
  int steps_left_;
};

}  // namespace

ConvolutionGraph::ConvolutionGraph(Device& device, const Attributes& attributes)
    : handle(device.BorrowHandle()) {
  const Kind kind = KindOf(attributes);
  descriptor.Set(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE, handle.get())
      .Set(CUDNN_ATTR_OPERATIONGRAPH_OPS, Builder(attributes).Operations(kind))
      .Finalize();
  buffer_ids = kind.operands;
  if (attributes.Flag("bias")) buffer_ids.push_back(kBias);
  if (attributes.Flag("residual")) buffer_ids.push_back(kResidual);
  buffer_ids.push_back(kind.result);
}

}  // namespace jco
