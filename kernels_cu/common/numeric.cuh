// The element types and their conversions, in PTX so that no CUDA header is needed.
#include "common/base.cuh"

struct f16 {
  u16 bits;
};
struct bf16 {
  u16 bits;
};
struct e4m3 {
  u8 bits;
};

// The type that sums over T are kept in.
template <class T>
using SumType = Choose<SAME<T, double>, double, float>;

#define INF __int_as_float(0x7f800000)
#define NOT_A_NUMBER __int_as_float(0x7fffffff)
[[maybe_unused]] constexpr double LOG2_E = 1.4426950408889634;

DEVICE float widen(f16 x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}
DEVICE float widen(bf16 x) { return __uint_as_float(u32(x.bits) << 16); }
DEVICE float widen(float x) { return x; }
DEVICE double widen(double x) { return x; }

// NVRTC 12.0 has the instructions for Hopper only.
#define CONVERTS_FLOAT8 \
  (ARCH >= 90 || (ARCH == 89 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ > 1200))

// Two float8 values as two float16, exactly.
DEVICE u32 widen_float8_pair(u16 pair) {
  u32 wide;
#if CONVERTS_FLOAT8
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(wide) : "h"(pair));
#else
  const u32 spread = __byte_perm(pair, 0, 0x1404), sizes = spread & 0x7f007f00;
  const u32 nan_carry = (sizes + 0x01000100) & 0x80008000;  // completes the exponent of a NaN
  const u32 over_256 = (spread & 0x80008000) | (sizes | nan_carry) >> 1;
  asm("mul.f16x2 %0, %1, %2;" : "=r"(wide) : "r"(over_256), "r"(0x5c005c00));
#endif
  return wide;
}
DEVICE float widen(e4m3 x) { return widen(f16{u16(widen_float8_pair(x.bits))}); }

// The power of two that brings `largest`, which is not negative, near the top of float16's range.
DEVICE float scale_for_float16(float largest, float& inverse) {
  const int exponent = min(127 + 14 + 127 - (__float_as_int(largest) >> 23), 253);
  inverse = __int_as_float((254 - exponent) << 23);
  return __int_as_float(exponent << 23);
}

// Two 16-bit values in one register, rounded to nearest.
template <class T>
DEVICE u32 narrow_pair(float low, float high) {
  u32 pair;
#if ARCH >= 80
  if constexpr (SAME<T, f16>) asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  if constexpr (SAME<T, bf16>) asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
#else
  auto rounded = [](float x) {
    const u32 bits = __float_as_uint(x);
    u16 half = x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    if constexpr (SAME<T, f16>) asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(x));
    return u32(half);
  };
  pair = rounded(low) | rounded(high) << 16;
#endif
  return pair;
}

template <class T>
DEVICE T narrow(SumType<T> x) {
  if constexpr (sizeof(T) == 2) {
    return T{u16(narrow_pair<T>(x, 0))};
  } else {
    return x;
  }
}

// N elements that move in one access, or in as few 16-byte accesses as can be.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Vector {
  T items[N];

  DEVICE T operator[](int i) const { return items[i]; }

  template <class Real>
  DEVICE void widen_to(Real (&values)[N]) const {
    UNROLL
    for (int i = 0; i < N; i++) values[i] = widen(items[i]);
  }

  static DEVICE Vector narrowed(const SumType<T> (&values)[N]) {
    Vector vector;
    if constexpr (sizeof(T) == 2 && N % 2 == 0) {
      u32* pairs = reinterpret_cast<u32*>(vector.items);
      UNROLL
      for (int i = 0; i < N / 2; i++) pairs[i] = narrow_pair<T>(values[2 * i], values[2 * i + 1]);
    } else {
      UNROLL
      for (int i = 0; i < N; i++) vector.items[i] = narrow<T>(values[i]);
    }
    return vector;
  }
};

// For float these are one special-function instruction each, good to about 2 units in the last place.
DEVICE float pow2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
DEVICE double pow2(double x) { return exp2(x); }
DEVICE float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
DEVICE double reciprocal(double x) { return 1 / x; }
