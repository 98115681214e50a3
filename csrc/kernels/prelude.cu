// Goes before every kernel. NVRTC has no headers, so element types are defined here, under the
// names NumPy gives them. Upper-case names are constants that the call defines.

#define KERNEL extern "C" __global__ void __launch_bounds__(128)
#define UNROLLED _Pragma("unroll")

using int8 = signed char;
using int16 = short;
using int32 = int;
using int64 = long long;
using uint8 = unsigned char;
using uint16 = unsigned short;
using uint32 = unsigned;
using uint64 = unsigned long long;
using float32 = float;
using float64 = double;

struct float16 {
  uint16 bits;
  float16() = default;
  float16(float value) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value)); }
  operator float() const {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }
};

struct bfloat16 {
  uint16 bits;
  bfloat16() = default;
  bfloat16(float value) {
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
    const uint32 wide = __float_as_uint(value);
    bits = value != value ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
#endif
  }
  operator float() const { return __uint_as_float(uint32(bits) << 16); }
};

float ArithmeticType(float16);
float ArithmeticType(bfloat16);
template <typename T>
T ArithmeticType(T);

using Element = ELEMENT;
using Number = decltype(ArithmeticType(Element()));

constexpr bool kIsFloat = Number(0.5) != Number(0);

// Negative infinity, or an integer type's least value.
inline Number Lowest() {
  if constexpr (kIsFloat) return __uint_as_float(0xff800000);
  return Number(-1) > Number(0) ? Number(0) : Number(1ull << (8 * sizeof(Number) - 1));
}

// Neighbours in memory that move in one instruction.
template <typename T, int kCount>
struct alignas(sizeof(T) * kCount) Pack {
  T lane[kCount];
  T& operator[](int i) { return lane[i]; }
  const T& operator[](int i) const { return lane[i]; }
};

template <int kCount, typename T>
Pack<T, kCount> Load(const T* from) {
  return *reinterpret_cast<const Pack<T, kCount>*>(from);
}

template <int kCount, typename T, typename Value>
void Store(T* to, const Value* values) {
  Pack<T, kCount> pack;
  UNROLLED for (int i = 0; i < kCount; ++i)
    pack[i] = T(values[i]);
  *reinterpret_cast<Pack<T, kCount>*>(to) = pack;
}

// Calls `body` once for each index below `count`, whatever the size of the grid.
template <typename Index, typename Body>
void ForEach(Index count, Body body) {
  for (Index i = Index(blockIdx.x) * blockDim.x + threadIdx.x; i < count;
       i += Index(gridDim.x) * blockDim.x) {
    body(i);
  }
}
