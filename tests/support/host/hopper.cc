// Hopper's barriers, bulk copies and warpgroup products. It is compiled after scheduler.cc.
//
// A copy spoils its destination at once, and lands only when it is waited for. A product reads its
// operands only when it is waited for. So a missing wait shows, and so does an early release.
#include <stdint.h>

#include <map>

struct PhaseBarrier {
  int arrivals, pending;
  volatile unsigned phase;
  struct {
    char* to;
    const void* from;
    unsigned bytes;
  } copy;

  void CompleteIfDue() {
    if (pending == 0 && !copy.bytes) pending = arrivals, phase = phase + 1;
  }
};

static std::map<unsigned, PhaseBarrier> phase_barriers;

extern "C" void InitBarrier(unsigned at, int arrivals) {
  phase_barriers[at] = {arrivals, arrivals, 0, {}};
}

extern "C" void Arrive(unsigned at) {
  PhaseBarrier& barrier = phase_barriers.at(at);
  if (--barrier.pending < 0) __builtin_trap();
  barrier.CompleteIfDue();
}

extern "C" void WaitForPhase(unsigned at, unsigned parity) {
  PhaseBarrier& barrier = phase_barriers.at(at);
  for (long turns = 0; barrier.phase % 2 == parity; ++turns) {
    if (auto& [to, from, bytes] = barrier.copy; bytes) {
      memcpy(to, from, bytes), bytes = 0;
      barrier.CompleteIfDue();
    } else {
      Yield();
    }
    if (turns > 1'000'000) __builtin_trap();  // A deadlock.
  }
}

extern "C" void BulkCopy(unsigned to, const void* from, unsigned bytes, unsigned at) {
  PhaseBarrier& barrier = phase_barriers.at(at);
  if (to % 16 || long(from) % 16 || bytes % 16 || barrier.copy.bytes) __builtin_trap();
  memset(shared_memory + to, 0xff, bytes);
  barrier.copy = {shared_memory + to, from, bytes};
  Arrive(at);
}

extern "C" void SyncSomeThreads(unsigned threads) {
  static std::map<unsigned, Barrier> barriers;
  barriers[threads].Wait(threads);
}

struct Product {
  char type;
  int columns;
  bool is_transposed;
  uint32_t a, b;
  float* sums;
  long group;

  // Element k of one of a matrix's rows, as the PTX manual lays them out under the 128-byte
  // swizzle.
  float Read(uint32_t descriptor, int row, int k) const {
    static const auto* halves = [] {
      static float table[1 << 16];
      for (int i = 0; i < 1 << 16; ++i) table[i] = __builtin_bit_cast(_Float16, uint16_t(i));
      return table;
    }();
    const auto field = [&](int at) { return unsigned(descriptor >> at & 0x3fff) * 16; };
    unsigned at = field(0);
    if (is_transposed) {
      at += row / 64 * field(16) + row % 64 * 2 + k / 8 * 1024 + k % 8 * 128;
    } else {
      at += row / 8 * 1024 + row % 8 * 128 + k * (type == 't' ? 4 : 2);
    }
    uint32_t bits;
    memcpy(&bits, shared_memory + (at ^ (at >> 7 & 7) << 4), 4);
    if (type == 'h') return halves[bits & 0xffff];
    return __builtin_bit_cast(float, type == 'b' ? bits << 16 : bits & 0xffffe000);
  }

  // The calling thread's part.
  void Run() const {
    const int lane = threadIdx.x % 32, row = threadIdx.x / 32 % 4 * 16 + lane / 4;
    for (int k = 0; k < (type == 't' ? 8 : 16); ++k) {
      const float upper = Read(a, row, k), lower = Read(a, row + 8, k);
      for (int i = 0; i < columns / 4; ++i) {
        const float value = Read(b, i / 2 * 8 + lane % 4 * 2 + i % 2, k);
        sums[i / 2 * 4 + i % 2] += upper * value;
        sums[i / 2 * 4 + i % 2 + 2] += lower * value;
      }
    }
  }
};

static struct {
  std::deque<Product> pending;
  long group;
} products[kMostThreads];

extern "C" void StartWgmma(char type, int columns, bool is_transposed, uint32_t a, uint32_t b,
                           float* sums) {
  if ((a | b) & 0xc000c000 || (is_transposed && type == 't')) __builtin_trap();
  auto& [pending, group] = products[threadIdx.x];
  pending.push_back({type, columns, is_transposed, a, b, sums, group});
}

extern "C" void CommitWgmma() { ++products[threadIdx.x].group; }

extern "C" void FinishWgmma(int left) {
  auto& [pending, group] = products[threadIdx.x];
  for (; !pending.empty() && pending.front().group < group - left; pending.pop_front()) {
    pending.front().Run();
  }
}
