// Lets XLA's CPU runtime run our CUDA handlers: it has no stream, and no initialize stage.
#include <cstring>
#include <vector>

#include "xla/ffi/api/c_api.h"

extern "C" {
XLA_FFI_Handler *initialize, *execute;
long (*answer)(const char* function, long, long, long, long, long, long);
int misalignment;  // If set, a call's first operand and first f32 result start this many bytes off.

XLA_FFI_Error* handler(XLA_FFI_CallFrame* frame) {
  if (frame->extension_start) return execute(frame);  // XLA asks for the handler's traits.
  XLA_FFI_Api api = *frame->api;
  api.XLA_FFI_Stream_Get = [](XLA_FFI_Stream_Get_Args* args) -> XLA_FFI_Error* {
    args->stream = nullptr;
    return nullptr;
  };
  XLA_FFI_CallFrame own = *frame;
  own.api = &api;
  own.stage = XLA_FFI_ExecutionStage_INITIALIZE;
  if (XLA_FFI_Error* error = initialize(&own)) return error;
  answer("execute", 0, 0, 0, 0, 0, 0);
  own.stage = XLA_FFI_ExecutionStage_EXECUTE;
  if (!misalignment) return execute(&own);

  XLA_FFI_Buffer* buffers[] = {static_cast<XLA_FFI_Buffer*>(own.args.args[0]),
                               static_cast<XLA_FFI_Buffer*>(own.rets.rets[0])};
  std::vector<char> moved[2];
  void* given[2];
  for (int i = 0; i < 2; ++i) {
    moved[i].resize(misalignment + 4 * buffers[i]->dims[1]);
    given[i] = buffers[i]->data;
    buffers[i]->data = std::memcpy(&moved[i][misalignment], given[i], 4 * buffers[i]->dims[1]);
  }
  XLA_FFI_Error* error = execute(&own);
  std::memcpy(given[1], buffers[1]->data, 4 * buffers[1]->dims[1]);
  for (int i = 0; i < 2; ++i) buffers[i]->data = given[i];
  return error;
}
}
