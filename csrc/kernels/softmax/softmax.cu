// Softmax along the middle axis of [OUTER, LENGTH, INNER]. A thread holds LANES whole columns in
// registers, so every element is read once.
#include "kernels/common/prelude.cuh"

using Index = INDEX;

// Calls `body` with the offset of the first element of each group of columns.
template <typename Body>
void ForColumns(Body body) {
  constexpr Index kGroups = INNER / LANES;
  ForEach(Index(OUTER) * kGroups,
          [&](Index i) { body(i / kGroups * LENGTH * INNER + i % kGroups * LANES); });
}

struct Columns {
  Number at[LENGTH][LANES];

  explicit Columns(const Element* __restrict__ from) {
    UNROLLED for (int i = 0; i < LENGTH; ++i) {
      const auto loaded = Load<LANES>(from + Index(i) * INNER);
      UNROLLED for (int lane = 0; lane < LANES; ++lane)
        at[i][lane] = loaded[lane];
    }
  }

  void Write(Element* __restrict__ to) const {
    UNROLLED for (int i = 0; i < LENGTH; ++i)
      Store<LANES>(to + Index(i) * INNER, at[i]);
  }
};

#if BACKWARD
KERNEL softmax(const Element* __restrict__ outputs, const Element* __restrict__ cotangents,
               Element* __restrict__ gradients) {
  ForColumns([&](Index first) {
    const Columns y(outputs + first);
    Columns g(cotangents + first);
    UNROLLED for (int lane = 0; lane < LANES; ++lane) {
      Number sum = 0;
      UNROLLED for (int i = 0; i < LENGTH; ++i)
        sum += g.at[i][lane] * (LOG ? 1 : y.at[i][lane]);
      UNROLLED for (int i = 0; i < LENGTH; ++i) {
        Number& value = g.at[i][lane];
        value = LOG ? value - exp(y.at[i][lane]) * sum : y.at[i][lane] * (value - sum);
      }
    }
    g.Write(gradients + first);
  });
}
#else
KERNEL softmax(const Element* __restrict__ inputs, Element* __restrict__ outputs) {
  ForColumns([&](Index first) {
    Columns x(inputs + first);
    UNROLLED for (int lane = 0; lane < LANES; ++lane) {
      Number largest = Lowest(), sum = 0;
      UNROLLED for (int i = 0; i < LENGTH; ++i)
        largest = fmax(largest, x.at[i][lane]);
      UNROLLED for (int i = 0; i < LENGTH; ++i) {
        const Number shifted = x.at[i][lane] - largest, weight = exp(shifted);
        sum += weight;
        x.at[i][lane] = LOG ? shifted : weight;
      }
      const Number norm = LOG ? log(sum) : 1 / sum;
      UNROLLED for (int i = 0; i < LENGTH; ++i) {
        x.at[i][lane] = LOG ? x.at[i][lane] - norm : x.at[i][lane] * norm;
      }
    }
    x.Write(outputs + first);
  });
}
#endif
