// Which positions of the tensors a slot stands for. layout.h has the terms.
#pragma once

#include "kernels/convolution/padding.cuh"
#include "kernels/convolution/wgmma/layout.h"

// Taps of the depth never share a halo, which would have to hold whole planes.
constexpr TapAxis AxisOf(int axis) {
  return TapAxis(BACKWARD, Pick(axis, IMAGE), Pick(axis, OUTPUT), Pick(axis, WINDOW),
                 Pick(axis, STRIDE), Pick(axis, DILATION), Pick(axis, LOW),
                 axis > 0 && Pick(axis, SHARES));
}

constexpr SlotLayout kSlots(AxisOf(0), AxisOf(1), AxisOf(2), BATCH, STRIP, PADDING_MODE == 0,
                            SAMPLE_STEP);
constexpr int kColumns = kSlots.columns, kSampleSlots = kSlots.sample, kAllSlots = kSlots.total;
constexpr int kTaps = Pick(0, WINDOW) * Pick(1, WINDOW) * Pick(2, WINDOW);
constexpr int kTapGroups = AxisOf(0).groups * AxisOf(1).groups * AxisOf(2).groups;
constexpr int kPhases = AxisOf(0).phases * AxisOf(1).phases * AxisOf(2).phases;
constexpr int kSourcePlane = AxisOf(0).sources * AxisOf(1).sources * AxisOf(2).sources;
constexpr int kResultPlane = AxisOf(0).results * AxisOf(1).results * AxisOf(2).results;

// The offset of a position's first channel, where there is none. It keeps an address aligned.
constexpr int kAbsent = -16;

// A tensor of kChannels channels, each with kPlane positions.
template <int kWidth, int kPlane>
struct Tensor {
  static constexpr int kChannels = kWidth, kSampleSize = kWidth * kPlane;
  static constexpr int kChannelStride = CHANNELS_LAST ? 1 : kPlane;

  static int Offset(int sample, int position) {
    return sample * kSampleSize + position * (CHANNELS_LAST ? kWidth : 1);
  }
};

struct Slot {
  int at[3], sample;
  bool exists, is_border;  // Of a strip. The position there is a member of the next one.

  explicit Slot(int slot) {
    constexpr int kStrips = kSlots.strips, kRows = kSlots.rows, kDepth = AxisOf(0).members;
    int rest = Take(slot, kSampleSlots);
    const int column = Take(rest, kColumns);
    at[1] = Take(rest, kRows);
    at[2] = Take(rest, kStrips) * STRIP + column;
    at[0] = rest, sample = slot;
    exists = (sample < BATCH) & (SAMPLE_STEP == 1 || rest < kDepth);
    is_border = kStrips > 1 && column >= STRIP;
  }
};

// The result that a slot gives in a phase.
template <typename Results>
int ResultOffset(int slot, int phase) {
  const Slot own(slot);
  bool exists = own.exists & !own.is_border;
  int position = 0, size = 1;
  UNROLLED for (int i = 2; i >= 0; --i) {
    const TapAxis axis = AxisOf(i);
    const int at = own.at[i] * axis.phases + Take(phase, axis.phases);
    exists &= at < axis.results;
    position += (exists ? at : 0) * size, size *= axis.results;
  }
  return exists ? Results::Offset(own.sample, position) : kAbsent;
}

struct TapGroup {
  int groups[3], origins[3], phase = 0;

  explicit TapGroup(int index) {
    UNROLLED for (int i = 2; i >= 0; --i)
      groups[i] = Take(index, AxisOf(i).groups);
    UNROLLED for (int i = 0; i < 3; ++i) {
      origins[i] = AxisOf(i).Origin(groups[i]);
      phase = phase * AxisOf(i).phases + AxisOf(i).Phase(groups[i]);
    }
  }

  int Height() const { return AxisOf(1).Taps(groups[1]); }
  int Width() const { return AxisOf(2).Taps(groups[2]); }
  // Its number in the filter.
  int Tap(int h, int w) const {
    const int row = groups[0] * Pick(1, WINDOW) + AxisOf(1).Tap(groups[1], h);
    return row * Pick(2, WINDOW) + AxisOf(2).Tap(groups[2], w);
  }
  // If a loop around its products might be skipped, ptxas waits for each before it starts the next.
  template <typename Visit>
  void ForTaps(Visit visit) const {
    int h = 0, w = 0;
#pragma unroll 1
    do {
      visit(h, w);
      if (++w == Width()) w = 0, ++h;
    } while (h < Height());
  }
  static int Shift(int h, int w) { return h * AxisOf(1).reach * kColumns + w * AxisOf(2).reach; }

  // What a slot of its halo holds.
  template <typename Sources>
  int SourceOffset(int slot) const {
    const Slot own(slot);
    bool exists = own.exists;
    int position = 0;
    UNROLLED for (int i = 0; i < 3; ++i) {
      const TapAxis axis = AxisOf(i);
      const int at = own.at[i] * axis.step + origins[i];
      const int last_read =
          (axis.results - 1) * axis.stride + (axis.window - 1) * axis.dilation - axis.low;
      exists &= PADDING_MODE ? at <= last_read : uint32(at) < uint32(axis.sources);
      position = position * axis.sources + (exists ? CopiedPosition(at, axis.sources) : 0);
    }
    return exists ? Sources::Offset(own.sample, position) : kAbsent;
  }
};

// The results of the 64 slots from `first`, as a product's columns are dealt: a thread has two
// neighbours of every eight. Each lane works out two, and the others ask it.
template <typename Results>
struct SegmentOffsets {
  int own[2];

  SegmentOffsets(int first, int phase) {
    UNROLLED for (int i = 0; i < 2; ++i)
      own[i] = ResultOffset<Results>(first + threadIdx.x % 32 * 2 + i, phase);
  }

  int operator()(int eight, int i) const {
    return __shfl_sync(~0u, own[i], eight * 4 + threadIdx.x % 4);
  }
};

constexpr int FilterIndex(int feature, int channel, int tap) {
  if (CHANNELS_LAST) return (tap * CHANNELS + channel) * FEATURES + feature;
  return (feature * CHANNELS + channel) * kTaps + tap;
}
