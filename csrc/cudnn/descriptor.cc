#include "cudnn/descriptor.h"

#include <algorithm>

namespace jco {
namespace {

std::vector<cudnnBackendDescriptor_t> Raw(const std::vector<Descriptor>& descriptors) {
  std::vector<cudnnBackendDescriptor_t> raw;
  for (const Descriptor& descriptor : descriptors) raw.push_back(descriptor.get());
  return raw;
}

}  // namespace

Descriptor::Descriptor(cudnnBackendDescriptorType_t type) {
  cudnnBackendDescriptor_t raw;
  JCO_CUDNN(cudnnBackendCreateDescriptor, type, &raw);
  raw_.reset(raw, Cudnn().cudnnBackendDestroyDescriptor);
}

Descriptor& Descriptor::SetArray(Name name, Type type, size_t count, const void* values) {
  JCO_CUDNN(cudnnBackendSetAttribute, get(), name, type, Narrow<int64_t>(count), values);
  return *this;
}

Descriptor& Descriptor::Set(Name name, int64_t value) { return Set(name, CUDNN_TYPE_INT64, value); }

Descriptor& Descriptor::Set(Name name, const Integers& values) {
  return SetArray(name, CUDNN_TYPE_INT64, values.size(), values.data());
}

Descriptor& Descriptor::Set(Name name, const Descriptor& part) {
  return Set(name, std::vector<Descriptor>{part});
}

Descriptor& Descriptor::Set(Name name, const std::vector<Descriptor>& parts) {
  parts_.insert(parts_.end(), parts.begin(), parts.end());
  return SetArray(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, parts.size(), Raw(parts).data());
}

Descriptor& Descriptor::Finalize() {
  JCO_CUDNN(cudnnBackendFinalize, get());
  return *this;
}

int64_t Descriptor::GetInteger(Name name) const {
  return GetArray<int64_t>(name, CUDNN_TYPE_INT64, 1).at(0);
}

size_t Descriptor::Count(Name name, Type type) const {
  int64_t count = 0;
  JCO_CUDNN(cudnnBackendGetAttribute, get(), name, type, 0, &count, nullptr);
  return Narrow<size_t>(count);
}

std::vector<Descriptor> Descriptor::GetParts(Name name, cudnnBackendDescriptorType_t type,
                                             size_t most) const {
  std::vector<Descriptor> parts;
  for (size_t i = 0; i < most; ++i) parts.emplace_back(type);
  const size_t count =
      most ? Read(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, most, Raw(parts).data()) : 0;
  while (parts.size() > count) parts.pop_back();
  return parts;
}

size_t Descriptor::Read(Name name, Type type, size_t most, void* values) const {
  int64_t count = 0;
  JCO_CUDNN(cudnnBackendGetAttribute, get(), name, type, Narrow<int64_t>(most), &count, values);
  return std::min(most, Narrow<size_t>(count));
}

}  // namespace jco
