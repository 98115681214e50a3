#include "runtime/signature.h"

#include <algorithm>
#include <tuple>

namespace jco {
namespace {

std::pair<XLA_FFI_DataType, int64_t> CodeAndBytes(const std::string& dtype) {
  static const auto& types = *new std::map<std::string, std::pair<XLA_FFI_DataType, int64_t>>{
      {"int8", {XLA_FFI_DataType_S8, 1}},     {"uint8", {XLA_FFI_DataType_U8, 1}},
      {"int16", {XLA_FFI_DataType_S16, 2}},   {"uint16", {XLA_FFI_DataType_U16, 2}},
      {"int32", {XLA_FFI_DataType_S32, 4}},   {"uint32", {XLA_FFI_DataType_U32, 4}},
      {"int64", {XLA_FFI_DataType_S64, 8}},   {"uint64", {XLA_FFI_DataType_U64, 8}},
      {"float16", {XLA_FFI_DataType_F16, 2}}, {"bfloat16", {XLA_FFI_DataType_BF16, 2}},
      {"float32", {XLA_FFI_DataType_F32, 4}}, {"float64", {XLA_FFI_DataType_F64, 8}}};
  const auto type = types.find(dtype);
  Require(type != types.end(), "unknown element type '" + dtype + "'");
  return type->second;
}

}  // namespace

Slice::Slice(std::string name, const Integers& sizes)
    : dtype(std::move(name)), elements(Product(sizes)) {
  std::tie(code, element_bytes) = CodeAndBytes(dtype);
  Product({elements, element_bytes});
}

std::vector<Slice> Signature::buffers() const {
  std::vector<Slice> all = operands;
  all.insert(all.end(), results.begin(), results.end());
  return all;
}

Signature CheckedSignature(SignatureReader read, const Attributes& attributes) {
  Signature signature = read(attributes);
  Require(std::ranges::equal(attributes.List("slice_bytes"), signature.buffers(), {}, {},
                             &Slice::bytes),
          "slice_bytes does not match the call's shapes and types");
  return signature;
}

int64_t Product(const Integers& factors) {
  int64_t product = 1;
  for (int64_t factor : factors) {
    Require(factor > 0, "a size is " + std::to_string(factor) + ", and must be positive");
    Require(!__builtin_mul_overflow(product, factor, &product), "a tensor's size outgrows 63 bits");
  }
  return product;
}

Integers BoundedList(const Attributes& attributes, const std::string& name, size_t length,
                     int64_t least, int64_t most) {
  Integers values = attributes.List(name);
  const auto is_within = [&](int64_t value) { return least <= value && value <= most; };
  Require(values.size() == length && std::ranges::all_of(values, is_within),
          name + " must be " + std::to_string(length) + " numbers from " + std::to_string(least) +
              " to " + std::to_string(most));
  return values;
}

}  // namespace jco
