// A producer whose loads wait in shared memory, so that a whole tile's can be in flight.
//
// Each thread copies its own vectors, so no barrier lies between a copy and its use. Once it has
// read one, it starts to copy the next tile's to the same place.
#pragma once

#include "kernels/convolution/wgmma/producer.cuh"

template <int kThreads, int kMatrices, int kRows, typename Of, typename Program, typename Convert>
struct StagingProducer : Producer<kThreads, kMatrices, kRows, Of, Program, Convert> {
  using Base = Producer<kThreads, kMatrices, kRows, Of, Program, Convert>;
  using Base::Base, Base::kCount, Base::kGroups, Base::kVectors, typename Base::Loaded;

  // Starts to copy a first tile.
  void Stage(char* staged, const int* offsets) const {
#pragma unroll 1
    for (int row = this->group; row < kRows; row += kGroups) Copy(staged, row, 0, offsets[row]);
    CommitCopies();
  }

  // Converts the tile that has arrived, and starts to copy the one that `next` locates.
  template <typename Add>
  void Fill(uint32 to, char* staged, int first_slot, const int* offsets, const int* next,
            Convert convert, Add add) {
#ifndef TURNS
#define TURNS 3
#endif
    constexpr int kTurns = Program::kSteps > 12 ? 1 : Lesser(TURNS, kRows / kGroups);
    this->ForSamples(first_slot, [&](int begin, int end) {
      int row = this->group;
      if (Program::kSampleOperands) row += (begin + kGroups - 1 - row) / uint32(kGroups) * kGroups;
#pragma unroll 1
      for (; kTurns > 1 && row + (kTurns - 1) * kGroups < end; row += kTurns * kGroups) {
        Take<kTurns>(to, staged, row, offsets, next, convert, add);
      }
#pragma unroll 1
      for (; row < end; row += kGroups) Take<1>(to, staged, row, offsets, next, convert, add);
    });
    CommitCopies();
  }

 private:
  // Calls visit(pack, where it is staged, tensor, channel) for each access of a row, `turn`s on.
  template <typename Visit>
  void ForPacks(char* staged, int row, int turn, Loaded& loaded, Visit visit) const {
    const int index = CHANNELS_LAST ? row * kVectors + this->vector : this->vector * kRows + row;
    const int ahead = turn * (CHANNELS_LAST ? kThreads : kGroups);
    const auto of_tensor = [&](auto& stored, const auto* tensor) {
      UNROLLED for (int i = 0; i < kCount; i += stored.kAccess) {
        auto& pack = stored.packs[i / stored.kAccess];
        visit(pack, staged + index * sizeof(pack) + ahead * sizeof(pack), tensor,
              this->channel + i);
        staged += kRows * kVectors * sizeof(pack);
      }
    };
    of_tensor(loaded.stored, this->tensor);
    loaded.full.ForEach(this->program, of_tensor);
  }

  void Copy(char* staged, int row, int turn, int offset) const {
    Loaded unused;
    ForPacks(staged, row, turn, unused, [&](auto& pack, char* at, const auto* tensor, int channel) {
      CopyAsync<sizeof(pack)>(at, tensor + (offset + channel * Of::kChannelStride),
                              this->is_channel & (offset != kAbsent));
    });
  }

  template <int kTurns, typename Add>
  void Take(uint32 to, char* staged, int row, const int* offsets, const int* next,
            const Convert& convert, Add add) {
    Loaded loaded[kTurns];
    int own[kTurns], later[kTurns];
    UNROLLED for (int t = 0; t < kTurns; ++t) {
      ForPacks(staged, row, t, loaded[t],
               [](auto& pack, const char* at, const void*, int) { Read(at, pack); });
      own[t] = offsets[row + t * kGroups], later[t] = next[row + t * kGroups];
    }
    UNROLLED for (int t = 0; t < kTurns; ++t) {
      const uint32 place = kGroups % kAtomRows ? this->Place(to, row + t * kGroups)
                                               : this->Place(to, row) + t * kGroups * kRowBytes;
      // What is absent has been staged as zeros.
      const bool exists = Program::kIsBare || this->is_channel & (own[t] != kAbsent);
      this->Put(place, loaded[t], exists, convert, add);
    }
    UNROLLED for (int t = 0; t < kTurns; ++t)
      Copy(staged, row, t, later[t]);
  }

  template <typename T>
  static void Read(const char* at, T& to) {
    to = *reinterpret_cast<const T*>(at);
  }
};
