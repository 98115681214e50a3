// The tuner's test data: integers from `least` to `most`, which in a float type are then multiplied
// by two to the `exponent`.
#include "kernels/common/prelude.cuh"

KERNEL fill(Element* data, int64 count, int64 seed, int64 least, int64 most, int64 exponent) {
  const Number scale = kIsFloat ? Number(ldexp(1.0, int(exponent))) : Number(1);
  ForEach(count, [&](int64 i) {
    data[i] = Number(Number(least + Random(seed, i) % uint32(most - least + 1)) * scale);
  });
}
