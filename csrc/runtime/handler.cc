#include "runtime/handler.h"

#include <atomic>
#include <cstdlib>
#include <span>

namespace jco {
namespace ffi = xla::ffi;

ffi::TypeId CallState::id = {};

namespace {

std::atomic<int64_t> executions = 0;

// JAX refuses to start with both names set, so a user who has set the deprecated one is told that.
std::string MemoryFractionVariable() {
  const char* deprecated = "XLA_PYTHON_CLIENT_MEM_FRACTION";
  return std::getenv(deprecated) ? deprecated : "XLA_CLIENT_MEM_FRACTION";
}

Attributes::Value Decode(const ffi::Dictionary& attributes, std::string_view name) {
  if (auto integer = attributes.get<int64_t>(name); integer.has_value()) return *integer;
  if (auto real = attributes.get<double>(name); real.has_value()) return *real;
  if (auto text = attributes.get<std::string_view>(name); text.has_value()) {
    return std::string(*text);
  }
  if (auto list = attributes.get<ffi::Span<const int64_t>>(name); list.has_value()) {
    return Integers(list->begin(), list->end());
  }
  throw Failure("attribute '" + std::string(name) + "' has an unknown type");
}

template <typename Body>
ffi::Error Guarded(std::string_view problem, Body body) {
  const auto describe = [&](const std::string& cause) {
    return "jax_cudnn_ops: " + cause + ", in " + std::string(problem);
  };
  try {
    body();
    return ffi::Error::Success();
  } catch (const OutOfMemory& failure) {
    return ffi::Error(ffi::ErrorCode::kResourceExhausted,
                      describe("out of device memory outside JAX's pool (lower " +
                               MemoryFractionVariable() + "): " + failure.what()));
  } catch (const std::exception& failure) {
    return ffi::Error::Internal(describe(failure.what()));
  } catch (...) {
    return ffi::Error::Internal(describe("unknown exception"));
  }
}

Plan& PlanFor(CallState& state, int ordinal) {
  std::lock_guard lock(state.mutex);
  auto& plan = state.plans[ordinal];
  if (!plan) plan = SharedPlan(state.factory, Device::Get(ordinal), state.attributes);
  return *plan;
}

template <typename T>
T Value(ffi::ErrorOr<T> result) {
  if (result.has_error()) throw Failure(result.error().message());
  return *result;
}

void CheckBuffer(size_t place, const ffi::AnyBuffer& buffer, const Slice& slice, int64_t slices,
                 int64_t alignment) {
  const auto count = Narrow<int64_t>(buffer.element_count());
  if (static_cast<XLA_FFI_DataType>(buffer.element_type()) != slice.code ||
      count % slice.elements != 0 || count / slice.elements != slices) {
    throw Failure("buffer " + std::to_string(place) + " is not " + std::to_string(slices) +
                  " slices of " + std::to_string(slice.elements) + " " + slice.dtype);
  }
  if (slices > 1 && slice.bytes() % alignment != 0) {
    throw Failure("the slices of buffer " + std::to_string(place) + " lack the call's alignment");
  }
}

// When XLA fuses a dynamic slice into a call, the buffer can start at any element. cuDNN and our
// kernels' wide accesses need more, so such a buffer is copied. The copy is kept for graph replays.
CUdeviceptr Aligned(CallState& state, Device& device, size_t place, const ffi::AnyBuffer& buffer) {
  const auto address = reinterpret_cast<CUdeviceptr>(buffer.untyped_data());
  if (address % kBufferAlignment == 0) return address;
  std::lock_guard lock(state.mutex);
  const auto copy = state.copies.try_emplace({&device, place}, device, buffer.size_bytes()).first;
  return copy->second.address();
}

void LaunchSlices(CUstream stream, Plan& plan, CallState& state, ffi::RemainingArgs operands,
                  ffi::RemainingRets results) {
  const Signature& signature = state.signature;
  const bool has_workspace = results.size() == signature.results.size() + 1;
  if (operands.size() != signature.operands.size() ||
      results.size() != signature.results.size() + has_workspace) {
    throw Failure("the call must have " + std::to_string(signature.operands.size()) +
                  " operands, and " + std::to_string(signature.results.size()) +
                  " results before any workspace");
  }
  std::vector<ffi::AnyBuffer> buffers;
  for (size_t i = 0; i < operands.size(); ++i) {
    buffers.push_back(Value(operands.get<ffi::AnyBuffer>(i)));
  }
  for (size_t i = 0; i < results.size(); ++i) {
    buffers.push_back(*Value(results.get<ffi::AnyBuffer>(i)));
  }
  std::span<char> workspace;
  if (has_workspace) {
    workspace = {static_cast<char*>(buffers.back().untyped_data()), buffers.back().size_bytes()};
    buffers.pop_back();
  }
  if (Narrow<int64_t>(workspace.size()) < plan.workspace_bytes()) {
    throw Failure("the call's workspace is smaller than its plan needs");
  }
  if (buffers[0].dimensions().size() == 0) throw Failure("buffer 0 has no axis of slices");
  const int64_t slices = buffers[0].dimensions()[0];
  const std::vector<Slice> expected = signature.buffers();
  for (size_t i = 0; i < buffers.size(); ++i) {
    CheckBuffer(i, buffers[i], expected[i], slices, signature.alignment);
  }

  std::vector<CUdeviceptr> aligned;
  for (size_t i = 0; i < buffers.size(); ++i) {
    aligned.push_back(Aligned(state, plan.device(), i, buffers[i]));
  }
  const auto copy = [&](size_t i, bool inward) {
    const auto given = reinterpret_cast<CUdeviceptr>(buffers[i].untyped_data());
    if (given == aligned[i]) return;
    JCO_DRIVER(cuMemcpyDtoDAsync, inward ? aligned[i] : given, inward ? given : aligned[i],
               buffers[i].size_bytes(), stream);
  };
  LaunchLock lock(plan.device());
  for (size_t i = 0; i < operands.size(); ++i) copy(i, true);
  std::vector<void*> pointers(buffers.size());
  for (int64_t slice = 0; slice < slices; ++slice) {
    for (size_t i = 0; i < buffers.size(); ++i) {
      pointers[i] = reinterpret_cast<char*>(aligned[i]) + slice * expected[i].bytes();
    }
    plan.Launch(stream, pointers, workspace.data());
  }
  for (size_t i = operands.size(); i < buffers.size(); ++i) copy(i, false);
  ++executions;
}

ffi::Error InitializeStage(int32_t ordinal, CallState* state) {
  return Guarded(state->attributes.Text("problem"), [&] { PlanFor(*state, ordinal); });
}

ffi::Error ExecuteStage(CUstream stream, int32_t ordinal, CallState* state,
                        ffi::RemainingArgs operands, ffi::RemainingRets results) {
  return Guarded(state->attributes.Text("problem"), [&] {
    LaunchSlices(stream, PlanFor(*state, ordinal), *state, operands, results);
  });
}

}  // namespace

ffi::ErrorOr<std::unique_ptr<CallState>> NewCallState(PlanFactory factory, SignatureReader read,
                                                      ffi::Dictionary attributes) {
  std::unique_ptr<CallState> state;
  const auto problem = attributes.get<std::string_view>("problem");
  ffi::Error error = Guarded(problem.has_value() ? *problem : "a custom call", [&] {
    // Later stages read it outside their guard.
    Require(problem.has_value(), "attribute 'problem' is missing or has the wrong type");
    Attributes::Values values;
    for (std::string_view name : attributes) values.emplace(name, Decode(attributes, name));
    state = std::make_unique<CallState>(factory, read, Attributes(std::move(values)));
  });
  if (error.failure()) return ffi::Unexpected(std::move(error));
  return state;
}

XLA_FFI_Error* Initialize(XLA_FFI_CallFrame* frame) {
  static auto* handler = ffi::Ffi::BindInitialize()
                             .Ctx<ffi::DeviceOrdinal>()
                             .Ctx<ffi::State<CallState>>()
                             .To(InitializeStage)
                             .release();
  return handler->Call(frame);
}

XLA_FFI_Error* Execute(XLA_FFI_CallFrame* frame) {
  static auto* handler = ffi::Ffi::BindExecute()
                             .Ctx<ffi::PlatformStream<CUstream>>()
                             .Ctx<ffi::DeviceOrdinal>()
                             .Ctx<ffi::State<CallState>>()
                             .RemainingArgs()
                             .RemainingRets()
                             .To(ExecuteStage, {ffi::Traits::kCmdBufferCompatible})
                             .release();
  return handler->Call(frame);
}

int64_t ExecutionCount() { return executions; }

}  // namespace jco
