// Computes elements of a convolution's result from the definition, in f64, and counts those that
// are wrong. Every NaN in the result counts too: the data holds none, but the memory around it
// does.
#include "kernels/common/prelude.cuh"
#include "kernels/convolution/definition.h"

using Result = RESULT;
using ResultNumber = decltype(ArithmeticType(Result()));

struct Point {
  int64 at[5];

  int64 OffsetIn(const Definition::Tensor& tensor) const {
    int64 offset = 0;
    UNROLLED for (int axis = 0; axis < 5; ++axis)
      offset += at[axis] * tensor.strides[axis];
    return offset;
  }
};

// Faults gather at the ends of an axis, so half of the random coordinates lie there.
inline Point Sample(const Definition::Tensor& tensor, int64 samples, int64 index) {
  Point point;
  int64 rest = index;
  UNROLLED for (int axis = 4; axis >= 0; --axis) {
    const int64 size = tensor.sizes[axis];
    const uint32 how = Random(100 + axis, index);
    const int64 anywhere = (uint64(how >> 2) << 32 | Random(200 + axis, index)) % size;
    const int64 near_end = anywhere % min(size, 2ll);
    const int64 drawn = how % 4 == 0 ? near_end : how % 4 == 1 ? size - 1 - near_end : anywhere;
    point.at[axis] = samples == tensor.elements ? Take(rest, size) : drawn;
  }
  return point;
}

inline double Product(const Definition& of, const Element* first, const Element* second,
                      const Point& element, int64 term) {
  const Definition::Tensor &image = of.tensors[0], &filter = of.tensors[1], &output = of.tensors[2];
  const int64 channels = filter.sizes[1];
  const int64 features = filter.sizes[0] / (image.sizes[1] / channels);
  Point x = element, w = element, y = element;
  if (of.result == Definition::kOutput) {
    w.at[0] = y.at[1], w.at[1] = Take(term, channels);
  } else if (of.result == Definition::kImage) {
    w.at[0] = x.at[1] / channels * features + Take(term, features), w.at[1] = x.at[1] % channels;
  }
  UNROLLED for (int axis = 4; axis >= 2; --axis) {
    if (of.result == Definition::kFilter) {
      y.at[axis] = Take(term, output.sizes[axis]);
    } else {
      w.at[axis] = Take(term, filter.sizes[axis]);
    }
    const int64 stride = of.stride[axis - 2];
    const int64 offset = w.at[axis] * of.dilation[axis - 2] - of.low[axis - 2];
    if (of.result == Definition::kImage) y.at[axis] = (x.at[axis] - offset) / stride;
    const int64 read = y.at[axis] * stride + offset;
    if (of.result == Definition::kImage && read != x.at[axis]) return 0;
    if (uint64(read) >= image.sizes[axis] || uint64(y.at[axis]) >= output.sizes[axis]) return 0;
    x.at[axis] = read;
  }
  if (of.result == Definition::kFilter) x.at[0] = y.at[0] = term;
  x.at[1] = w.at[0] / features * channels + w.at[1], y.at[1] = w.at[0];
  const int64 a = of.result == Definition::kImage ? y.OffsetIn(output) : x.OffsetIn(image);
  const int64 b = of.result == Definition::kFilter ? y.OffsetIn(output) : w.OffsetIn(filter);
  return double(Number(first[a])) * double(Number(second[b]));
}

inline bool IsRight(const Definition& of, double got, double sum, double bias, double residual) {
  double wanted = sum + bias + residual;
  if (of.activation == Definition::kRelu) wanted = fmax(wanted, 0.0);
  if (of.activation == Definition::kSigmoid) wanted = 1 / (1 + exp(-wanted));
  if (of.activation == Definition::kTanh) wanted = tanh(wanted);
  const ResultNumber rounded = kIsFloat ? ResultNumber(wanted) : ResultNumber(int64(wanted));
  if (got == ResultNumber(Result(rounded))) return true;
  const double magnitude = of.relative ? fabs(sum) + fabs(bias) + fabs(residual) : 0;
  return fabs(got - wanted) <= of.absolute + of.relative * magnitude;
}

KERNEL check(const Definition* __restrict__ definition, const Element* first, const Element* second,
             const Result* bias, const Result* residual, const Result* result, double* wrong) {
  __shared__ double sums[kThreadsPerBlock];
  const Definition& of = *definition;
  const Definition::Tensor& tensor = of.tensors[of.result];
  int faults = 0;
  ForEach(tensor.elements,
          [&](int64 i) { faults += ResultNumber(result[i]) != ResultNumber(result[i]); });
  // Where a block shares an element, all of its threads go round equally often.
  ForEach(of.samples * of.lanes, [&](int64 thread) {
    const int64 lane = Take(thread, of.lanes);
    const Point element = Sample(tensor, of.samples, thread);
    double sum = 0;
#pragma unroll 1
    for (int64 term = lane; term < of.terms; term += of.lanes) {
      sum += Product(of, first, second, element, term);
    }
    if (of.lanes > 1) {
      sums[lane] = sum;
      __syncthreads();
      for (int other = 1; lane == 0 && other < kThreadsPerBlock; ++other) sum += sums[other];
      __syncthreads();
    }
    const int64 at = element.OffsetIn(tensor);
    faults += lane == 0 && !IsRight(of, ResultNumber(result[at]), sum,
                                    of.has_bias ? ResultNumber(bias[element.at[1]]) : 0,
                                    of.has_residual ? ResultNumber(residual[at]) : 0);
  });
  if (faults) atomicAdd(wrong, double(faults));
}
