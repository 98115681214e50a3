#pragma once

#include "kernels/common/prelude.cuh"

// Adds up `count` partial results of `size` elements each, in a fixed order. A block takes
// `columns` vectors of kLanes elements, where `columns` divides its threads, and calls
// write(element, sum) for each element.
template <int kLanes = 1, typename Write>
void AddPartials(const Number* __restrict__ partials, int count, int64 size, int columns,
                 Write write) {
  using Vector = Pack<Number, kLanes>;
  __shared__ Vector shared[kThreadsPerBlock];
  const int rows = kThreadsPerBlock / columns, row = threadIdx.x / columns;
  const int64 element = (int64(blockIdx.x) * columns + threadIdx.x % columns) * kLanes;
  Vector sum{};
  const auto add = [&](const Vector& other) {
    UNROLLED for (int lane = 0; lane < kLanes; ++lane)
      sum[lane] += other[lane];
  };
  if (element < size) {
#pragma unroll 8
    for (int i = row; i < count; i += rows) add(Load<kLanes>(partials + i * size + element));
  }
  shared[threadIdx.x] = sum;
  __syncthreads();
  if (row > 0 || element >= size) return;
  for (int other = 1; other < rows; ++other) add(shared[other * columns + threadIdx.x]);
  UNROLLED for (int lane = 0; lane < kLanes; ++lane)
    write(element + lane, sum[lane]);
}
