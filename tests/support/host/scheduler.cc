// Runs a kernel's blocks in turn. A block's threads are fibers that take turns from one barrier to
// the next.
#include <setjmp.h>
#include <string.h>
#include <ucontext.h>

constexpr unsigned kMostThreads = 1024, kMostArguments = 24;

// By the calling convention, a function may be given more integer arguments than it takes.
#define EIGHT(f, i) f(i), f(i + 1), f(i + 2), f(i + 3), f(i + 4), f(i + 5), f(i + 6), f(i + 7)
#define ALL(f) EIGHT(f, 0), EIGHT(f, 8), EIGHT(f, 16)
#define TYPE(i) long
#define VALUE(i) arguments[i]

extern "C" {
struct Coordinate {
  unsigned x;
} blockIdx, threadIdx, blockDim, gridDim;
alignas(128) char shared_memory[256 << 10];
}

static void (*kernel)(ALL(TYPE));
static long arguments[kMostArguments];
static jmp_buf scheduler, fibers[kMostThreads];
static bool started[kMostThreads], finished[kMostThreads];

// Unlike swapcontext, this makes no system call.
static __attribute__((noinline)) void Yield() {
  if (!_setjmp(fibers[threadIdx.x])) _longjmp(scheduler, 1);
}

static void RunFiber() {
  for (;; Yield()) {
    kernel(ALL(VALUE));
    finished[threadIdx.x] = true;
  }
}

static __attribute__((noinline)) void Resume(unsigned thread) {
  static char stacks[kMostThreads][1 << 17];
  if (_setjmp(scheduler)) return;
  if (started[thread]) _longjmp(fibers[thread], 1);
  started[thread] = true;
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stacks[thread], 0, sizeof stacks[thread]};
  makecontext(&context, RunFiber, 0);
  setcontext(&context);
}

struct Barrier {
  void Wait(unsigned threads) {
    const unsigned mine = generation;
    if (++arrived == threads) arrived = 0, generation = mine + 1;
    while (generation == mine) Yield();
  }

  unsigned arrived;
  volatile unsigned generation;
};

static Barrier block_barrier, warp_barriers[kMostThreads / 32];

extern "C" void __syncthreads() { block_barrier.Wait(blockDim.x); }
extern "C" void __syncwarp() { warp_barriers[threadIdx.x / 32].Wait(32); }

extern "C" void launch(decltype(kernel) function, const long* words, int count, int blocks,
                       int threads, int shared_bytes) {
  kernel = function, gridDim.x = blocks, blockDim.x = threads;
  memcpy(arguments, words, count * sizeof(long));
  for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) {
    memset(shared_memory, 0xff, shared_bytes);  // NaN, in every float type.
    memset(finished, 0, threads);
    for (bool busy = true; busy;) {
      busy = false;
      for (threadIdx.x = 0; threadIdx.x < blockDim.x; ++threadIdx.x) {
        if (!finished[threadIdx.x]) Resume(threadIdx.x), busy = true;
      }
    }
  }
}
