// A plan is one call made ready for one device. Every handler family makes its own kind.
#pragma once

#include <memory>
#include <span>
#include <string>

#include "runtime/attributes.h"
#include "runtime/device.h"

namespace jco {

// A call's operands, then its results.
using Buffers = std::span<void* const>;

class Plan {
 public:
  explicit Plan(Device& device) : device_(device) {}
  virtual ~Plan() = default;

  Device& device() const { return device_; }
  virtual int64_t workspace_bytes() const { return 0; }
  virtual size_t buffer_count() const = 0;

  // Only enqueues work, so that it can be captured in a CUDA graph. Needs a LaunchLock.
  void Launch(CUstream stream, Buffers buffers, void* workspace) {
    if (buffers.size() != buffer_count()) {
      throw Failure("expected " + std::to_string(buffer_count()) + " buffers, got " +
                    std::to_string(buffers.size()));
    }
    Enqueue(stream, buffers, workspace);
  }

 private:
  virtual void Enqueue(CUstream stream, Buffers buffers, void* workspace) = 0;

  Device& device_;
};

// Needs the device's context to be current.
using PlanFactory = std::unique_ptr<Plan> (*)(Device&, const Attributes&);

// Equal requests share a plan for as long as any of them holds it.
std::shared_ptr<Plan> SharedPlan(PlanFactory factory, Device& device, const Attributes& attributes);

// Null if it takes longer. cuDNN cannot be interrupted, so the plan is then left to another thread.
std::shared_ptr<Plan> SharedPlanWithin(double seconds, PlanFactory factory, Device& device,
                                       const Attributes& attributes);

// Builds plans for the code that they leave in the cache, one on each core, and waits so long for
// each round. A failure shows again when its plan is needed.
void BuildPlans(double seconds, Device& device,
                const std::vector<std::pair<PlanFactory, Attributes>>& plans);

size_t LivePlanCount();

// From here on plans are leaked: from cuDNN 9.10, destroying one during exit crashes.
void StopDestroyingPlans();

}  // namespace jco
