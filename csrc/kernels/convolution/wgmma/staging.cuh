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

  // A run is some neighbouring rows, which are of one sample.
  static constexpr int kRun = Program::kSteps > 12 ? 1 : 2, kRunRows = kRun * kGroups;
  static constexpr int kRuns = CeilDiv(kRows, kRunRows);

  // Starts to copy a first tile.
  void Stage(char* staged, const int* offsets) const {
#pragma unroll 1
    for (int run = 0; run < kRuns && FirstRow(run) < kRows; ++run)
      Copy(staged, run, Load<kRun>(offsets + FirstRow(run)));
    CommitCopies();
  }

  // Converts the tile that has arrived, and starts to copy the one that `next` locates. All threads
  // call before(run).
  template <typename Before, typename Add>
  void Fill(uint32 to, char* staged, int first_slot, const int* offsets, const int* next,
            Convert convert, Before before, Add add) {
    constexpr int kUnroll = Base::kOperandBytes == 2 ? kRuns : 1;
    if (!Program::kSampleOperands) this->small.LoadFor(this->program, 0, this->channel);
#pragma unroll kUnroll
    for (int run = 0; run < kRuns; ++run) {
      before(run);
      const int row = FirstRow(run);
      if ((run + 1) * kRunRows > kRows && row >= kRows) break;
      if (Program::kSampleOperands)
        this->small.LoadFor(this->program, first_slot + row, this->channel);
      const auto own = Load<kRun>(offsets + row), later = Load<kRun>(next + row);
      Loaded loaded[kRun];
      UNROLLED for (int i = 0; i < kRun; ++i)
        ForPacks(staged, run, i, loaded[i],
                 [](auto& pack, const char* at, const void*, int) { ReadInto(pack, at); });
      UNROLLED for (int i = 0; i < kRun; ++i) {
        const uint32 place = kRunRows % kAtomRows
                                 ? this->Place(to, row, i)
                                 : this->Place(to, FirstRow(0), i) + run * kRunRows * kRowBytes;
        // What is absent has been staged as zeros.
        this->Put(place, loaded[i], Program::kIsBare || this->is_channel & (own[i] != kAbsent),
                  convert, add);
      }
      Copy(staged, run, later);
    }
    CommitCopies();
  }

 private:
  int FirstRow(int run) const { return run * kRunRows + this->group * kRun; }

  // Calls visit(pack, where it is staged, tensor, channel) for each access of a run's `i`th row.
  template <typename Visit>
  void ForPacks(char* staged, int run, int i, Loaded& loaded, Visit visit) const {
    const int first = FirstRow(0) * kVectors + this->vector,
              ahead = (run * kRunRows + i) * kVectors;
    const auto of_tensor = [&](auto& stored, const auto* tensor) {
      UNROLLED for (int c = 0; c < kCount; c += stored.kAccess) {
        auto& pack = stored.packs[c / stored.kAccess];
        visit(pack, staged + first * sizeof(pack) + ahead * sizeof(pack), tensor,
              this->channel + c);
        staged += kRows * kVectors * sizeof(pack);
      }
    };
    of_tensor(loaded.stored, this->tensor);
    loaded.full.ForEach(this->program, of_tensor);
  }

  void Copy(char* staged, int run, const Pack<int, kRun>& offsets) const {
    UNROLLED for (int i = 0; i < kRun; ++i) {
      Loaded unused;
      ForPacks(staged, run, i, unused, [&](auto& pack, char* at, const auto* tensor, int channel) {
        CopyAsync<sizeof(pack)>(at, tensor + (offsets[i] + channel),
                                this->is_channel & (offsets[i] != kAbsent));
      });
    }
  }
};
