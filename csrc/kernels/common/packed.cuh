#pragma once

#include "kernels/common/prelude.cuh"

// kCount neighbouring elements, as the words that a load or a store moves.
template <int kCount>
struct Packed {
  static constexpr bool kPairs = sizeof(Element) == 2 && kCount > 1;
  using Word = typename Choose<kPairs, uint32, Element>::Type;
  static constexpr int kWords = kPairs ? kCount / 2 : kCount;

  static void Load(const Element* __restrict__ from, bool inside, Number* values) {
    if constexpr (sizeof(Element) == 2 && kCount == 1) {
      // Widening the load itself saves an instruction.
      Number unused;
      return Unpair(Element(), inside ? uint32(*reinterpret_cast<const uint16*>(from)) : 0u,
                    *values, unused);
    }
    Pack<Word, kWords> words{};
    if (inside) words = ::Load<kWords>(reinterpret_cast<const Word*>(from));
    UNROLLED for (int i = 0; i < kWords; ++i) {
      if constexpr (kPairs) {
        Unpair(Element(), words[i], values[2 * i], values[2 * i + 1]);
      } else {
        values[i] = words[i];
      }
    }
  }

  static void Store(Element* __restrict__ to, bool inside, const Number* values) {
    Pack<Word, kWords> words;
    UNROLLED for (int i = 0; i < kWords; ++i) {
      if constexpr (kPairs) {
        words[i] = Pair(Element(), values[2 * i], values[2 * i + 1]);
      } else {
        words[i] = values[i];
      }
    }
    if (inside) *reinterpret_cast<Pack<Word, kWords>*>(to) = words;
  }
};

// Moves kCount elements, in accesses of at most 16 bytes.
template <int kCount, typename T>
void LoadNumbers(const T* from, bool exists, Number* to) {
  constexpr int kStep = Gcd(kCount, 16 / sizeof(T));
  UNROLLED for (int i = 0; i < kCount; i += kStep) {
    Pack<T, kStep> pack{};
    if (exists) pack = Load<kStep>(from + i);
    UNROLLED for (int lane = 0; lane < kStep; ++lane)
      to[i + lane] = pack[lane];
  }
}

template <int kCount>
void LoadNumbers(const Element* from, bool exists, Number* to) {
  constexpr int kStep = Gcd(kCount, 16 / sizeof(Element));
  UNROLLED for (int i = 0; i < kCount; i += kStep)
    Packed<kStep>::Load(from + i, exists, to + i);
}

template <int kCount, typename T>
void StoreNumbers(T* to, const Number* from) {
  constexpr int kStep = Gcd(kCount, 16 / sizeof(T));
  UNROLLED for (int i = 0; i < kCount; i += kStep)
    Store<kStep>(to + i, from + i);
}
