// The forward convolution. A warp takes one band, and a block as many tiles of one channel as its
// warps fill. Each row of the window is one product of image rows and that row's banded matrix.
#include "kernels/convolution/banded_tiles.cuh"

constexpr int kTilesABlock = kThreadsPerBlock / 32 / BANDS;
constexpr int kDiagonals = kLayout.diagonals;

struct Staged {
  Patch<kTileHeight + kWindowHeight - 1, 2 * kPairs> patches[kTilesABlock];
  // The matrices' values along each diagonal and the next, as a tensor core takes them.
  uint32 diagonals[kWindowHeight][kDiagonals];
};

inline void Write(Element* __restrict__ plane, int row, int column, float first, float second) {
  if (row >= kOutputHeight || column >= kOutputWidth) return;
  Element* to = plane + Index(row) * kOutputWidth + column;
  if (kOutputWidth % 2 == 0) {
    *reinterpret_cast<uint32*>(to) = Pair(Element(), first, second);
  } else {
    to[0] = first;
    if (column + 1 < kOutputWidth) to[1] = second;
  }
}

KERNEL banded(const Element* __restrict__ image, const Element* __restrict__ filter,
              Element* __restrict__ output) {
  auto& patches = Shared<Staged>().patches;
  auto& diagonals = Shared<Staged>().diagonals;

  Index block = blockIdx.x;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const Index tile = Take(block, CeilDiv(kTiles, kTilesABlock)) * kTilesABlock + warp / BANDS;
  const Corner corner(tile);
  const Index channel = block, plane = corner.sample * GROUPS + channel;
  auto& patch = patches[warp / BANDS];
  if (tile < kTiles) {
    patch.Fill<kImageHeight, kImageWidth, 32 * BANDS>(image + plane * kImageHeight * kImageWidth,
                                                      corner.row - kTop, corner.column - kLeft,
                                                      threadIdx.x % (32 * BANDS));
  }
#pragma unroll 4
  for (int i = threadIdx.x; i < kWindowHeight * kDiagonals; i += kThreadsPerBlock) {
    const int row = i / kDiagonals, tap = i % kDiagonals - 7 - kShift;
    const Element* weights = filter + (channel * kWindowHeight + row) * kWindowWidth;
    const auto bits = [&](int at) { return unsigned(at) < kWindowWidth ? weights[at].bits : 0u; };
    diagonals[row][i % kDiagonals] = bits(tap) | bits(tap + 1) << 16;
  }
  __syncthreads();

  const int band = warp % BANDS * 16, top = corner.row + band;
  if (tile >= kTiles || top >= kOutputHeight) return;
  float sums[BLOCKS][4] = {};
  const int end = min(kWindowHeight, kImageHeight + kTop - top);
#pragma unroll 2
  for (int row = max(kTop - top - 15, 0); row < end; ++row) {
    uint32 weights[kReach + 2] = {};  // With a block of zeros at either end.
    UNROLLED for (int i = 0; i < kReach; ++i) {
      weights[i + 1] = diagonals[row][8 * i + 7 + lane % 4 * 2 - lane / 4];
    }
    UNROLLED for (int pair = 0; pair < kPairs; ++pair) {
      uint32 rows[4];
      LoadMatrices<false>(&patch.at[band + row + lane % 16][16 * pair + lane / 16 * 8], rows);
      UNROLLED for (int n = 0; n < BLOCKS; ++n) {
        const int i = 2 * pair - n + 1;
        if (i >= 0 && i <= kReach) Multiply(Element(), rows, weights[i], weights[i + 1], sums[n]);
      }
    }
  }
  output += plane * kOutputHeight * kOutputWidth;
  UNROLLED for (int n = 0; n < BLOCKS; ++n) {
    const int row = top + lane / 4, column = corner.column + 8 * n + lane % 4 * 2;
    Write(output, row, column, sums[n][0], sums[n][1]);
    Write(output, row + 8, column, sums[n][2], sums[n][3]);
  }
}
