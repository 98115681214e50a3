// Max and average pooling on cuDNN.
#include "cudnn/plans.h"
#include "cudnn/tensor.h"

namespace jco {
namespace {

class PoolingPlan final : public Plan {
 public:
  PoolingPlan(Device& device, const Attributes& attributes)
      : Plan(device),
        gradient_(attributes.Flag("gradient")),
        // Plain CUDNN_POOLING_MAX adds overlapping gradients in no fixed order.
        mode_(attributes.Lookup<cudnnPoolingMode_t>(
            "mode", {{"max", CUDNN_POOLING_MAX_DETERMINISTIC},
                     {"average", CUDNN_POOLING_AVERAGE_COUNT_EXCLUDE_PADDING},
                     {"average_with_padding", CUDNN_POOLING_AVERAGE_COUNT_INCLUDE_PADDING}})),
        scales_(DataType(attributes)),
        image_(FixedTensor(attributes, "image")),
        output_(FixedTensor(attributes, "output")) {
    const auto window = NarrowAll(attributes.List("window"));
    const auto padding = NarrowAll(attributes.List("padding"));
    const auto stride = NarrowAll(attributes.List("stride"));
    device.StartCudnn();
    cudnnPoolingDescriptor_t raw;
    JCO_CUDNN(cudnnCreatePoolingDescriptor, &raw);
    pooling_.reset(raw);
    JCO_CUDNN(cudnnSetPoolingNdDescriptor, raw, mode_, CUDNN_PROPAGATE_NAN,
              Narrow<int>(window.size()), window.data(), padding.data(), stride.data());
  }

  // (x, y), or for a gradient (x, y, dy, dx) of a maximum and (dy, dx) of an average.
  size_t buffer_count() const override {
    return gradient_ && mode_ == CUDNN_POOLING_MAX_DETERMINISTIC ? 4 : 2;
  }

 private:
  void Enqueue(CUstream stream, Buffers buffers, void*) override {
    cudnnHandle_t handle = device().HandleOn(stream);
    if (!gradient_) {
      JCO_CUDNN(cudnnPoolingForward, handle, pooling_.get(), scales_.one, image_.get(), buffers[0],
                scales_.zero, output_.get(), buffers[1]);
      return;
    }
    void* dy = buffers[buffers.size() - 2];
    void* dx = buffers.back();
    // An average ignores x and y, so any memory of their size stands in.
    void* x = buffers.size() == 4 ? buffers[0] : dx;
    void* y = buffers.size() == 4 ? buffers[1] : dy;
    JCO_CUDNN(cudnnPoolingBackward, handle, pooling_.get(), scales_.one, output_.get(), y,
              output_.get(), dy, image_.get(), x, scales_.zero, image_.get(), dx);
  }

  const bool gradient_;
  const cudnnPoolingMode_t mode_;
  const Scales scales_;
  const OwnedByCudnn<cudnnTensorDescriptor_t> image_, output_;
  OwnedByCudnn<cudnnPoolingDescriptor_t> pooling_{nullptr, Cudnn().cudnnDestroyPoolingDescriptor};
};

}  // namespace

std::unique_ptr<Plan> PlanPooling(Device& device, const Attributes& attributes) {
  return std::make_unique<PoolingPlan>(device, attributes);
}

}  // namespace jco
