// Moves some neighbouring channels of one position, and a program's operands for them.
#pragma once

#include "kernels/common/pointwise.cuh"
#include "kernels/convolution/wgmma/slots.cuh"

// As they are stored. An absent position gets the first one's, so that no load needs a branch.
template <typename Of, int kCount, typename T>
struct Stored {
  static constexpr int kAccess = CHANNELS_LAST ? Gcd(kCount, 16 / sizeof(T)) : 1;
  // Narrow elements stay in words, since taking them apart would wait for the load.
  static constexpr int kPacked = sizeof(T) < 4 && kAccess * sizeof(T) >= 4 ? 4 / sizeof(T) : 1;
  using Word = typename Choose<(kPacked > 1), uint32, T>::Type;
  static constexpr int kWords = kAccess / kPacked;

  Pack<Word, kWords> packs[kCount / kAccess];

  void Load(const T* tensor, int offset, int channel) {
    tensor += max(offset + channel * Of::kChannelStride, channel * Of::kChannelStride);
    UNROLLED for (int i = 0; i < kCount; i += kAccess) {
      const T* from = tensor + i * Of::kChannelStride;
      packs[i / kAccess] = ::Load<kWords>(reinterpret_cast<const Word*>(from));
    }
  }

  void Widen(float* to) const {
    UNROLLED for (int i = 0; i < kCount; i += kPacked) {
      const Word word = packs[i / kAccess][i % kAccess / kPacked];
      if constexpr (kPacked == 4) {
        UNROLLED for (int byte = 0; byte < 4; ++byte)
          to[i + byte] = word >> 8 * byte & 0xff;
      } else if constexpr (kPacked == 2) {
        Unpair(T(), word, to[i], to[i + 1]);
      } else {
        to[i] = word;
      }
    }
  }
};

// A program's full-size operands, likewise.
template <typename Of, int kCount, typename Program>
struct StoredOperands {
  // An operand uses the part that has its type, and the compiler drops the others.
  template <typename... Types>
  struct Any : Stored<Of, kCount, Types>... {
    template <typename T>
    Stored<Of, kCount, T>& As(const T*) {
      return *this;
    }
  };
  Any<float16, bfloat16, float32, float64, uint8> at[Program::kInputs];

  template <typename Visit>
  void ForEach(const Program& program, Visit visit) {
    program.ForOperands([&](auto port, const auto* tensor) {
      if constexpr (decltype(port)::extent == kFull) visit(at[port.place].As(tensor), tensor);
    });
  }

  void Load(const Program& program, int offset, int channel) {
    ForEach(program,
            [&](auto& stored, const auto* tensor) { stored.Load(tensor, offset, channel); });
  }

  void Widen(const Program& program, Operands<Program, kCount>& to) {
    program.ForOperands([&](auto port, const auto* tensor) {
      if constexpr (decltype(port)::extent == kFull)
        at[port.place].As(tensor).Widen(to.at[port.place]);
    });
  }
};

template <typename Of, typename T>
void StorePair(T* tensor, int offset, int channel, const float* pair) {
  tensor += offset + channel * Of::kChannelStride;
  if constexpr (CHANNELS_LAST && sizeof(T) == 2) {
    *reinterpret_cast<uint32*>(tensor) = Pair(T(), pair[0], pair[1]);
  } else if constexpr (CHANNELS_LAST) {
    Store<2>(tensor, pair);
  } else {
    tensor[0] = T(pair[0]), tensor[Of::kChannelStride] = T(pair[1]);
  }
}

// Loads the operands for each channel, or for each sample and channel. They serve many positions.
template <Extent kExtent, typename Of, typename Program, int kCount>
void LoadOperands(const Program& program, int sample, int channel, Operands<Program, kCount>& to) {
  program.ForOperands([&](auto port, const auto* tensor) {
    if constexpr (decltype(port)::extent == kExtent) {
      LoadNumbers<kCount>(tensor + sample * Of::kChannels + channel, true, to.at[port.place]);
    }
  });
}
