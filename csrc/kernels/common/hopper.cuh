// The instructions that only sm_90a has, and their barriers. The tests replace this file to run
// kernels on a CPU. An address in shared memory is a uint32.
#pragma once

#include "kernels/common/types.cuh"

// The 128-byte swizzle repeats every 1024 bytes.
inline char* SwizzledSharedMemory() {
  extern __shared__ __align__(1024) char swizzled[];
  return swizzled;
}

inline uint32 SharedAddress(const void* pointer) { return __cvta_generic_to_shared(pointer); }

inline void StoreShared(uint32 at, const uint32 (&words)[4]) {
  asm volatile("st.shared.v4.b32 [%0], {%1,%2,%3,%4};" ::"r"(at), "r"(words[0]), "r"(words[1]),
               "r"(words[2]), "r"(words[3]));
}

inline void StoreShared(uint32 at, const uint32 (&words)[2]) {
  asm volatile("st.shared.v2.b32 [%0], {%1,%2};" ::"r"(at), "r"(words[0]), "r"(words[1]));
}

inline void LoadShared(uint32 at, uint32 (&words)[4]) {
  asm volatile("ld.shared.v4.b32 {%0,%1,%2,%3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(at));
}

inline void LoadShared(uint32 at, uint32 (&words)[2]) {
  asm volatile("ld.shared.v2.b32 {%0,%1}, [%2];" : "=r"(words[0]), "=r"(words[1]) : "r"(at));
}

inline uint32 MaxInWarp(uint32 value) {
  asm volatile("redux.sync.max.u32 %0, %0, 0xffffffff;" : "+r"(value));
  return value;
}

// The bits of the f32 number just below |value| * weight. Below zero they are negative.
inline int JustBelow(float value, float weight) {
  float below;
  asm("fma.rm.f32 %0, %1, %2, 0f80000001;" : "=f"(below) : "f"(fabs(value)), "f"(weight));
  return __float_as_uint(below);
}

// Keeps what is worked out from a value inside a loop, where registers are too few to hold it.
inline int Opaque(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

// Keeps an address in registers, which would else be worked out again for each access.
template <typename T>
T* Opaque(T* pointer) {
  asm("" : "+l"(pointer));
  return pointer;
}

// Predicated, where the compiler would branch around all the work that gives the value.
inline void StoreIf(bool wanted, void* at, uint32 word) {
  asm volatile(
      "{\n.reg .pred p;\nsetp.ne.b32 p, %0, 0;\n@p st.global.b32 [%1], %2;\n}" ::"r"(int(wanted)),
      "l"(at), "r"(word));
}
inline void StoreIf(bool wanted, void* at, float first, float second) {
  asm volatile(
      "{\n.reg .pred p;\nsetp.ne.b32 p, %0, 0;\n@p st.global.v2.f32 [%1], {%2,%3};\n}" ::"r"(
          int(wanted)),
      "l"(at), "f"(first), "f"(second));
}

// Atomically, to four neighbours that are aligned as a vector.
inline void AddVector(float* sums, float a, float b, float c, float d) {
  asm volatile("red.global.add.v4.f32 [%0], {%1,%2,%3,%4};" ::"l"(sums), "f"(a), "f"(b), "f"(c),
               "f"(d));
}

// All of a warpgroup's threads must call these.
template <int kCount>
void ShrinkRegisters() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}
template <int kCount>
void GrowRegisters() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

// A barrier for some of a block's warps. Each count of threads has its own.
template <int kThreads>
void SyncWarps() {
  asm volatile("bar.sync %0, %1;" ::"n"(kThreads / 32), "n"(kThreads) : "memory");
}

// The same, and it says whether any of the threads wants.
template <int kThreads>
bool AnyOfWarps(bool wants) {
  int any;
  asm volatile(
      "{\n.reg .pred p;\nsetp.ne.b32 p, %1, 0;\nbar.red.or.pred p, %2, %3, p;\nselp.b32 %0, 1, 0, "
      "p;\n}"
      : "=r"(any)
      : "r"(int(wants)), "n"(kThreads / 32), "n"(kThreads)
      : "memory");
  return any;
}

// Lets the tensor cores and the copy engine see what this thread has written to shared memory.
inline void FenceAsyncProxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

inline void InitBarrier(uint32 barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

inline void Arrive(uint32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Until the phase of that parity is complete. The phase before the first counts as complete.
inline void WaitForPhase(uint32 barrier, uint32 parity) {
  asm volatile(
      "{\n.reg .pred done;\nWAIT: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra WAIT;\n}" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

// Arrives at the barrier, whose phase then also waits for the bytes.
inline void BulkCopy(uint32 to, const void* from, uint32 bytes, uint32 barrier) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(to),
      "l"(from), "r"(bytes), "r"(barrier)
      : "memory");
}

inline void FenceWgmma() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
inline void CommitWgmma() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Until only this many of the warpgroup's committed groups are left.
template <int kPending>
void WaitForWgmma() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving a use of an accumulator across a fence or a wait.
inline void PinRegister(float& value) { asm volatile("" : "+f"(value)::"memory"); }

// A descriptor's upper word: the 128-byte swizzle, and 1024 bytes from each 8 rows to the next.
constexpr uint64 kDescriptorTop = 1ull << 62 | 64ull << 32;

#define SUMS_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define SUMS_16(i) SUMS_4(i), SUMS_4(i + 4), SUMS_4(i + 8), SUMS_4(i + 12)
#define SUMS_32(i) SUMS_16(i), SUMS_16(i + 16)
#define FIRST_32                                                                               \
  "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24," \
  "%25,%26,%27,%28,%29,%30,%31"
#define SECOND_32                                                                                \
  "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50,%51,%52,%53,%54," \
  "%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define THIRD_32                                                                                 \
  "%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79,%80,%81,%82,%83,%84,%85,%86," \
  "%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define WGMMA(SHAPE, OPERANDS, ...)                              \
  asm volatile(                                                  \
      "{\n.reg .pred add;\nsetp.eq.b32 add, 0, 0;\n"             \
      "wgmma.mma_async.sync.aligned." SHAPE " {" OPERANDS ";\n}" \
      : __VA_ARGS__                                              \
      : "l"(kDescriptorTop | a), "l"(kDescriptorTop | b), "n"(int(kTransposed)))
#define TRANSPOSES(OPERAND) ", " OPERAND ", " OPERAND
#define NO_TRANSPOSES(OPERAND) ""

// A warpgroup's sums[64, kColumns] += a[64, k] * b[kColumns, k], where k is 32 bytes of the type.
// kColumns is 64, 128 or 192: ptxas refuses one whose sums outgrow a thread's registers at launch.
// In memory, k is the minor axis unless kTransposed, which only 16-bit types can be.
#define DEFINE_WGMMA(TYPE, TYPES, FLAGS)                                                           \
  template <int kColumns, bool kTransposed>                                                        \
  void Wgmma(TYPE, uint32 a, uint32 b, float* sums) {                                              \
    if constexpr (kColumns == 64) {                                                                \
      WGMMA("m64n64" TYPES, FIRST_32 "}, %32, %33, add, 1, 1" FLAGS("%34"), SUMS_32(0));           \
    } else if constexpr (kColumns == 128) {                                                        \
      WGMMA("m64n128" TYPES, FIRST_32 "," SECOND_32 "}, %64, %65, add, 1, 1" FLAGS("%66"),         \
            SUMS_32(0), SUMS_32(32));                                                              \
    } else {                                                                                       \
      WGMMA("m64n192" TYPES,                                                                       \
            FIRST_32 "," SECOND_32 "," THIRD_32 "}, %96, %97, add, 1, 1" FLAGS("%98"), SUMS_32(0), \
            SUMS_32(32), SUMS_32(64));                                                             \
    }                                                                                              \
  }
DEFINE_WGMMA(float16, "k16.f32.f16.f16", TRANSPOSES)
DEFINE_WGMMA(bfloat16, "k16.f32.bf16.bf16", TRANSPOSES)
DEFINE_WGMMA(float, "k8.f32.tf32.tf32", NO_TRANSPOSES)
