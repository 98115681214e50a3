// What the tensor-core kernels share: a tile's geometry, and its way into shared memory.
// tensor_core_layout.h has the terms. The file that includes this defines Window(axis) first.
//
// With CHANNELS_LAST the filter is [window, CHANNELS, all features], else [all features, CHANNELS,
// window].
#pragma once

#include "kernels/convolution/fusion.cuh"
#include "kernels/convolution/mma/tensor_core_layout.h"
#include "kernels/convolution/padding.cuh"

constexpr int kElementBytes = sizeof(Element), kVectorElements = 16 / kElementBytes;
constexpr int kTaps = Pick(0, WINDOW) * Pick(1, WINDOW) * Pick(2, WINDOW);

constexpr HaloAxis AxisLayout(int axis) {
  return HaloAxis(BACKWARD, Pick(axis, IMAGE), Pick(axis, OUTPUT), Window(axis), Pick(axis, STRIDE),
                  Pick(axis, DILATION), Pick(axis, TILE));
}

constexpr HaloLayout kHalo(AxisLayout(0), AxisLayout(1), AxisLayout(2), SAMPLES, TILE, ROWS);
constexpr int kRowSlots = kHalo.row_slots, kBases = kHalo.bases;

template <int kAxis, typename Base = SlidingAxis<kAxis>>
struct Axis : Base {
  using Base::image, Base::output, Base::window, Base::stride, Base::dilation, Base::low,
      Base::tile;
  static constexpr HaloAxis layout = AxisLayout(kAxis);
  static constexpr int phases = layout.phases, tiles = layout.tiles, ratio = layout.ratio;
  static constexpr int most_taps = layout.taps, step = layout.step, reach = layout.reach;
  static constexpr int run = layout.run, tap_pitch = layout.tap_pitch, extent = layout.extent;
  static constexpr int columns = layout.columns;
  // What lies beyond the last window counts as padding, so that a NaN there stays out of the sums.
  static constexpr int last_read = (output - 1) * stride + (window - 1) * dilation - low;
  static constexpr int first_source = PADDING_MODE ? -low : 0;
  static constexpr int last_source = BACKWARD                            ? output - 1
                                     : PADDING_MODE || last_read < image ? last_read
                                                                         : image - 1;
  static constexpr int source_size = BACKWARD ? output : image;
  static constexpr int result_size = BACKWARD ? image : output;

  int origin, phase;  // The tile's first member.
  // The phase's taps in the order of their sources: how many, the first, and that one's offset.
  int taps = window, first_tap = 0, offset = -low;

  Axis(int index, int phase) : origin(index * tile), phase(phase) {
    if (!BACKWARD) return;
    taps = offset = 0;
    UNROLLED for (int tap = 0; tap < (ratio < window ? ratio : window); ++tap) {
      if ((phase + low - tap * dilation) % stride) continue;
      taps = (window - 1 - tap) / ratio + 1;
      first_tap = tap + (taps - 1) * ratio;
      offset = (phase + low - first_tap * dilation) / stride;
    }
  }

  int Tap(int i) const { return first_tap + (BACKWARD ? -i * ratio : i); }
  int Result(int member) const { return (origin + member) * phases + phase; }
  int Source(int at) const {
    return origin * step + offset + (reach > run ? at / run * reach + at % run : at);
  }
  static constexpr bool Exists(int source) {
    return (source >= first_source) & (source <= last_source);
  }
  static constexpr int Copied(int at) { return CopiedPosition(at, image); }
  static constexpr int Column(int at) { return at % step * columns + at / step; }
};

using Depth = Axis<0>;
using Height = Axis<1>;
using Width = Axis<2>;

constexpr Index kTiles = CeilDiv(BATCH, SAMPLES) * Depth::tiles * Height::tiles * Width::tiles;
constexpr int kPhases = Depth::phases * Height::phases * Width::phases;
constexpr Index kSourcePlane = Index(Depth::source_size) * Height::source_size * Width::source_size;
constexpr Index kResultPlane = Index(Depth::result_size) * Height::result_size * Width::result_size;

// A position of a tensor, and its place in shared memory.
struct Located {
  Index sample, position;
  bool exists;
  int slot;
};

// The first member of some rows, by its coordinates in the tile.
struct Member {
  int w, h, d, sample;

  explicit Member(int base)
      : w(Take(base, Width::tile)),
        h(Take(base, Height::tile / ROWS) * ROWS),
        d(Take(base, Depth::tile)),
        sample(base) {}

  // Of its first tap.
  int Slot() const {
    const int row = (sample * Depth::extent + d * Depth::step) * Height::extent + h * Height::step;
    return row * kRowSlots + w;
  }
};

// How many slots further a tap reads than the first does.
constexpr int TapSlot(int d, int h, int w) {
  return (d * Depth::tap_pitch * Height::extent + h * Height::tap_pitch) * kRowSlots +
         Width::Column(w * Width::tap_pitch);
}

// The halo is copied in slabs, so that a thread's place in one is worked out once for them all.
// They are its planes if it has several, and else its rows.
constexpr int kHaloPlanes = SAMPLES * Depth::extent;
constexpr int kHaloSlabs = kHaloPlanes > 2 ? kHaloPlanes : kHaloPlanes* Height::extent;
constexpr int kSlabPositions = kHaloPlanes * Height::extent * Width::extent / kHaloSlabs;

struct Tile {
  Width w;
  Height h;
  Depth d;
  Index sample;

  Tile(Index index, int phase)
      : w(Take(index, Index(Width::tiles)), Take(phase, Width::phases)),
        h(Take(index, Index(Height::tiles)), Take(phase, Height::phases)),
        d(Take(index, Index(Depth::tiles)), phase),
        sample(index * SAMPLES) {}

  Located Source(int slab, int place) const {
    const int x = Take(place, Width::extent);
    const int y = kHaloPlanes > 2 ? place : kHaloPlanes > 1 ? Take(slab, Height::extent) : slab;
    int plane = kHaloPlanes > 1 ? slab : 0;
    const int row = plane * Height::extent + y;
    const int at_w = w.Source(x), at_h = h.Source(y);
    const int at_d = d.Source(SAMPLES > 1 ? Take(plane, Depth::extent) : plane);
    const Index own = sample + (SAMPLES > 1 ? plane : 0);
    const bool exists =
        w.Exists(at_w) & h.Exists(at_h) & d.Exists(at_d) & (SAMPLES == 1 || own < BATCH);
    const Index position =
        (Index(d.Copied(at_d)) * Height::source_size + h.Copied(at_h)) * Width::source_size +
        w.Copied(at_w);
    return {own, position, exists, row * kRowSlots + Width::Column(x)};
  }

  Located Result(int base, int row) const {
    const Member member(base);
    const int at_w = w.Result(member.w), at_h = h.Result(member.h + row), at_d = d.Result(member.d);
    const bool exists = (base < kBases) & (at_w < Width::result_size) &
                        (at_h < Height::result_size) & (at_d < Depth::result_size) &
                        (sample + member.sample < BATCH);
    const Index position = (Index(at_d) * Height::result_size + at_h) * Width::result_size + at_w;
    // A base beyond the last would else be of the next sample, which SiteOf takes to exist.
    return {sample + (SAMPLES > 1 ? member.sample : 0), position, exists, 0};
  }
};

// Deals a block's threads to kVectors vectors at each of kRows positions. Neighbouring threads get
// neighbours in global memory.
template <int kVectors>
struct VectorShare {
  static constexpr int kRows = kThreadsPerBlock / kVectors;

  static int Vector() {
    return CHANNELS_LAST ? threadIdx.x % kVectors : threadIdx.x / kRows % kVectors;
  }
  // The threads that are left over get one beyond the last.
  static int Row() {
    if (kThreadsPerBlock % kVectors && threadIdx.x >= kRows * kVectors) return kRows;
    return CHANNELS_LAST ? threadIdx.x / kVectors : threadIdx.x % kRows;
  }
  static int Thread(int vector, int row) {
    return CHANNELS_LAST ? row * kVectors + vector : vector * kRows + row;
  }
};

// A tensor whose groups have kChannels each, and whose channels have kPlane positions.
template <int kChannels, Index kPlane>
struct Planes {
  static constexpr Index kChannelStride = CHANNELS_LAST ? 1 : kPlane;

  static Index Offset(const Located& at, int group, int channel) {
    constexpr int kAll = GROUPS * kChannels;
    channel += group * kChannels;
    return CHANNELS_LAST ? (at.sample * kPlane + at.position) * kAll + channel
                         : (at.sample * kAll + channel) * kPlane + at.position;
  }

  // Brings kVectors of each position into shared memory, from channel `first` on. What does not
  // exist becomes zero. locate(slab, place) finds a position.
  template <int kSlabs, int kPlaces, int kVectors, int kPitch, typename Locate>
  static void Stage(char* to, const Element* __restrict__ from, int group, int first,
                    Locate locate) {
    if constexpr (kAccess * kElementBytes >= 4) {
      StageAsync<kSlabs, kPlaces, kVectors, kPitch>(to, from, group, first, locate);
    } else {
      StageThroughRegisters<kSlabs, kPlaces, kVectors, kPitch>(to, from, group, first, locate);
    }
  }

  // For a program. What does not exist gets the first elements, so that no load needs a branch.
  static Site<Index> SiteOf(const Located& at, int group, int channel, bool is_channel) {
    const int own = group * kChannels + (is_channel ? channel : 0);
    const Index sample = SAMPLES > 1 ? min(at.sample, Index(BATCH - 1)) : at.sample;
    const Index offset = at.exists & is_channel ? Offset(at, group, channel) : 0;
    return {{offset, own, sample * (GROUPS * kChannels) + own}, true};
  }

  // Asks for kCount channels of a program's full-size operands, whose loads would else wait long.
  template <int kSlabs, int kPlaces, int kCount, typename Program, typename Locate>
  static void Prefetch(const Program& program, int group, int first, Locate locate) {
    if constexpr (CHANNELS_LAST && Program::kFullOperands > 0) {
#pragma unroll 1
      for (unsigned i = threadIdx.x; i < kSlabs * kPlaces; i += kThreadsPerBlock) {
        const Located at = locate(i / kPlaces, i % kPlaces);
        program.ForOperands([&](auto port, const auto* tensor) {
          if (port.extent != kFull || !at.exists) return;
          UNROLLED for (int c = 0; c < kCount; c += kPrefetchedBytes / sizeof(*tensor)) {
            if (first + c < kChannels) PrefetchToL2(tensor + Offset(at, group, first + c));
          }
        });
      }
    }
  }

  // Runs a program in place on what Stage has brought. What does not exist stays zero. A thread
  // keeps to one vector, and adds the terms of the program's sums to `sums`.
  template <int kSlabs, int kPlaces, int kVectors, int kPitch, typename Program, typename Locate>
  static void Transform(char* tile, const Program& program, int group, int first, Locate locate,
                        PlainSums<Program::kSums, kVectorElements>& sums) {
    using Share = VectorShare<kVectors>;
    const int channel = first + Share::Vector() * kVectorElements;
    const unsigned end = Share::Row() < Share::kRows ? kSlabs * kPlaces : 0;
    constexpr int kUnroll = CHANNELS_LAST ? 4 : 2;
#pragma unroll kUnroll
    for (unsigned i = Share::Row(); i < end; i += Share::kRows) {
      const Located at = locate(i / kPlaces, i % kPlaces);
      auto* vector = reinterpret_cast<Element*>(tile + at.slot * kPitch + Share::Vector() * 16);
      float values[kVectorElements];
      Packed<kVectorElements>::Load(vector, true, values);
      UNROLLED for (int e = 0; e < kVectorElements; e += kAccess) {
        const bool is_channel =
            kChannels % (kVectors * kVectorElements) == 0 || channel + e < kChannels;
        const Outputs<Program, kAccess> outputs(
            {program, SiteOf(at, group, channel + e, is_channel)}, values + e);
        UNROLLED for (int lane = 0; lane < kAccess; ++lane) {
          values[e + lane] = at.exists & is_channel ? outputs.at[0][lane] : 0;
          UNROLLED for (int n = 0; n < Program::kSums; ++n)
            sums.at[n][e + lane] += at.exists ? outputs.Term(n, lane) : 0;
        }
      }
      if (!Program::kIsIdentity) Packed<kVectorElements>::Store(vector, true, values);
    }
    if (!Program::kIsIdentity) __syncthreads();
  }

 private:
  static constexpr int kAccess = CHANNELS_LAST ? Gcd(kChannels, kVectorElements) : 1;

  template <int kSlabs, int kPlaces, int kVectors, int kPitch, typename Locate>
  static void StageAsync(char* to, const Element* __restrict__ from, int group, int first,
                         Locate locate) {
    // So many threads share a position.
    constexpr int kLanes = kAccess < kVectorElements ? kVectorElements / kAccess : kVectors;
    constexpr int kSlabThreads = kPlaces * kLanes;
    constexpr int kAtOnce = kSlabThreads < kThreadsPerBlock ? kThreadsPerBlock / kSlabThreads : 1;
    constexpr int kUnroll = kAccess < kVectorElements ? 2 : kSlabs > 24 * kAtOnce ? 8 : 24;
    constexpr int kUnrollPlaces = kSlabs == 1 ? 2 : 1;
#pragma unroll kUnrollPlaces
    for (unsigned i = threadIdx.x; i < kSlabThreads * kAtOnce; i += kThreadsPerBlock) {
      const int own = i % kLanes * kAccess, place = i % kSlabThreads / kLanes;
#pragma unroll kUnroll
      for (int round = 0; round < CeilDiv(kSlabs, kAtOnce); ++round) {
        const int slab = round * kAtOnce + (kAtOnce > 1 ? i / kSlabThreads : 0);
        if (kSlabs % kAtOnce && slab >= kSlabs) break;
        const Located at = locate(slab, place);
        const Index offset = Offset(at, group, first + own);
        UNROLLED for (int e = 0; e < kVectors * kVectorElements; e += kLanes * kAccess) {
          const bool exists = at.exists & (kChannels % (kVectors * kVectorElements) == 0 ||
                                           first + own + e < kChannels);
          CopyAsync<kAccess * kElementBytes>(to + at.slot * kPitch + (own + e) * kElementBytes,
                                             from + (exists ? offset + e * kChannelStride : 0),
                                             exists);
        }
      }
    }
  }

  // There is no asynchronous copy of 2 bytes.
  template <int kSlabs, int kPlaces, int kVectors, int kPitch, typename Locate>
  static void StageThroughRegisters(char* to, const Element* __restrict__ from, int group,
                                    int first, Locate locate) {
    // A position's loads all start before the first is stored.
#pragma unroll 1
    for (unsigned i = threadIdx.x; i < kSlabs * kPlaces; i += kThreadsPerBlock) {
      const Located at = locate(i / kPlaces, i % kPlaces);
      const Element* source = from + Offset(at, group, first);
      Pack<Element, kVectorElements> vectors[kVectors] = {};
      UNROLLED for (int e = 0; e < kVectors * kVectorElements && e < kChannels; ++e) {
        if (at.exists & (kChannels % (kVectors * kVectorElements) == 0 || first + e < kChannels)) {
          vectors[e / kVectorElements][e % kVectorElements] = source[e * kChannelStride];
        }
      }
      UNROLLED for (int v = 0; v < kVectors; ++v) {
        reinterpret_cast<Pack<Element, kVectorElements>*>(to + at.slot * kPitch)[v] = vectors[v];
      }
    }
  }
};

constexpr Index FilterIndex(int feature, int channel, int tap) {
  return CHANNELS_LAST ? (Index(tap) * CHANNELS + channel) * (GROUPS * FEATURES) + feature
                       : (Index(feature) * CHANNELS + channel) * kTaps + tap;
}

// Tensor cores would truncate f32 to TF32, which is biased.
inline void RoundForTensorCores(uint32 (&words)[4]) {
  UNROLLED for (int i = 0; i < 4 && kElementBytes == 4; ++i)
    words[i] = RoundToTf32(words[i]);
}

// Runs the prologue in place, on kVectors at each slot of a halo that has arrived.
template <typename Sources, int kVectors, int kPitch>
void TransformHalo(char* halo, const Prologue& prologue, const Tile& tile, int group, int first) {
  if constexpr (KEEPS_ZERO && !Prologue::kIsIdentity) {  // Then no slot need be located.
    constexpr int kSlots = kHaloPlanes * Height::extent * kRowSlots;
#pragma unroll 4
    for (unsigned i = threadIdx.x; i < kSlots * kVectors; i += kThreadsPerBlock) {
      // Neighbouring slots lie in different banks.
      auto* vector = reinterpret_cast<Element*>(halo + i % kSlots * kPitch + i / kSlots * 16);
      float values[kVectorElements];
      Packed<kVectorElements>::Load(vector, true, values);
      const Outputs<Prologue, kVectorElements> outputs({prologue, Site<Index>{}}, values);
      Packed<kVectorElements>::Store(vector, true, outputs.at[0]);
    }
    __syncthreads();
  } else if constexpr (!Prologue::kIsIdentity) {
    PlainSums<0, kVectorElements> none;
    Sources::template Transform<kHaloSlabs, kSlabPositions, kVectors, kPitch>(
        halo, prologue, group, first, [&](int slab, int place) { return tile.Source(slab, place); },
        none);
  }
}

// Runs fetch(job, buffer) up to STAGES - 1 jobs ahead. Begin(job) gives the buffer once it is full.
template <int kStageBytes, typename Fetch>
struct Pipeline {
  char* buffers;
  Index jobs;
  Fetch fetch;

  char* Buffer(Index job) const { return buffers + int(job % STAGES) * kStageBytes; }

  void Start(Index job) const {
    if (job < jobs) fetch(job, Buffer(job));
    CommitCopies();
  }

  char* Begin(Index job) const {
    if (STAGES == 1) {
      __syncthreads();
      Start(job);
    }
    WaitForCopies<(STAGES > 1 ? STAGES - 2 : 0)>();
    __syncthreads();
    if (STAGES > 1) Start(job + STAGES - 1);
    return Buffer(job);
  }
};

template <int kStageBytes, typename Fetch>
Pipeline<kStageBytes, Fetch> StartPipeline(char* buffers, Index jobs, Fetch fetch) {
  const Pipeline<kStageBytes, Fetch> pipeline{buffers, jobs, fetch};
#pragma unroll 1
  for (int job = 0; job < STAGES - 1; ++job) pipeline.Start(job);
  return pipeline;
}
