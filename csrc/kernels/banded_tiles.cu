// What the banded convolutions share. They filter single 16-bit planes, [BATCH, GROUPS, height,
// width], without stride or dilation, on tensor cores. Along a row a filter is a banded matrix.
//
// Columns come in blocks of 8. A tile has 16 * BANDS rows and BLOCKS blocks of outputs.

using Index = INDEX;

constexpr int kImageHeight = Pick(1, IMAGE), kImageWidth = Pick(2, IMAGE);
constexpr int kOutputHeight = Pick(1, OUTPUT), kOutputWidth = Pick(2, OUTPUT);
constexpr int kWindowHeight = Pick(1, WINDOW), kWindowWidth = Pick(2, WINDOW);
constexpr int kTop = Pick(1, LOW);
// A tile's image starts at a whole block, and its first window kShift columns later.
constexpr int kLeft = CeilDiv(Pick(2, LOW), 8) * 8, kShift = kLeft - Pick(2, LOW);
// The image blocks that one block of outputs reads, and the pairs of them that a tile does.
constexpr int kReach = CeilDiv(kShift + kWindowWidth + 7, 8);
constexpr int kPairs = CeilDiv(BLOCKS + kReach - 1, 2);
constexpr int kTileHeight = 16 * BANDS, kTileWidth = 8 * BLOCKS;
constexpr int kTilesDown = CeilDiv(kOutputHeight, kTileHeight);
constexpr int kTilesAcross = CeilDiv(kOutputWidth, kTileWidth);
constexpr Index kTiles = Index(BATCH) * kTilesDown * kTilesAcross;  // Of one channel.

struct Corner {
  int column, row;
  Index sample;

  explicit Corner(Index tile)
      : column(Take(tile, kTilesAcross) * kTileWidth),
        row(Take(tile, kTilesDown) * kTileHeight),
        sample(tile) {}
};

// A piece of a plane in shared memory. An odd number of blocks a row keeps banks apart.
template <int kRows, int kBlocks>
struct alignas(16) Patch {
  uint16 at[kRows][8 * (kBlocks | 1)];

  // Done by kThreads threads. What lies outside the plane is zero.
  template <int kHeight, int kWidth, int kThreads>
  void Fill(const Element* __restrict__ plane, int top, int left, int thread) {
    constexpr int kAccess = Gcd(kWidth, 8), kAccesses = 8 * kBlocks / kAccess;
#pragma unroll 8
    for (int i = thread; i < kRows * kAccesses; i += kThreads) {
      const int row = i / kAccesses, column = i % kAccesses * kAccess;
      Pack<uint16, kAccess> pack{};
      if (unsigned(top + row) < kHeight && unsigned(left + column) < kWidth) {
        const Element* from = plane + Index(top + row) * kWidth + left + column;
        pack = Load<kAccess>(reinterpret_cast<const uint16*>(from));
      }
      *reinterpret_cast<Pack<uint16, kAccess>*>(&at[row][column]) = pack;
    }
  }
};

#ifdef __CUDA_ARCH__
// Loads four 8x8 matrices. Each thread names one row, and gets two neighbours from each matrix.
template <bool kTransposed>
void LoadMatrices(const uint16* row, uint32 (&to)[4]) {
  const uint32 address = __cvta_generic_to_shared(row);
#define LOAD_MATRICES(HOW)                                                            \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" HOW ".shared.b16 {%0,%1,%2,%3}, [%4];" \
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])                   \
               : "r"(address)                                                         \
               : "memory")
  if (kTransposed) {
    LOAD_MATRICES(".trans");
  } else {
    LOAD_MATRICES("");
  }
}

// A warp's sums[16, 8] += a[16, 16] * b[16, 8].
#define DEFINE_MULTIPLY(TYPE, NAME)                                                         \
  inline void Multiply(TYPE, const uint32(&a)[4], uint32 b0, uint32 b1, float (&sums)[4]) { \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." NAME "." NAME                              \
        ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"                        \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                        \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));                    \
  }
DEFINE_MULTIPLY(bfloat16, "bf16")
DEFINE_MULTIPLY(float16, "f16")
#endif
