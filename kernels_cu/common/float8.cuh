// Rounds to float8 (e4m3): to nearest even, and saturating at 448. Every NaN becomes 0x7f.
#include "common/numeric.cuh"

#if CONVERTS_FLOAT8
DEVICE u16 e4m3_pair(float low, float high) {
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(low), "f"(high));
  return pair;
}

// The first value is the lowest byte. In one statement, joining the halves costs no instruction.
DEVICE u32 e4m3_quad(float a, float b, float c, float d) {
  u32 quad;
  asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;"
      "  cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; mov.b32 %0, {low, high}; }"
      : "=r"(quad)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return quad;
}
#else
DEVICE u32 e4m3_bits(float x) {
  const float size = fminf(fabsf(x), 448);
  // Under 2^-6 the step is 2^-9, which is float's at 2^14, so the addition rounds.
  const u32 subnormal = __float_as_uint(size + 0x1p14f) & 15;
  const u32 rebiased = __float_as_uint(size) - ((127 - 7) << 23);
  const u32 normal = (rebiased + 0x7ffff + (rebiased >> 20 & 1)) >> 20;
  return x != x ? 0x7f : (__float_as_uint(x) >> 24 & 0x80) | (size < 0x1p-6f ? subnormal : normal);
}

DEVICE u16 e4m3_pair(float low, float high) { return e4m3_bits(low) | e4m3_bits(high) << 8; }
DEVICE u32 e4m3_quad(float a, float b, float c, float d) {
  return e4m3_pair(a, b) | u32(e4m3_pair(c, d)) << 16;
}
#endif
