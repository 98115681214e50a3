// A CPU handler for our custom calls. It hands each slice of the batch to a function set by a test.
#include <iomanip>
#include <sstream>
#include <vector>

#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

extern "C" {
bool (*run_slice)(const char* attributes, void** buffers, const size_t* bytes, size_t count);
}

static std::string AsJson(const ffi::Dictionary& attributes) {
  std::ostringstream json;
  const char* separator = "{";
  for (std::string_view name : attributes) {
    json << std::exchange(separator, ",") << std::quoted(name) << ":";
    if (auto integer = attributes.get<int64_t>(name); integer.has_value()) {
      json << *integer;
    } else if (auto real = attributes.get<double>(name); real.has_value()) {
      json << std::scientific << std::setprecision(17) << *real;
    } else if (auto text = attributes.get<std::string_view>(name); text.has_value()) {
      json << std::quoted(*text);
    } else {
      const char* comma = "[";
      const auto list = attributes.get<ffi::Span<const int64_t>>(name);
      for (int64_t item : *list) json << std::exchange(comma, ",") << item;
      json << "]";
    }
  }
  return json.str() + "}";
}

static ffi::Error Execute(ffi::Dictionary attributes, ffi::RemainingArgs operands,
                          ffi::RemainingRets results) {
  std::vector<ffi::AnyBuffer> buffers;
  for (size_t i = 0; i < operands.size(); ++i) buffers.push_back(*operands.get<ffi::AnyBuffer>(i));
  for (size_t i = 0; i < results.size(); ++i) buffers.push_back(**results.get<ffi::AnyBuffer>(i));
  const std::string json = AsJson(attributes);
  const size_t slices = buffers[0].dimensions()[0];
  for (size_t slice = 0; slice < slices; ++slice) {
    std::vector<void*> pointers;
    std::vector<size_t> bytes;
    for (const ffi::AnyBuffer& buffer : buffers) {
      bytes.push_back(buffer.size_bytes() / slices);
      pointers.push_back(static_cast<char*>(buffer.untyped_data()) + slice * bytes.back());
    }
    if (!run_slice(json.c_str(), pointers.data(), bytes.data(), bytes.size())) {
      return ffi::Error::Internal("the test's handler failed on " + json);
    }
  }
  return ffi::Error::Success();
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(handler, Execute,
                              ffi::Ffi::Bind().Attrs().RemainingArgs().RemainingRets());
