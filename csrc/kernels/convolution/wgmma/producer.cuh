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
using HalvesFor =
    ToHalves<CHANNELS_LAST && (kIsF32 || Program::kInputs > 1 + Program::kFullOperands) ? 4 : 8>;

struct ToTf32 {
  using Operand = float;
  static constexpr int kCount = 4;

  void operator()(const float* values, bool exists, uint32 (&words)[4]) const {
    UNROLLED for (int i = 0; i < 4; ++i)
      words[i] = RoundToTf32(__float_as_uint(Number(Element(values[i])))) & -uint32(exists);
  }
};

struct Nothing {
  template <typename... Any>
  void operator()(const Any&...) const {}
};

// One thread's part in filling kMatrices matrices of kRows rows, whose channels follow each other.
// It keeps to one vector of channels. Neighbouring threads get neighbours in global memory.
template <int kThreads, int kMatrices, int kRows, typename Of, typename Program, typename Convert>
struct Producer {
  static constexpr int kCount = Convert::kCount, kOperandBytes = sizeof(typename Convert::Operand);
  static constexpr int kRowVectors = kRowBytes / kOperandBytes / kCount;
  static constexpr int kVectors = kMatrices * kRowVectors, kGroups = kThreads / kVectors;
  static constexpr int kWords = CHANNELS_LAST ? kCount * sizeof(Element) / 4 : kCount;
  static_assert(kThreads % kVectors == 0);

  // A vector of the tensor, and the program's full-size operands for it.
  struct Loaded {
    Stored<Of, kCount, Element> stored;
    StoredOperands<Of, kCount, Program> full;
  };

  const Element* const __restrict__ tensor;
  const Program program;
  const uint32 thread;
  const int vector = CHANNELS_LAST ? thread % kVectors : thread / kGroups;
  const int group = CHANNELS_LAST ? thread / kVectors : thread % kGroups;
  bool is_channel;
  int channel;
  SmallOperands<Of, kCount, Program> small;

  // The matrices start at channel `first`.
  Producer(const Element* tensor, const Program& program, int first, int thread)
      : tensor(tensor), program(program), thread(Opaque(thread)) {
    is_channel =
        Of::kChannels % (kVectors * kCount) == 0 || first + vector * kCount < Of::kChannels;
    channel = is_channel ? first + vector * kCount : 0;
  }

  static int Thread(int vector, int group) {
    return CHANNELS_LAST ? group * kVectors + vector : vector * kGroups + group;
  }

  // Where its vector lies in matrices at `to`, for the `i`th of an aligned run of rows from `row`.
  uint32 Place(uint32 to, int row, int i) const {
    const int byte = vector % kRowVectors * kCount * kOperandBytes;
    const uint32 first = to + (vector / kRowVectors * kRows + row) * kRowBytes +
                         (byte ^ row % uint32(kAtomRows) * 16);
    return (first ^ i * 16) + i * kRowBytes;
  }

  // Runs the program, and stores the result or zeros. It also calls add(outputs, exists).
  template <typename Add>
  void Put(uint32 place, Loaded& loaded, bool exists, const Convert& convert, Add add) {
    float values[kCount];
    loaded.stored.Widen(values);
    loaded.full.Widen(program, small.operands);
    const Outputs<Program, kCount> outputs(small.operands, values);
    add(outputs, exists);
    uint32 words[kCount * kOperandBytes / 4];
    if constexpr (Program::kIsIdentity && kWords == 4 && kCount == 8) {
      UNROLLED for (int i = 0; i < 4; ++i)
        words[i] = convert.Kept(loaded.stored.packs[0][i], exists);
    } else {
      convert(outputs.at[0], exists, words);
    }
    StoreShared(place, words);
  }

  // Calls visit(begin, end) for the rows that share their operands, which it has loaded.
  template <typename Visit>
  void ForSamples(int first_slot, Visit visit) {
#pragma unroll 1
    for (int begin = 0, end = kRows; begin < kRows; begin = end) {
      small.LoadFor(program, first_slot + begin, channel);
      if (Program::kSampleOperands) end = min(small.end - first_slot, kRows);
      visit(begin, end);
    }
  }

  // `offsets` locate the rows. Loads in flight may take kRegisters. It calls meanwhile() once the
  // first are under way, and before it stores anything.
  template <int kRegisters, typename Meanwhile, typename Add>
  void Fill(uint32 to, int first_slot, const int* offsets, Convert convert, Meanwhile meanwhile,
            Add add) {
    constexpr int kRoom = kRegisters - Lesser(Greater(Program::kSteps - 3, 0) * 6, 24) -
                          kCount * (Program::kInputs - 1 - Program::kFullOperands + Program::kSums);
    constexpr int kMost = Lesser(Greater(kRoom / (kWords * (1 + Program::kFullOperands)), 2), 16);
    // ptxas tracks all these loads by one counter, so none can stay in flight from round to round.
    constexpr int kRun = CHANNELS_LAST ? kMost >= 12 ? 4 : 2 : 1,
                  kAllRuns = CeilDiv(kRows, kRun * kGroups);
    constexpr int kRuns = CeilDiv(kAllRuns, CeilDiv(kAllRuns, kMost / kRun));
    ForSamples(first_slot, [&](int begin, int end) {
#pragma unroll 1
      for (int start = begin; start < end; start += kRuns * kRun * kGroups) {
        // A run is some neighbouring rows. Its offsets are cheaper to read twice than to keep.
        const auto for_runs = [&](auto visit) {
          UNROLLED for (int run = 0; run < kRuns; ++run) {
            const int row = start + (run * kGroups + group) * kRun;
            if (row >= end) break;
            const auto own = Load<kRun>(offsets + row);
            UNROLLED for (int i = 0; i < kRun; ++i)
              visit(run * kRun + i, row, i, own[i]);
          }
        };
        Loaded loaded[kRuns * kRun] = {};
        for_runs([&](int n, int, int, int offset) {
          loaded[n].stored.Load(tensor, offset, channel);
          loaded[n].full.Load(program, offset, channel);
        });
        if (start == 0) meanwhile();
        for_runs([&](int n, int row, int i, int offset) {
          Put(Place(to, row, i), loaded[n], is_channel & (offset != kAbsent), convert, add);
        });
      }
    });
  }

  // The same for what needs no converting, by copies that take no registers.
  void Copy(uint32 to, const int* offsets) const {
    constexpr int kRun = 4;
    char* const shared = SwizzledSharedMemory() - SharedAddress(SwizzledSharedMemory());
    UNROLLED for (int run = 0; run < CeilDiv(kRows, kRun * kGroups); ++run) {
      const int row = (run * kGroups + group) * kRun;
      if (row >= kRows) break;
      const auto own = Load<kRun>(offsets + row);
      UNROLLED for (int i = 0; i < kRun; ++i) {
        CopyAsync<16>(shared + Place(to, row, i), tensor + (own[i] + channel),
                      is_channel & (own[i] != kAbsent));
      }
    }
    CommitCopies();
  }
};
