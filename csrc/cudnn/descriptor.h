// A descriptor of cuDNN's graph API, which keeps alive the descriptors it refers to.
#pragma once

#include <memory>
#include <vector>

#include "runtime/attributes.h"
#include "runtime/libraries.h"

namespace jco {

class Descriptor {
 public:
  using Name = cudnnBackendAttributeName_t;
  using Type = cudnnBackendAttributeType_t;

  explicit Descriptor(cudnnBackendDescriptorType_t type);

  cudnnBackendDescriptor_t get() const { return raw_.get(); }

  template <typename T>
  Descriptor& Set(Name name, Type type, const T& value) {
    return SetArray(name, type, 1, &value);
  }
  Descriptor& SetArray(Name name, Type type, size_t count, const void* values);
  Descriptor& Set(Name name, int64_t value);
  Descriptor& Set(Name name, const Integers& values);
  Descriptor& Set(Name name, const Descriptor& part);
  Descriptor& Set(Name name, const std::vector<Descriptor>& parts);
  Descriptor& Finalize();

  template <typename T>
  std::vector<T> GetArray(Name name, Type type, size_t most) const {
    std::vector<T> values(most);
    values.resize(Read(name, type, most, values.data()));
    return values;
  }
  int64_t GetInteger(Name name) const;
  size_t Count(Name name, Type type) const;
  std::vector<Descriptor> GetParts(Name name, cudnnBackendDescriptorType_t type, size_t most) const;

 private:
  size_t Read(Name name, Type type, size_t most, void* values) const;

  std::vector<Descriptor> parts_;
  std::shared_ptr<void> raw_;
};

}  // namespace jco
