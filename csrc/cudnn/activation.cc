// ReLU, sigmoid and tanh on cuDNN.
#include "cudnn/plans.h"
#include "cudnn/same_shape_plan.h"

namespace jco {
namespace {

class ActivationPlan final : public SameShapePlan {
 public:
  ActivationPlan(Device& device, const Attributes& attributes) : SameShapePlan(device, attributes) {
    const auto mode =
        attributes.Lookup<cudnnActivationMode_t>("function", {{"relu", CUDNN_ACTIVATION_RELU},
                                                              {"sigmoid", CUDNN_ACTIVATION_SIGMOID},
                                                              {"tanh", CUDNN_ACTIVATION_TANH}});
    cudnnActivationDescriptor_t raw;
    JCO_CUDNN(cudnnCreateActivationDescriptor, &raw);
    activation_.reset(raw);
    JCO_CUDNN(cudnnSetActivationDescriptor, raw, mode, CUDNN_PROPAGATE_NAN, 0.0);
  }

  // (x, y), or (y, dy, dx).
  size_t buffer_count() const override { return gradient_ ? 3 : 2; }

 private:
  void Enqueue(CUstream stream, Buffers buffers, void*) override {
    cudnnHandle_t handle = device().HandleOn(stream);
    if (gradient_) {
      // y stands in for x, of which only ReLU reads anything: its sign.
      JCO_CUDNN(cudnnActivationBackward, handle, activation_.get(), scales_.one, tensor(),
                buffers[0], tensor(), buffers[1], tensor(), buffers[0], scales_.zero, tensor(),
                buffers[2]);
    } else {
      JCO_CUDNN(cudnnActivationForward, handle, activation_.get(), scales_.one, tensor(),
                buffers[0], scales_.zero, tensor(), buffers[1]);
    }
  }

  OwnedByCudnn<cudnnActivationDescriptor_t> activation_{nullptr,
                                                        Cudnn().cudnnDestroyActivationDescriptor};
};

}  // namespace

std::unique_ptr<Plan> PlanActivation(Device& device, const Attributes& attributes) {
  return std::make_unique<ActivationPlan>(device, attributes);
}

}  // namespace jco
