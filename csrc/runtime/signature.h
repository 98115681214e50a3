// The buffers that a call's attributes imply. A stored or hand-made call may bring others.
#pragma once

#include "runtime/attributes.h"
#include "xla/ffi/api/c_api.h"

namespace jco {

// The handlers give plans buffers that start at a multiple of this.
constexpr int64_t kBufferAlignment = 16;

// What one slice of a buffer holds.
struct Slice {
  // Sizes must be positive, and their product in bytes must fit 63 bits.
  Slice(std::string dtype, const Integers& sizes);

  int64_t bytes() const { return elements * element_bytes; }

  std::string dtype;
  XLA_FFI_DataType code;
  int64_t element_bytes;
  int64_t elements;
};

struct Signature {
  std::vector<Slice> operands, results;
  int64_t alignment = 1;  // What the plan assumes of each slice's address, beyond its type's.

  std::vector<Slice> buffers() const;
};

// Needs no GPU. Throws where the attributes contradict each other.
using SignatureReader = Signature (*)(const Attributes&);

// Also holds the "slice_bytes" that the call declares against it.
Signature CheckedSignature(SignatureReader read, const Attributes& attributes);

// Of positive numbers.
int64_t Product(const Integers& factors);

// The named list, which must have `length` entries from `least` to `most`.
Integers BoundedList(const Attributes& attributes, const std::string& name, size_t length,
                     int64_t least, int64_t most);

}  // namespace jco
