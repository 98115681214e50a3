// The one exception type, and narrowing that raises it.
#pragma once

#include <stdexcept>
#include <string>
#include <utility>

namespace jco {

class Failure : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

class OutOfMemory : public Failure {
 public:
  using Failure::Failure;
};

template <typename To, typename From>
To Narrow(From value) {
  if (!std::in_range<To>(value)) {
    throw Failure(std::to_string(value) + " does not fit the " + std::to_string(8 * sizeof(To)) +
                  "-bit integer that CUDA expects");
  }
  return static_cast<To>(value);
}

}  // namespace jco
