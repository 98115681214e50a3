// A wide convolution on Hopper's warpgroup products, or going BACKWARD its input gradient.
//
// Result channels are a product's rows, and slots its columns. Seven warps bring in a tile's halo,
// one chunk of channels at a time, through the prologue. One thread has the copy engine bring the
// filter, one tap at a time. Two warpgroups take turns to multiply a halo, so that each runs its
// epilogue while the other multiplies.
//
// An f32 chunk is multiplied as f16 if its range fits. From the first that does not, the rest of
// the tile is multiplied as TF32.
#include "kernels/convolution/wgmma/epilogue.cuh"
#include "kernels/convolution/wgmma/filter.cuh"

constexpr int kConsumerWarps = 8, kProducerWarps = 7;
constexpr int kProducers = 32 * kProducerWarps, kHaloRows = kLayout.halo_rows;
constexpr int kConsumerRegisters = COLUMNS > 192 ? 168 : COLUMNS > 128 ? 152 : 128;
constexpr int kProducerRegisters = 256 - kConsumerRegisters,
              kLoadingRegisters = kProducerRegisters - 36;
constexpr int kTileSlots = kLayout.tile, kBlocks = kLayout.blocks, kItems = kLayout.tiles * kBlocks;

struct Control {
  Barriers<STAGES> halos;
  Barriers<FILTER_STAGES> filters;
  Barriers<1> turns;  // "Full" is the second warpgroup's turn, and "empty" the first's.
  RangeExchange<kProducerWarps, 1> exchange;
  int64 filter_stages[FILTER_STAGES];  // What each holds.
  int exponents[STAGES];               // By which each halo is scaled, or kInTf32.
};
static_assert(sizeof(Control) <= kControlBytes);

using HaloRing = Ring<STAGES, kLayout.stage_bytes>;
using FilterRing = Ring<FILTER_STAGES, kFilterStageBytes>;

// One phase of a tile, for one block of result channels.
struct Item {
  int first_slot, block, phase;

  // Calls visit(group, channel) for each halo. That says whether the halo was in TF32.
  template <typename Visit>
  void ForHalos(Visit visit) const {
#pragma unroll 1
    for (int index = 0; index < kTapGroups; ++index) {
      const TapGroup group(index);
      if (kPhases > 1 && group.phase != phase) continue;
#pragma unroll 1
      for (int channel = 0; channel < Sources::kChannels;) {
        channel += visit(group, channel) ? kChunkChannels / 2 : kChunkChannels;
      }
    }
  }
};

// Phases differ in their work, so one block takes all of a tile's.
template <typename Visit>
void ForItems(Visit visit) {
#pragma unroll 1
  for (int item = blockIdx.x; item < kItems; item += gridDim.x) {
#pragma unroll 1
    for (int phase = 0; phase < kPhases; ++phase) {
      visit(Item{item / kBlocks * kTileSlots, item % kBlocks, phase});
    }
  }
}

// The tap groups of the block's items, in their order, for those who must look ahead.
struct Cursor {
  int item = blockIdx.x, phase = 0, group = -1;

  int FirstSlot() const { return item / kBlocks * kTileSlots; }

  Cursor Next() const {
    Cursor next = *this;
    do {
      if (++next.group == kTapGroups) {
        next.group = 0;
        if (++next.phase == kPhases) next.phase = 0, next.item += gridDim.x;
      }
    } while (kPhases > 1 && TapGroup(next.group).phase != next.phase);
    return next;
  }
};

inline void ProduceHalos(Control& control, HaloRing ring, const Prologue& prologue,
                         const Element* __restrict__ source, const Range* filter_ranges) {
  constexpr int kOffsetsStart = kLayout.offsets;
  const auto offsets = reinterpret_cast<int (*)[kHaloRows]>(SwizzledSharedMemory() + kOffsetsStart);
  const int thread = threadIdx.x - 32 * kConsumerWarps;
  const auto locate = [&](const Cursor& at, int* to) {
    const TapGroup group(at.group);
#pragma unroll 1
    for (int row = Opaque(thread); row < kHaloRows; row += kProducers)
      to[row] = group.SourceOffset<Sources>(at.FirstSlot() + row);
  };
  int exponent = kFirstExponent, side = 0;
  bool is_tf32 = false;
  Cursor at = Cursor().Next();
  locate(at, offsets[0]);
#pragma unroll 1
  for (; at.item < kItems; side ^= 1) {
    const Cursor next = at.Next();
    Range of_filter;
    if (kIsF32 && thread < kBlockChannels)
      of_filter = filter_ranges[at.item % kBlocks * kBlockChannels + thread];
    SyncWarps<kProducers>();
#pragma unroll 1
    for (int channel = 0; channel < Sources::kChannels;) {
      const auto meanwhile = [&] {
        if (channel == 0) locate(next, offsets[side ^ 1]);
        ring.WaitUntilEmpty();
      };
      const auto fill = [&](auto convert) {
        Producer<kProducers, 1, kHaloRows, Sources, Prologue, decltype(convert)> producer(
            source, prologue, channel, thread);
        if constexpr (!kIsF32 && CHANNELS_LAST && Prologue::kIsBare) {
          meanwhile();
          producer.Copy(ring.Buffer(), offsets[side]);
          WaitForCopies<0>();
        } else {
          producer.template Fill<kLoadingRegisters>(ring.Buffer(), at.FirstSlot(), offsets[side],
                                                    convert, meanwhile, Nothing());
        }
      };
      // The range is known only afterwards, so a scale that no longer suits costs a second fill.
#pragma unroll 1
      while (!is_tf32) {
        Range range[1];
        fill(HalvesFor<Prologue>{range[0], PowerOfTwo(exponent)});
        if (!kIsF32) break;
        if (!of_filter.Fits(of_filter.Exponent(0))) range[0].Add(Lowest());
        if (!AnyOfWarps<kProducers>(!range[0].Fits(exponent))) break;
        control.exchange.Combine(range, thread / 32);
        is_tf32 = !range[0].Fits(range[0].Exponent(0));
        if (!is_tf32) exponent = range[0].Exponent(0);
      }
      if constexpr (kIsF32) {
        if (is_tf32) fill(ToTf32());
        if (thread == 0) control.exponents[ring.stage] = is_tf32 ? kInTf32 : exponent;
      }
      ring.Publish();
      channel += is_tf32 ? kChunkChannels / 2 : kChunkChannels;
    }
    is_tf32 &= next.item == at.item && next.phase == at.phase;
    at = next;
  }
}

// Each warpgroup has its own stages. One that already holds what is wanted needs no copy.
inline void CopyFilters(Control& control, HaloRing halos, FilterRing ring, const char* workspace) {
  for (int64& held : control.filter_stages) held = -1;
  ForItems([&](const Item& item) {
    item.ForHalos([&](const TapGroup& group, int channel) {
      if (kIsF32) halos.WaitUntilFull();
      const bool is_tf32 = kIsF32 && control.exponents[halos.stage] == kInTf32;
      if (kIsF32) Arrive(halos.Empty());
      halos.Advance();
#pragma unroll 1
      for (int warpgroup = 0; warpgroup < 2; ++warpgroup) {
        const int64 first =
            FilterStage(is_tf32, item.block * BLOCKS + warpgroup % BLOCKS, channel, 0);
        group.ForTaps([&](int h, int w) {
          const int64 wanted = first + group.Tap(h, w) * kFilterStageBytes;
          const bool is_held = BLOCKS == 1 && control.filter_stages[ring.stage] == wanted;
          if (BLOCKS == 1) control.filter_stages[ring.stage] = wanted;
          ring.WaitUntilEmpty();
          if (is_held) {
            Arrive(ring.Full());
          } else {
            BulkCopy(ring.Buffer(), workspace + wanted, kFilterStageBytes, ring.Full());
          }
          ring.Advance();
        });
      }
      return is_tf32;
    });
  });
}

// `halo` is the warpgroup's first slot. It arrives at `turn` once all its products are under way.
template <typename Operand, int kSteps>
void AddTaps(const TapGroup& group, uint32 halo, uint32 turn, FilterRing& filters, Sums& sums) {
  uint32 previous = 0;
  PinRegisters(sums);
  group.ForTaps([&](int h, int w) {
    const uint32 a = Descriptor(filters.Buffer());
    const uint32 b = Descriptor(halo + TapGroup::Shift(h, w) * kRowBytes);
    filters.WaitUntilFull();
    FenceWgmma();
    UNROLLED for (int step = 0; step < kSteps; ++step) {
      MultiplyBlocks<Operand, false, kSegments>(a + 2 * step, b + 2 * step,
                                                kSegmentSlots * kRowBytes, sums);
    }
    CommitWgmma();
    WaitForWgmma<1>();
    if (h || w) ArriveAsWarp(previous);
    previous = filters.Empty();
    filters.Advance();
  });
  ArriveAsWarp(turn);
  WaitForWgmma<0>();
  PinRegisters(sums);
  ArriveAsWarp(previous);
}

// A last chunk takes only the steps that hold channels.
template <typename Operand>
void AddHalo(const TapGroup& group, int channel, uint32 halo, uint32 turn, FilterRing& filters,
             Sums& sums) {
  constexpr int kStepChannels = 32 / sizeof(Operand);
  constexpr int kRest = Sources::kChannels % (4 * kStepChannels),
                kLastSteps = CeilDiv(kRest, kStepChannels);
  if (kLastSteps % 4 && channel + kRest == Sources::kChannels) {
    AddTaps<Operand, kLastSteps>(group, halo, turn, filters, sums);
  } else {
    AddTaps<Operand, 4>(group, halo, turn, filters, sums);
  }
}

inline void Consume(const Control& control, HaloRing halos, FilterRing filters, int warp,
                    const Epilogue& epilogue, Element* result, char* workspace) {
  const bool is_second = warp >= 4;
  const int own_slots = BLOCKS == 1 ? is_second * COLUMNS : 0;
  const int own_rows = BLOCKS == 1 ? 0 : is_second * kChunkChannels;
  Ring<1, 0> turns(0, control.turns);
  int held = kInTf32;  // The exponent of the halos that are in the sums.
  ForItems([&](const Item& item) {
    const int first_slot = item.first_slot + own_slots;
    const int first_channel = item.block * kBlockChannels + own_rows;
    const int channel = first_channel + warp % 4 * 16 + threadIdx.x % 32 / 4 * 2;
    int of_filter[2] = {};
    UNROLLED for (int c = 0; c < 2 && kIsF32; ++c)
      of_filter[c] =
          reinterpret_cast<const Range*>(workspace + kRangesStart)[channel + c].Exponent(0);
    Finisher finisher(epilogue, first_slot, item.phase, channel);
    Sums sums = {};
    const auto rescale = [&](int to) {
      UNROLLED for (int c = 0; c < 2; ++c) {
        const auto whole = [&](int of_halo) {
          return of_halo == kInTf32 ? 0 : of_halo + of_filter[c];
        };
        const float factor = PowerOfTwo(whole(to) - whole(held));
        UNROLLED for (int slot = 0; slot < COLUMNS / 4; ++slot)
          sums[SumIndex(slot, c)] *= factor;
      }
    };

    item.ForHalos([&](const TapGroup& group, int source_channel) {
      halos.WaitUntilFull();
      // Only the lane that releases the halo reads this. racecheck would not see the others wait,
      // because ptxas drops the __syncwarp of a warp that has not diverged.
      const int exponent =
          kIsF32 ? Uniform(threadIdx.x % 32 ? 0 : control.exponents[halos.stage]) : held;
      if (exponent != held) rescale(exponent), held = exponent;
      const bool is_tf32 = kIsF32 && exponent == kInTf32;
      const uint32 halo = halos.Buffer() + own_slots * kRowBytes;
      const uint32 turn = is_second ? turns.Empty() : turns.Full();
      filters.Skip(is_second ? group.Height() * group.Width() : 0);
      WaitForPhase(is_second ? turns.Full() : turns.Empty(), turns.parity ^ !is_second);
      turns.Advance();
      if (is_tf32) {
        AddHalo<float>(group, source_channel, halo, turn, filters, sums);
      } else {
        AddHalo<Half>(group, source_channel, halo, turn, filters, sums);
      }
      filters.Skip(is_second ? 0 : group.Height() * group.Width());
      ArriveAsWarp(halos.Empty());
      halos.Advance();
      return is_tf32;
    });
    if (kIsF32) rescale(kInTf32);
    finisher.Finish(sums, result, workspace);
  });
}

RESIDENT_KERNEL(1) wgmma(GATHER_PARAMETERS char* workspace) {
  Control& control = *reinterpret_cast<Control*>(SwizzledSharedMemory());
  const uint32 buffers = SharedAddress(&control) + kControlBytes;
  const FilterRing filters(buffers, control.filters);
  const HaloRing halos(buffers + FILTER_STAGES * kFilterStageBytes, control.halos);
  if (threadIdx.x == 0) {
    control.halos.Init(kProducerWarps, kConsumerWarps + kIsF32);  // And CopyFilters' thread.
    control.filters.Init(1, 4);
    control.turns.Init(4, 4);
    FenceAsyncProxy();
  }
  __syncthreads();

  const int warp = Uniform(threadIdx.x / 32);
  if (warp < kConsumerWarps) {
    if constexpr (kConsumerRegisters > 128) GrowRegisters<kConsumerRegisters>();
    Consume(control, halos, filters, warp, Epilogue{EPILOGUE_ARGUMENTS}, result, workspace);
  } else {
    if constexpr (kProducerRegisters < 128) ShrinkRegisters<kProducerRegisters>();
    if (warp < kConsumerWarps + kProducerWarps) {
      ProduceHalos(control, halos, Prologue{PROLOGUE_ARGUMENTS}, source,
                   reinterpret_cast<const Range*>(workspace + kRangesStart));
    } else if (threadIdx.x % 32 == 0) {
      CopyFilters(control, halos, filters, workspace);
    }
  }
}
