// Softmax and log-softmax over the channel axis, on cuDNN.
#include "cudnn/plans.h"
#include "cudnn/same_shape_plan.h"

namespace jco {
namespace {

class SoftmaxPlan final : public SameShapePlan {
 public:
  SoftmaxPlan(Device& device, const Attributes& attributes)
      : SameShapePlan(device, attributes),
        algorithm_(attributes.Lookup<cudnnSoftmaxAlgorithm_t>(
            "function",
            {{"softmax", CUDNN_SOFTMAX_ACCURATE}, {"log_softmax", CUDNN_SOFTMAX_LOG}})) {}

  // (x, y), or (y, dy, dx).
  size_t buffer_count() const override { return gradient_ ? 3 : 2; }

 private:
  void Enqueue(CUstream stream, Buffers buffers, void*) override {
    cudnnHandle_t handle = device().HandleOn(stream);
    if (gradient_) {
      JCO_CUDNN(cudnnSoftmaxBackward, handle, algorithm_, CUDNN_SOFTMAX_MODE_CHANNEL, scales_.one,
                tensor(), buffers[0], tensor(), buffers[1], scales_.zero, tensor(), buffers[2]);
    } else {
      JCO_CUDNN(cudnnSoftmaxForward, handle, algorithm_, CUDNN_SOFTMAX_MODE_CHANNEL, scales_.one,
                tensor(), buffers[0], scales_.zero, tensor(), buffers[1]);
    }
  }

  const cudnnSoftmaxAlgorithm_t algorithm_;
};

}  // namespace

std::unique_ptr<Plan> PlanSoftmax(Device& device, const Attributes& attributes) {
  return std::make_unique<SoftmaxPlan>(device, attributes);
}

}  // namespace jco
