// The XLA FFI stages that every handler family shares.
//
// Each buffer has a leading axis of slices, and a plan runs once on each. Any workspace follows the
// results. Attributes are checked against each other when the program is compiled, and buffers
// against them before each launch. Every exception ends here, as an error that names the problem.
#pragma once

#include "runtime/memory.h"
#include "runtime/plan.h"
#include "runtime/signature.h"
#include "xla/ffi/api/ffi.h"

namespace jco {

// Lives as long as the executable, and so must its plans: a replayed CUDA graph skips the handler.
struct CallState {
  static xla::ffi::TypeId id;

  CallState(PlanFactory factory, SignatureReader read, Attributes given)
      : factory(factory),
        attributes(std::move(given)),
        signature(CheckedSignature(read, attributes)) {}

  const PlanFactory factory;
  const Attributes attributes;
  const Signature signature;
  std::mutex mutex;
  std::map<int, std::shared_ptr<Plan>> plans;
  // By device and place: aligned copies of the buffers that XLA has passed unaligned.
  std::map<std::pair<Device*, size_t>, DeviceMemory> copies;
};

xla::ffi::ErrorOr<std::unique_ptr<CallState>> NewCallState(PlanFactory factory,
                                                           SignatureReader read,
                                                           xla::ffi::Dictionary attributes);

template <PlanFactory factory, SignatureReader read>
XLA_FFI_Error* Instantiate(XLA_FFI_CallFrame* frame) {
  static auto* handler = xla::ffi::Ffi::BindInstantiate()
                             .Attrs()
                             .To([](xla::ffi::Dictionary attributes) {
                               return NewCallState(factory, read, attributes);
                             })
                             .release();
  return handler->Call(frame);
}

XLA_FFI_Error* Initialize(XLA_FFI_CallFrame* frame);
XLA_FFI_Error* Execute(XLA_FFI_CallFrame* frame);

// How often an execute stage has enqueued its work, directly or into a CUDA graph.
int64_t ExecutionCount();

}  // namespace jco
