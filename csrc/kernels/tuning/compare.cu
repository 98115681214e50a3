// Raises `extremes` to the largest difference between two results, and their largest magnitude.
// A NaN, which is poison that was never overwritten, counts as an infinite difference.
#include "kernels/common/prelude.cuh"

KERNEL compare(const Element* first, const Element* second, uint64* extremes, int64 count) {
  const double infinity = __uint_as_float(0x7f800000);
  double difference = 0, magnitude = 0;
  ForEach(count, [&](int64 i) {
    const double a = Number(first[i]), b = Number(second[i]);
    if (a == b && fabs(a) == infinity) return;
    difference = a != a || b != b ? infinity : fmax(difference, fabs(a - b));
    magnitude = fmax(magnitude, fmin(fabs(a), fabs(b)));
  });
  // Doubles that are not negative order as their bits do.
  atomicMax(extremes, uint64(__double_as_longlong(difference)));
  atomicMax(extremes + 1, uint64(__double_as_longlong(magnitude)));
}
