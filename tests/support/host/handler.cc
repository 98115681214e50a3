// A CPU handler for our custom calls. It hands each slice of the batch to a function set by a test.
#include <string>
#include <vector>

#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

extern "C" {
bool (*run_slice)(const char* problem, void** buffers, const size_t* bytes, size_t count);
}

static ffi::Error Execute(ffi::Dictionary attributes, ffi::RemainingArgs operands,
                          ffi::RemainingRets results) {
  std::vector<ffi::AnyBuffer> buffers;
  for (size_t i = 0; i < operands.size(); ++i) buffers.push_back(*operands.get<ffi::AnyBuffer>(i));
  for (size_t i = 0; i < results.size(); ++i) buffers.push_back(**results.get<ffi::AnyBuffer>(i));
  const std::string problem(*attributes.get<std::string_view>("problem"));
  const size_t slices = buffers[0].dimensions()[0];
  for (size_t slice = 0; slice < slices; ++slice) {
    std::vector<void*> pointers;
    std::vector<size_t> bytes;
    for (const ffi::AnyBuffer& buffer : buffers) {
      bytes.push_back(buffer.size_bytes() / slices);
      pointers.push_back(static_cast<char*>(buffer.untyped_data()) + slice * bytes.back());
    }
    if (!run_slice(problem.c_str(), pointers.data(), bytes.data(), bytes.size())) {
      return ffi::Error::Internal("the test's handler failed on " + problem);
    }
  }
  return ffi::Error::Success();
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(handler, Execute,
                              ffi::Ffi::Bind().Attrs().RemainingArgs().RemainingRets());
