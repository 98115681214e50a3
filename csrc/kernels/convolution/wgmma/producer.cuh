// Brings a tile from global into shared memory, through a program.
#pragma once

#include "kernels/convolution/wgmma/channels.cuh"
#include "kernels/convolution/wgmma/pipeline.cuh"
#include "kernels/convolution/wgmma/range.cuh"

// These turn some neighbouring channels into words that the tensor cores take, or into zeros.
template <int kChannels>
struct ToHalves {
  using Operand = Half;
  static constexpr int kCount = kChannels;
  Range& range;
  float scale;

  void operator()(const float* values, bool exists, uint32 (&words)[kCount / 2]) const {
    UNROLLED for (int i = 0; i < kCount / 2; ++i) {
      if constexpr (kIsF32) {
        // Products cost less than selections. A zero times an infinity makes the range unfit.
        const float weight = exists, by = weight * scale;
        range.Add(values[2 * i], weight), range.Add(values[2 * i + 1], weight);
        words[i] = Pair(Half(), values[2 * i] * by, values[2 * i + 1] * by);
      } else {
        words[i] = Kept(Pair(Half(), values[2 * i], values[2 * i + 1]), exists);
      }
    }
  }

  uint32 Kept(uint32 pair, bool exists) const {
    pair = exists ? pair : 0;
    range.AddPair(pair);
    return pair;
  }
};

// A thread's channels are one load's worth, so that a warp's loads leave no gaps. They are few if
// the program holds operands for each.
template <typename Program>
using HalvesFor = ToHalves<CHANNELS_LAST && (kIsF32 || Program::kInputs > 1 + Program::kFullOperands) ? 4 : 8>;

struct ToTf32 {
  using Operand = float;
  static constexpr int kCount = 4;

  void operator()(const float* values, bool exists, uint32 (&words)[4]) const {
    UNROLLED for (int i = 0; i < 4; ++i)
      words[i] = RoundToTf32(__float_as_uint(Number(Element(values[i])))) & -uint32(exists);
  }
};

// Where the rows of a tile come from. kThreads threads work that out once, ahead of time.
template <int kThreads, int kRows>
struct alignas(16) RowOffsets {
  int at[kRows];

  template <typename OffsetOf>
  void Locate(int thread, OffsetOf offset_of, int rows = kRows) {
#pragma unroll 1
    for (int row = Opaque(thread); row < rows; row += kThreads) at[row] = offset_of(row);
  }

  template <typename Of, int kCount, typename Program>
  void Prefetch(int thread, const Element* tensor, const Program& program, int channel) const {
#pragma unroll 1
    for (int row = Opaque(thread); row < kRows && PF; row += kThreads) {
      PrefetchChannels<Of, kCount>(tensor, at[row], channel);
      PrefetchOperands<Of, kCount>(program, at[row], channel);
    }
  }
};

// Deals kMatrices matrices, whose channels follow each other, to kThreads threads. Each keeps to
// one vector of channels, and takes some rows a round. Neighbours get neighbours in global memory.
template <int kThreads, int kMatrices, typename Convert>
struct Producer {
  static constexpr int kCount = Convert::kCount, kOperandBytes = sizeof(typename Convert::Operand);
  static constexpr int kRowVectors = kRowBytes / kOperandBytes / kCount;
  static constexpr int kVectors = kMatrices * kRowVectors, kGroups = kThreads / kVectors;
  const int thread, vector, group;

  explicit Producer(int own)
      : thread(Opaque(own)), vector(CHANNELS_LAST ? uint32(thread) % kVectors : uint32(thread) / kGroups),
        group(CHANNELS_LAST ? uint32(thread) / kVectors : uint32(thread) % kGroups) {}

  static int Thread(int vector, int group) {
    return CHANNELS_LAST ? group * kVectors + vector : vector * kGroups + group;
  }

  // Fills kRows rows of each matrix at `to` with the channels from `first`. What is absent becomes
  // zero. Loads in flight may take kRegisters. It calls meanwhile() once the first are under way
  // and before it stores anything, and add(outputs, exists) for each vector.
  template <typename Of, int kRows, int kRegisters, typename Program, typename Meanwhile,
            typename Add>
  void Fill(uint32 to, const Element* __restrict__ tensor, const Program& program, int first,
            int first_slot, const int* offsets, Convert convert, Meanwhile meanwhile, Add add) const {
    constexpr int kWords = CHANNELS_LAST ? kCount * sizeof(Element) / 4 : kCount;
    constexpr int kRoom = kRegisters - kCount * (Program::kInputs - 1 - Program::kFullOperands + Program::kSums);
    constexpr int kHeld = Greater(kRoom / (kWords * (1 + Program::kFullOperands)), 2);
#ifndef DEPTH
#define DEPTH 2
#endif
    constexpr int kTurns = kHeld >= 8 * DEPTH ? 8 : kHeld >= 4 * DEPTH ? 4 : kHeld >= 2 * DEPTH ? 2 : 1;
    constexpr int kRoundRows = kGroups * kTurns, kRounds = CeilDiv(kRows, kRoundRows);
    // While one round is converted, the loads of the next are in flight.
    constexpr int kDepth = Lesser(Lesser(kHeld / kTurns, DEPTH > 1 ? 4 : 1), kRounds);
    constexpr int kRowStep = CHANNELS_LAST ? 1 : kGroups;
    static_assert(kRows % kTurns == 0);

    const bool is_idle = kThreads % kVectors && (group >= kGroups || vector >= kVectors);
    const bool is_channel =
        Of::kChannels % (kVectors * kCount) == 0 || first + vector * kCount < Of::kChannels;
    const int channel = is_channel && !is_idle ? first + vector * kCount : 0;
    const int first_row = is_idle ? kRows : group * (CHANNELS_LAST ? kTurns : 1);
    const int byte = vector % kRowVectors * kCount * kOperandBytes;
    to += vector / kRowVectors * kRows * kRowBytes;
    Operands<Program, kCount> operands{};
    LoadOperands<kChannel, Of>(program, 0, channel, operands);
    int end = kRows;

    struct Round {
      Stored<Of, kCount, Element> stored[kTurns];
      StoredOperands<Of, kCount, Program> full[kTurns];
    };
    // Cheaper to read twice than to keep.
    const auto offsets_from = [&](int row, int (&own)[kTurns]) {
      constexpr int kStep = CHANNELS_LAST ? Gcd(kTurns, 4) : 1;
      UNROLLED for (int t = 0; t < kTurns; t += kStep) {
        const bool is_row = CHANNELS_LAST || row + t * kRowStep < end;
        const auto pack = Load<kStep>(offsets + (is_row ? row + t * kRowStep : 0));
        UNROLLED for (int i = 0; i < kStep; ++i)
          own[t + i] = is_row ? pack[i] : kAbsent;
      }
    };
    const auto load = [&](Round& round, int row) {
      if (row >= end) return;
      int own[kTurns];
      offsets_from(row, own);
      UNROLLED for (int t = 0; t < kTurns; ++t) {
        round.stored[t].Load(tensor, own[t], channel);
        round.full[t].Load(program, own[t], channel);
      }
    };
    const auto store = [&](Round& round, int row) {
      if (row >= end) return;
      int own[kTurns];
      offsets_from(row, own);
      const uint32 start = to + row * kRowBytes + (byte ^ row % kAtomRows * 16);
      UNROLLED for (int t = 0; t < kTurns; ++t) {
        const bool exists = is_channel & (own[t] != kAbsent);
        float values[kCount];
        round.stored[t].Widen(values);
        round.full[t].Widen(program, operands);
        const Outputs<Program, kCount> outputs(operands, values);
        add(outputs, exists);
        uint32 words[kCount * kOperandBytes / 4];
        if constexpr (Program::kIsIdentity && kWords == 4 && kCount == 8) {
          UNROLLED for (int i = 0; i < 4; ++i)
            words[i] = convert.Kept(round.stored[t].packs[0][i], exists);
        } else {
          convert(outputs.at[0], exists, words);
        }
        if (CHANNELS_LAST) {
          StoreShared((start ^ t * 16) + t * kRowBytes, words);
        } else if (row + t * kRowStep < end) {
          StoreShared(Swizzled(to + (row + t * kRowStep) * kRowBytes, byte / 16), words);
        }
      }
    };

    // With operands for each sample, the rows of each are taken apart.
#pragma unroll 1
    for (int begin = 0; begin < kRows; begin = end) {
      if constexpr (Program::kSampleOperands > 0) {
        const int sample = uint32(first_slot + begin) / kSampleSlots;
        if (sample < BATCH - 1) end = min((sample + 1) * kSampleSlots - first_slot, kRows); else end = kRows;
        LoadOperands<kSample, Of>(program, min(sample, BATCH - 1), channel, operands);
      }
      Round rounds[kDepth] = {};
      UNROLLED for (int i = 0; i < kDepth; ++i)
        load(rounds[i], begin + first_row + i * kRoundRows);
      if (begin == 0) meanwhile();
#pragma unroll 1
      for (int row = begin; row < end; row += kDepth * kRoundRows) {
        UNROLLED for (int i = 0; i < kDepth; ++i) {
          store(rounds[i], row + first_row + i * kRoundRows);
          if (kRounds > kDepth) load(rounds[i], row + first_row + (i + kDepth) * kRoundRows);
        }
      }
    }
  }
};

struct Nothing {
  template <typename... Any>
  void operator()(const Any&...) const {}
};
