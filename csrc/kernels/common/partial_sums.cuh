#pragma once

#include "kernels/common/prelude.cuh"

// Adds up `count` partial results of `size` elements each, in a fixed order. A block takes
// `columns` elements, which divides its threads, and calls write(element, sum) for each.
template <typename Write>
void AddPartials(const Number* __restrict__ partials, int count, int64 size, int columns,
                 Write write) {
  __shared__ Number shared[kThreadsPerBlock];
  const int rows = kThreadsPerBlock / columns, row = threadIdx.x / columns;
  const int64 element = int64(blockIdx.x) * columns + threadIdx.x % columns;
  Number sum = 0;
  if (element < size) {
#pragma unroll 8
    for (int i = row; i < count; i += rows) sum += partials[i * size + element];
  }
  shared[threadIdx.x] = sum;
  __syncthreads();
  if (row > 0 || element >= size) return;
  for (int other = 1; other < rows; ++other) sum += shared[other * columns + threadIdx.x];
  write(element, sum);
}
