// Where a grid's points lie in the image, and which elements they weigh.
//
// The grid is [batch, OUTPUT, RANK], with the width's coordinate first. Threads take the points a
// TILE at a time, so that a block reads a compact part of the image.
#pragma once

#include "kernels/common/packed.cuh"

using Index = INDEX;
using GridElement = GRID;

enum Padding { kZeros, kBorder, kReflection };

constexpr int kCorners = NEAREST ? 1 : 1 << RANK;
constexpr Index kImagePlane = Index(Pick(0, IMAGE)) * Pick(1, IMAGE) * Pick(2, IMAGE);
constexpr Index kOutputPlane = Index(Pick(0, OUTPUT)) * Pick(1, OUTPUT) * Pick(2, OUTPUT);

constexpr Index Tiles(int axis) { return CeilDiv(Pick(axis, OUTPUT), Pick(axis, TILE)); }
constexpr Index kTiledPlane =
    Tiles(0) * Tiles(1) * Tiles(2) * (Pick(0, TILE) * Pick(1, TILE) * Pick(2, TILE));

constexpr Index Offset(Index plane, Index sample, Index position, Index channel) {
  return CHANNELS_LAST ? (sample * plane + position) * CHANNELS + channel
                       : (sample * CHANNELS + channel) * plane + position;
}

// A point along one axis. Each test is written so that NaN ends up at a known place.
struct Position {
  Position() = default;

  Position(Number coordinate, int size) : slope(Number(size - ALIGNED) / 2) {
    constexpr Number kStart = ALIGNED ? 0 : -0.5;
    Number at = (coordinate + 1) * slope + kStart;
    if (PADDING == kReflection) {
      const Number span = size - ALIGNED, turned = fmod(fabs(at - kStart), 2 * span);
      if ((at < kStart) != (turned >= span)) slope = -slope;
      at = (turned >= span ? 2 * span - turned : turned) + kStart;
    }
    if (PADDING == kZeros) {
      if (!(at > -2 && at < size + 1)) at = -2;
    } else if (!(at > 0 && at < size - 1)) {
      at = at > 0 ? size - 1 : 0, slope = 0;
    }
    const Number whole = NEAREST ? rint(at) : floor(at);
    first = int(whole), fraction = NEAREST ? 0 : at - whole;
  }

  Number Weight(int side) const { return side ? fraction : 1 - fraction; }

  Number slope;  // Of the position, by the coordinate.
  Number fraction;
  int first;
};

// An element next to a point. A corner's number has a bit for each axis, the width's lowest.
struct Corner {
  Index position;
  Number weight;
  bool exists;
};

struct Point {
  // The `rest`th of those of `count` samples, from `first` on.
  Point(const GridElement* __restrict__ grid, Index rest, Index first, Index count) {
    Index at[3];
    UNROLLED for (int axis = 2; axis >= 0; --axis)
      at[axis] = Take(rest, Index(Pick(axis, TILE)));
    UNROLLED for (int axis = 2; axis >= 0; --axis) {
      at[axis] += Take(rest, Tiles(axis)) * Pick(axis, TILE);
      exists &= at[axis] < Pick(axis, OUTPUT);
    }
    exists &= rest < count;
    sample = exists ? first + rest : 0;
    position = exists ? (at[0] * Pick(1, OUTPUT) + at[1]) * Pick(2, OUTPUT) + at[2] : 0;
    UNROLLED for (int n = 0; n < RANK; ++n)
      along[n] = {grid[InGrid() + n], Pick(2 - n, IMAGE)};
  }

  Index InGrid() const { return (sample * kOutputPlane + position) * RANK; }

  Corner At(int number) const {
    Corner corner{0, 1, exists};
    UNROLLED for (int n = RANK - 1; n >= 0; --n) {
      const int side = number >> n & 1, at = along[n].first + side, size = Pick(2 - n, IMAGE);
      const bool is_inside = uint32(at) < uint32(size);
      corner = {corner.position * size + (is_inside ? at : 0),
                corner.weight * along[n].Weight(side), bool(corner.exists & is_inside)};
    }
    return corner;
  }

  bool exists = true;
  Index sample, position;
  Position along[RANK];
};
