#include "runtime/plan.h"

#include <atomic>
#include <future>
#include <tuple>

#include "runtime/background.h"

namespace jco {
namespace {

using Seconds = std::chrono::duration<double>;
using Key = std::tuple<uintptr_t, Device*, Attributes::Values>;

struct Registry {
  std::mutex mutex;
  std::map<Key, std::weak_ptr<Plan>> plans;
};

Registry& registry = *new Registry;
std::atomic<bool> exiting = false;

std::shared_ptr<Plan> Find(const Key& key) {
  std::lock_guard lock(registry.mutex);
  const auto entry = registry.plans.find(key);
  return entry == registry.plans.end() ? nullptr : entry->second.lock();
}

void Destroy(const Key& key, Plan* plan) noexcept {
  if (exiting) return;
  {
    std::lock_guard lock(registry.mutex);
    const auto entry = registry.plans.find(key);
    if (entry != registry.plans.end() && entry->second.expired()) registry.plans.erase(entry);
  }
  try {
    CurrentContext context(plan->device());
    delete plan;
  } catch (const Failure&) {
    // The context is broken, and the plan's device resources went with it.
  }
}

std::future<std::shared_ptr<Plan>> StartPlan(PlanFactory factory, Device& device,
                                             const Attributes& attributes) {
  const auto task = std::make_shared<std::packaged_task<std::shared_ptr<Plan>()>>(
      [factory, &device, attributes] { return SharedPlan(factory, device, attributes); });
  auto plan = task->get_future();
  InBackground([task] { (*task)(); });
  return plan;
}

}  // namespace

std::shared_ptr<Plan> SharedPlan(PlanFactory factory, Device& device,
                                 const Attributes& attributes) {
  const Key key{reinterpret_cast<uintptr_t>(factory), &device, attributes.values()};
  if (auto plan = Find(key)) return plan;
  CurrentContext context(device);
  std::shared_ptr<Plan> plan(factory(device, attributes).release(),
                             [key](Plan* unused) { Destroy(key, unused); });
  std::lock_guard lock(registry.mutex);
  if (auto other = registry.plans[key].lock()) return other;  // Another thread made it meanwhile.
  registry.plans[key] = plan;
  return plan;
}

std::shared_ptr<Plan> SharedPlanWithin(double seconds, PlanFactory factory, Device& device,
                                       const Attributes& attributes) {
  auto plan = StartPlan(factory, device, attributes);
  return plan.wait_for(Seconds(seconds)) == std::future_status::ready ? plan.get() : nullptr;
}

void BuildPlans(double seconds, Device& device,
                const std::vector<std::pair<PlanFactory, Attributes>>& plans) {
  for (auto next = plans.begin(); next != plans.end();) {
    std::vector<std::future<std::shared_ptr<Plan>>> round;
    for (; next != plans.end() && round.size() < UsableCores(); ++next)
      round.push_back(StartPlan(next->first, device, next->second));
    const auto deadline = std::chrono::steady_clock::now() + Seconds(seconds);
    for (const auto& plan : round) {
      if (plan.wait_until(deadline) != std::future_status::ready) return;  // The host is too busy.
    }
  }
}

size_t LivePlanCount() {
  std::lock_guard lock(registry.mutex);
  return registry.plans.size();
}

void StopDestroyingPlans() { exiting = true; }

}  // namespace jco
