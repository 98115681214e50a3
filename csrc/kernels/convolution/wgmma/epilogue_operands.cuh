// Copies the epilogue's full-size operands into shared memory, well before they are needed. Each
// warp has its own stages, of 32 slots by its 16 channels.
#pragma once

#include "kernels/convolution/wgmma/gather.cuh"

struct StagedOperands {
  static constexpr int kChannels = 16,
                       kStageBytes = kOperandStageSlots * kChannels * EPILOGUE_BYTES;
  static constexpr int kStages = Greater(OPERAND_STAGES, 1), kStart = kLayout.operands;
  static constexpr int kThreadSlots = kOperandStageSlots / 4;

  int first_slot, phase, first_channel;

  // Of the tile's `part`th 32 slots.
  void Start(const Epilogue& epilogue, int part) const {
    if (part < COLUMNS / kOperandStageSlots) {
      const int lane = threadIdx.x % 32;
      const int located =
          ResultOffset<Results>(first_slot + part * kOperandStageSlots + lane, phase);
      ForOperands(epilogue, part, [&](int, const auto* tensor, char* to) {
        constexpr int kBytes = sizeof(*tensor),
                      kLanes = Greater(kBytes, 2);  // So many share a slot.
        const int own = lane % kLanes * (kChannels / kLanes), channel = first_channel + own;
        UNROLLED for (int i = 0; i < kLanes; ++i) {
          const int slot = (i * 32 + lane) / kLanes, offset = __shfl_sync(~0u, located, slot);
          CopyAsync<kChannels / kLanes * kBytes>(
              to + Place<kBytes>(slot, own), tensor + (offset + channel),
              (offset != kAbsent) & (channel < Results::kChannels));
        }
      });
    }
    CommitCopies();
  }

  // Gives a thread those of its slots, and starts to fill the stage again.
  void Take(const Epilogue& epilogue, int part, StoredOperands<Results, 2, Epilogue>* to) const {
    WaitForCopies<kStages - 1>();
    __syncwarp();
    ForOperands(epilogue, part, [&](int place, const auto* tensor, const char* from) {
      UNROLLED for (int i = 0; i < kThreadSlots; ++i) {
        const int at =
            Place<sizeof(*tensor)>(threadIdx.x % 4 * 2 + i % 2, threadIdx.x % 32 / 4 * 2);
        ReadInto(to[i].at[place].As(tensor).packs[0],
                 from + at + i / 2 * 8 * kChannels * sizeof(*tensor));
      }
    });
    __syncwarp();
    Start(epilogue, part + kStages);
  }

 private:
  // The four slots that a warp reads at once lie in different banks.
  template <int kBytes>
  static int Place(uint32 slot, int channel) {
    const int row = slot / 8 * 8 + slot % 2 * 4 + slot % 8 / 2;
    return (row * kChannels + (kBytes == 4 ? channel ^ slot / 4 % 2 * 8 : channel)) * kBytes;
  }

  template <typename Visit>
  static void ForOperands(const Epilogue& epilogue, uint32 part, Visit visit) {
    char* at = SwizzledSharedMemory() + kStart +
               (threadIdx.x / 32 * kStages + part % kStages) * kStageBytes;
    epilogue.ForOperands([&](auto port, const auto* tensor) {
      if constexpr (decltype(port)::extent == kFull && OPERAND_STAGES > 0) {
        visit(port.place, tensor, at);
        at += kOperandStageSlots * kChannels * sizeof(*tensor);
      }
    });
  }
};
