// The parameters that a forward kernel has between its filter and its result.
#pragma once

#include "kernels/common/prelude.cuh"

#if BIAS && RESIDUAL
#define ADDENDS const Element* __restrict__ bias, const Element* __restrict__ residual,
#elif BIAS
#define ADDENDS const Element* __restrict__ bias,
#elif RESIDUAL
#define ADDENDS const Element* __restrict__ residual,
#else
#define ADDENDS
#endif

// A parameter of the same name hides these.
constexpr const Element *bias = nullptr, *residual = nullptr;
