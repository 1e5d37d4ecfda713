// The operations of score and mask functions that C++ lacks, or defines otherwise. mods/graph.py says what
// each means.
//
// None of them calls a subroutine in float32, which would stop wgmma from overlapping with the softmax.
#include "common/numeric.cuh"

template <class Int>
using Unsigned = Choose<sizeof(Int) == 4, u32, u64>;

// The compiler may not fuse these, so every kernel gets the same bits from them.
DEVICE float add_rounded(float a, float b) { return __fadd_rn(a, b); }
DEVICE double add_rounded(double a, double b) { return __dadd_rn(a, b); }
DEVICE float multiply_rounded(float a, float b) { return __fmul_rn(a, b); }
DEVICE double multiply_rounded(double a, double b) { return __dmul_rn(a, b); }

// Correctly rounded, unless the divisor or the result is close to the limits of float32.
DEVICE float divide(float a, float b) {
  const float rough = reciprocal(b), inverse = fma(rough, fma(-b, rough, 1.0f), rough);
  const float first = multiply_rounded(a, inverse), refined = fma(fma(-b, first, a), inverse, first);
  return refined == refined ? refined : multiply_rounded(a, rough);
}
DEVICE double divide(double a, double b) { return a / b; }

DEVICE float square_root(float x) {
  float inverse = x;
  asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(inverse));
  const float rough = multiply_rounded(x, inverse);
  return x == 0 || x == INF ? x : fma(fma(-rough, rough, x), 0.5f * inverse, rough);
}
DEVICE double square_root(double x) { return sqrt(x); }

// An angle as a number of half turns, from -1 to 1.
DEVICE float half_turns(float angle) {
  const double turns = angle * 0.15915494309189535;
  return 2 * (turns - rint(turns));
}
DEVICE float sine(float x) { return sinpif(half_turns(x)); }
DEVICE double sine(double x) { return sin(x); }
DEVICE float cosine(float x) { return cospif(half_turns(x)); }
DEVICE double cosine(double x) { return cos(x); }

template <class Number>
DEVICE Number minimum(Number a, Number b) {
  return a < b || a != a ? a : b;
}
template <class Number>
DEVICE Number maximum(Number a, Number b) {
  return a > b || a != a ? a : b;
}
template <class Number>
DEVICE Number sign(Number x) {
  return x > 0 ? 1 : x < 0 ? -1 : x;
}

// With a branch, the compiler would divide a query's index again for each of its keys.
template <class Int>
DEVICE Int floor_divide(Int a, Int b) {
  using Size = Unsigned<Int>;
  const Size dividend = b < 0 ? -Size(a) : a, divisor = b < 0 ? -Size(b) : b + (b == 0);
  const Size flip = -Size(b < 0 ? a > 0 : a < 0);  // a negative quotient rounds down as its complement does
  return ((dividend ^ flip) / divisor ^ flip) & -Size(b != 0);
}
template <class Int>
DEVICE Int floor_remainder(Int a, Int b) {
  return b == 0 ? 0 : Unsigned<Int>(a) - Unsigned<Int>(floor_divide(a, b)) * b;
}

// The exact remainder tells where the quotient was rounded up to a whole number.
template <class Float>
DEVICE Float float_floor_divide(Float a, Float b) {
  const Float quotient = floor(divide(a, b)), rest = fma(-quotient, b, a);
  const Float sign = quotient == 0 ? a : rest;  // right for an infinite divisor
  return (b > 0 ? sign < 0 : sign > 0) ? quotient - 1 : quotient;
}
template <class Float>
DEVICE Float float_floor_remainder(Float a, Float b) {
  const Float quotient = float_floor_divide(a, b);
  return quotient == 0 ? a : fma(-quotient, b, a);  // 0 times an infinite divisor would be NaN
}

template <class Int>
DEVICE Int integer_power(Int base, Int exponent) {
  if (exponent < 0) return base == 1 || base == -1 ? (exponent & 1 ? base : 1) : 0;
  Unsigned<Int> result = 1, square = base;
  NO_UNROLL
  for (; exponent; exponent >>= 1, square *= square) result *= exponent & 1 ? square : 1;
  return result;
}

template <class Int>
DEVICE Int shift_left(Int a, Int count) {
  return Unsigned<Int>(count) < 8 * sizeof(Int) ? Unsigned<Int>(a) << count : 0;
}
template <class Int>
DEVICE Int shift_right(Int a, Int count) {
  return a >> min(Unsigned<Int>(count), Unsigned<Int>(8 * sizeof(Int) - 1));
}

// Saturates, and gives 0 for NaN.
template <class Int, class Float>
DEVICE Int truncate(Float x) {
  if (x != x) return 0;
  if constexpr (sizeof(Float) == 4) return sizeof(Int) == 4 ? __float2int_rz(x) : __float2ll_rz(x);
  return sizeof(Int) == 4 ? __double2int_rz(x) : __double2ll_rz(x);
}

// One instruction, with 11 good bits.
DEVICE float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// The library's forms of these three take tens of instructions, and a kernel has a copy for each score.
DEVICE float within_a_turn(float angle) {
  const float turns = rint(angle * 0.15915494f);
  return fma(turns, 1.7484555e-7f, fma(turns, -6.2831855f, angle));  // 2 pi, in two parts
}
DEVICE float fast_log1p(float x) { return fabs(x) < 0x1p-8f ? fma(-0.5f * x, x, x) : __logf(1 + x); }
DEVICE float fast_power(float base, float exponent) {
  const float size = exponent == 0 || base == 1 ? 1 : pow2(exponent * __log2f(fabs(base)));
  const float rest = fma(floor(0.5f * exponent), -2.0f, exponent);
  return base < 0 && rest != 0 ? (rest == 1 ? -size : NOT_A_NUMBER) : size;
}

// An index along an axis of a captured array. One that is out of range is bad, and is not followed.
//
// A load that differs for each pair is written in PTX, at half the instructions. The others are not, because
// the compiler shares no asm statement among the pairs of a query or of a key.
template <bool EACH_PAIR>
struct CheckedIndex {
  u32 value;
  bool bad;

  DEVICE CheckedIndex(int index, int length) {
    value = index < 0 ? u32(index) + length : index;
    if (EACH_PAIR) asm("min.u32 %0, %1, %2;" : "=r"(value) : "r"(index), "r"(u32(index) + length));
    bad = value >= length;
    if (!EACH_PAIR) value = min(value, length - 1);
  }
  DEVICE CheckedIndex(i64 index, int length)
      : CheckedIndex(index == int(index) ? int(index) : length, length) {}

  DEVICE char* step(char* address, i64 stride) const { return address + value * stride; }
  DEVICE char* step(char* address, u32 stride) const {
    if (!EACH_PAIR) return address + u64(value) * stride;
    asm("mad.wide.u32 %0, %1, %2, %0;" : "+l"(address) : "r"(value), "r"(stride));
    return address;
  }
};

// A bad entry of a float type is NaN.
template <class Item, bool EACH_PAIR>
DEVICE Item read_entry(const char* address, bool bad) {
  using Bits =
      Choose<sizeof(Item) == 8, u64, Choose<sizeof(Item) == 4, u32, Choose<sizeof(Item) == 2, u16, u8>>>;
  Choose<sizeof(Item) == 8, u64, u32> bits = Bits(~0ull);
#define READ(TYPE, REGISTER)                                                             \
  asm("{ .reg .pred good; setp.eq.b32 good, %2, 0; @good ld.global." TYPE " %0, [%1]; }" \
      : REGISTER(bits)                                                                   \
      : "l"(address), "r"(int(bad)))
  if constexpr (!EACH_PAIR) {
    __builtin_assume(__isGlobal(address));
    const Bits loaded = *reinterpret_cast<const Bits*>(address);
    bits = bad ? bits : loaded;
  }
  if constexpr (EACH_PAIR && sizeof(Item) == 1) READ("u8", "+r");
  if constexpr (EACH_PAIR && sizeof(Item) == 2) READ("u16", "+r");
  if constexpr (EACH_PAIR && sizeof(Item) == 4) READ("b32", "+r");
  if constexpr (EACH_PAIR && sizeof(Item) == 8) READ("b64", "+l");
#undef READ
  Item item;
  memcpy(&item, &bits, sizeof(item));
  return item;
}
