// Local response normalisation across channels, on cuDNN.
#include "cudnn/plans.h"
#include "cudnn/same_shape_plan.h"

namespace jco {
namespace {

class LrnPlan final : public SameShapePlan {
 public:
  LrnPlan(Device& device, const Attributes& attributes) : SameShapePlan(device, attributes) {
    cudnnLRNDescriptor_t raw;
    JCO_CUDNN(cudnnCreateLRNDescriptor, &raw);
    lrn_.reset(raw);
    JCO_CUDNN(cudnnSetLRNDescriptor, raw, Narrow<unsigned>(attributes.Integer("size")),
              attributes.Real("alpha"), attributes.Real("beta"), attributes.Real("k"));
  }

  // (x, y), or (x, y, dy, dx).
  size_t buffer_count() const override { return gradient_ ? 4 : 2; }

 private:
  void Enqueue(CUstream stream, Buffers buffers, void*) override {
    cudnnHandle_t handle = device().HandleOn(stream);
    if (gradient_) {
      JCO_CUDNN(cudnnLRNCrossChannelBackward, handle, lrn_.get(), CUDNN_LRN_CROSS_CHANNEL_DIM1,
                scales_.one, tensor(), buffers[1], tensor(), buffers[2], tensor(), buffers[0],
                scales_.zero, tensor(), buffers[3]);
    } else {
      JCO_CUDNN(cudnnLRNCrossChannelForward, handle, lrn_.get(), CUDNN_LRN_CROSS_CHANNEL_DIM1,
                scales_.one, tensor(), buffers[0], scales_.zero, tensor(), buffers[1]);
    }
  }

  OwnedByCudnn<cudnnLRNDescriptor_t> lrn_{nullptr, Cudnn().cudnnDestroyLRNDescriptor};
};

}  // namespace

std::unique_ptr<Plan> PlanLrn(Device& device, const Attributes& attributes) {
  return std::make_unique<LrnPlan>(device, attributes);
}

}  // namespace jco
