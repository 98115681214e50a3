// Moves some neighbouring channels of one position, and a program's operands for them.
#pragma once

#include "kernels/common/hopper.cuh"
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

template <typename T>
void ReadInto(T& to, const char* from) {
  to = *reinterpret_cast<const T*>(from);
}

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
void StorePair(bool exists, T* tensor, int offset, int channel, const float* pair) {
  if constexpr (CHANNELS_LAST && sizeof(T) == 2) {
    StoreIf(exists, Opaque(tensor + channel) + offset, Pair(T(), pair[0], pair[1]));
  } else if constexpr (CHANNELS_LAST && sizeof(T) == 4) {
    StoreIf(exists, Opaque(tensor + channel) + offset, pair[0], pair[1]);
  } else if (exists) {
    tensor += offset + channel * Of::kChannelStride;
    tensor[0] = T(pair[0]), tensor[Of::kChannelStride] = T(pair[1]);
  }
}

// A program's operands for each channel, and for each sample and channel. They serve many slots.
template <typename Of, int kCount, typename Program>
struct SmallOperands {
  Operands<Program, kCount> operands{};
  int begin = 0, end = 0;  // Of those slots.

  void LoadFor(const Program& program, int slot, int channel) {
    if (Program::kInputs == 1 + Program::kFullOperands ||
        (slot < end && (!Program::kSampleOperands || slot >= begin)))
      return;
    const int sample =
        Program::kSampleOperands ? min(int(uint32(slot) / kSampleSlots), BATCH - 1) : BATCH - 1;
    program.ForOperands([&](auto port, const auto* tensor) {
      if constexpr (decltype(port)::extent != kFull) {
        LoadNumbers<kCount>(tensor + (port.extent == kSample) * sample * Of::kChannels + channel,
                            true, operands.at[port.place]);
      }
    });
    begin = sample * kSampleSlots;
    end = sample < BATCH - 1 ? (sample + 1) * kSampleSlots : 0x7fffffff;
  }
};
