// What the plans share whose tensors all have one shape: softmax, LRN and activations.
#pragma once

#include "cudnn/tensor.h"
#include "runtime/plan.h"

namespace jco {

class SameShapePlan : public Plan {
 protected:
  SameShapePlan(Device& device, const Attributes& attributes)
      : Plan(device),
        gradient_(attributes.Flag("gradient")),
        scales_(DataType(attributes)),
        tensor_(FixedTensor(attributes, "shape")) {
    device.StartCudnn();
  }

  cudnnTensorDescriptor_t tensor() const { return tensor_.get(); }

  const bool gradient_;
  const Scales scales_;

 private:
  const OwnedByCudnn<cudnnTensorDescriptor_t> tensor_;
};

}  // namespace jco
