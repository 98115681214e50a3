#include "runtime/stopwatch.h"

#include "runtime/memory.h"
#include "runtime/owned.h"

namespace jco {
namespace {

// Where a launch finds this much too little, its engine is at fault and not the machine.
constexpr size_t kAmpleBytes = size_t{1} << 30;
// About 1 GiB over a large GPU's threads. Shrinking waits for all work, so less is left alone.
constexpr size_t kSpareStackBytes = 4096;

// The driver enlarges every thread's stack for a kernel that needs it, and never shrinks it. One of
// cuDNN's engines takes 50 GiB that way, which a candidate that is only tried must give back.
class StackKeeper {
 public:
  StackKeeper() { JCO_DRIVER(cuCtxGetLimit, &before_, CU_LIMIT_STACK_SIZE); }
  ~StackKeeper() {
    size_t after = 0;
    Driver().cuCtxGetLimit(&after, CU_LIMIT_STACK_SIZE);
    if (after > before_ + kSpareStackBytes) Driver().cuCtxSetLimit(CU_LIMIT_STACK_SIZE, before_);
  }

 private:
  size_t before_ = 0;
};

OwnedByDriver<CUevent> NewEvent() {
  CUevent event;
  JCO_DRIVER(cuEventCreate, &event, CU_EVENT_DEFAULT);
  return {event, Driver().cuEventDestroy};
}

// A graph keeps host work (launch overhead, loading a kernel on its first use) out of the times,
// and shows that the plan can be captured, as XLA will do.
OwnedByDriver<CUgraphExec> Capture(CUstream stream, Plan& plan, Buffers buffers, void* workspace,
                                   int launches) {
  std::exception_ptr failure;
  JCO_DRIVER(cuStreamBeginCapture, stream, CU_STREAM_CAPTURE_MODE_RELAXED);
  try {
    LaunchLock lock(plan.device());
    for (int i = 0; i < launches; ++i) plan.Launch(stream, buffers, workspace);
  } catch (...) {
    failure = std::current_exception();
  }
  CUgraph captured = nullptr;
  const CUresult ended = Driver().cuStreamEndCapture(stream, &captured);
  const OwnedByDriver<CUgraph> graph(captured, Driver().cuGraphDestroy);
  if (failure) std::rethrow_exception(failure);
  Check(ended, "cuStreamEndCapture");

  CUgraphExec executable;
  JCO_DRIVER(cuGraphInstantiate, &executable, graph.get(), 0);
  return {executable, Driver().cuGraphExecDestroy};
}

std::vector<double> Times(Plan& plan, Buffers buffers, void* workspace, int launches, int rounds) {
  CUstream stream = plan.device().timing_stream();
  const auto graph = Capture(stream, plan, buffers, workspace, launches);
  JCO_DRIVER(cuGraphUpload, graph.get(), stream);

  std::vector<OwnedByDriver<CUevent>> marks;
  for (int i = 0; i <= rounds; ++i) marks.push_back(NewEvent());
  for (const auto& mark : marks) {
    JCO_DRIVER(cuEventRecord, mark.get(), stream);
    if (mark != marks.back()) JCO_DRIVER(cuGraphLaunch, graph.get(), stream);
  }
  JCO_DRIVER(cuStreamSynchronize, stream);

  std::vector<double> times;
  for (size_t i = 1; i < marks.size(); ++i) {
    float milliseconds;
    JCO_DRIVER(cuEventElapsedTime, &milliseconds, marks[i - 1].get(), marks[i].get());
    times.push_back(1000.0 * milliseconds / launches);
  }
  return times;
}

}  // namespace

std::vector<double> TimePlan(Plan& plan, Buffers buffers, void* workspace, int launches,
                             int rounds) {
  TimingLock lock(plan.device());
  try {
    const StackKeeper stack;
    return Times(plan, buffers, workspace, launches, rounds);
  } catch (const OutOfMemory& shortage) {
    const size_t free = FreeBytes(plan.device());
    if (free < kAmpleBytes) throw;
    throw Failure(std::string(shortage.what()) + ", with " + std::to_string(free >> 20) +
                  " MiB free");
  }
}

}  // namespace jco
