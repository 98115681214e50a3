// The exceptions, and the checks that raise them.
#pragma once

#include <optional>
#include <stdexcept>
#include <string>
#include <utility>

namespace jco {

class Failure : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// The machine is at fault, whatever was asked of it.
class Trouble : public Failure {
 public:
  using Failure::Failure;
};

class OutOfMemory : public Trouble {
 public:
  using Trouble::Trouble;
};

// A part of cuDNN is missing, or is of another version than the rest.
class BrokenLibrary : public Trouble {
 public:
  using Trouble::Trouble;
};

inline void Require(bool holds, const std::string& otherwise) {
  if (!holds) throw Failure(otherwise);
}

// Runs `body`, and returns why it failed, if it did. cuDNN says "not supported" by failing;
// trouble is no such answer, and is still raised.
template <typename Body>
std::optional<std::string> Refusal(Body body) {
  try {
    body();
    return std::nullopt;
  } catch (const Trouble&) {
    throw;
  } catch (const Failure& failure) {
    return failure.what();
  }
}

template <typename To, typename From>
To Narrow(From value) {
  if (!std::in_range<To>(value)) {
    throw Failure(std::to_string(value) + " does not fit the " + std::to_string(8 * sizeof(To)) +
                  "-bit integer that CUDA expects");
  }
  return static_cast<To>(value);
}

}  // namespace jco
