// Lets XLA's CPU runtime run our CUDA handlers: it has no stream, and no initialize stage.
#include "xla/ffi/api/c_api.h"

extern "C" {
XLA_FFI_Handler *initialize, *execute;
long (*answer)(const char* function, long, long, long, long, long, long);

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
  return execute(&own);
}
}
