#pragma once

#include "kernels/common/prelude.cuh"

// ops/activation/reference.py lists them in this order.
enum Activation {
  kNone,
  kRelu,
  kSigmoid,
  kTanh,
  kSilu,
  kGelu,
  kGeluTanh,
  kElu,
  kRelu6,
  kLeakyRelu
};

inline float Sigmoid(float x) { return 1 / (1 + exp(-x)); }

// Each comparison lets a NaN through.
inline float Activate(int activation, float slope, float x) {
  switch (activation) {
    case kRelu:
      return x < 0 ? 0 : x;
    case kSigmoid:
      return Sigmoid(x);
    case kTanh:
      return tanh(x);
    case kSilu:
      return x * Sigmoid(x);
    case kGelu:
      return 0.5f * x * erfc(-0.70710678f * x);
    case kGeluTanh:
      return x * Sigmoid(1.59576912f * (x + 0.044715f * x * x * x));
    case kElu:
      return x > 0 ? x : expm1(x);
    case kRelu6:
      return x < 0 ? 0 : x > 6 ? 6 : x;
    case kLeakyRelu:
      return x < 0 ? slope * x : x;
    default:
      return x;
  }
}
