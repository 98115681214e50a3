// Lets one of our CUDA kernels run on the host. A block's threads are fibers that take turns from
// one barrier to the next.
#include <math.h>
#include <ucontext.h>

#define __global__
#define __shared__ static
#define __launch_bounds__(...)
#define asm(...)
#define __uint_as_float(x) __builtin_bit_cast(float, unsigned(x))
#define __float_as_uint(x) __builtin_bit_cast(unsigned, x)

template <typename T>
T min(T a, T b) {
  return b < a ? b : a;
}
template <typename T>
T max(T a, T b) {
  return a < b ? b : a;
}

static struct {
  unsigned x;
} blockIdx, threadIdx, blockDim{128}, gridDim;
static ucontext_t scheduler, fibers[128];
static bool finished[128];
static void (*kernel)(long, long, long, long, long, long);
static const long* arguments;

struct Barrier {
  unsigned arrived, generation;

  void Wait(unsigned threads) {
    const unsigned mine = generation;
    if (++arrived == threads) arrived = 0, ++generation;
    while (generation == mine) swapcontext(&fibers[threadIdx.x], &scheduler);
  }
};

static Barrier block_barrier, warp_barriers[4];

static void __syncthreads() { block_barrier.Wait(128); }

// Shows `use` what each thread of the warp offers.
template <typename T, typename Use>
void ShareInWarp(T offer, Use use) {
  static T offers[4][32];
  const unsigned warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  offers[warp][lane] = offer;
  warp_barriers[warp].Wait(32);
  use(offers[warp], lane);
  warp_barriers[warp].Wait(32);
}

template <bool kTransposed>
void LoadMatrices(const unsigned short* row, unsigned (&to)[4]) {
  if (long(row) % 16) __builtin_trap();
  ShareInWarp(row, [&](auto* rows, int lane) {
    for (int m = 0; m < 4; ++m) {
      const int i = lane / 4, j = lane % 4 * 2;
      const auto at = [&](int j) { return kTransposed ? rows[8 * m + j][i] : rows[8 * m + i][j]; };
      to[m] = at(j) | unsigned(at(j + 1)) << 16;
    }
  });
}

template <typename Element>
void Multiply(Element, const unsigned (&a)[4], unsigned b0, unsigned b1, float (&sums)[4]) {
  struct Fragments {
    unsigned a[4], b[2];
  };
  ShareInWarp(Fragments{{a[0], a[1], a[2], a[3]}, {b0, b1}}, [&](auto* of, int lane) {
    for (int i = 0; i < 4; ++i) {
      for (int k = 0; k < 16; ++k) {
        const auto half = [&](unsigned word) {
          return float(__builtin_bit_cast(Element, (unsigned short)(word >> k % 2 * 16)));
        };
        sums[i] += half(of[lane / 4 * 4 + k % 8 / 2].a[i / 2 + k / 8 * 2]) *
                   half(of[(lane % 4 * 2 + i % 2) * 4 + k % 8 / 2].b[k / 8]);
      }
    }
  });
}

static void RunThread() {
  kernel(arguments[0], arguments[1], arguments[2], arguments[3], arguments[4], arguments[5]);
  finished[threadIdx.x] = true;
}

extern "C" void launch(decltype(kernel) function, const long* words, int blocks, bool barriers) {
  static char stacks[128][1 << 16];
  kernel = function, arguments = words, gridDim.x = blocks;
  for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) {
    for (unsigned& i = threadIdx.x = 0; i < blockDim.x; ++i) {
      finished[i] = false;
      if (!barriers) {
        RunThread();
        continue;
      }
      getcontext(&fibers[i]);
      fibers[i].uc_stack = {stacks[i], 0, sizeof stacks[i]};
      fibers[i].uc_link = &scheduler;
      makecontext(&fibers[i], RunThread, 0);
    }
    for (bool busy = barriers; busy;) {
      busy = false;
      for (unsigned& i = threadIdx.x = 0; i < blockDim.x; ++i) {
        if (!finished[i]) swapcontext(&scheduler, &fibers[i]), busy = true;
      }
    }
  }
}
