// Names that every kernel uses. The host defines ARCH, the compute capability whose code paths to take.
#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")  // less code to compile, and fewer registers

using i8 = signed char;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;

constexpr u32 ALL_LANES = ~0u;

template <class A, class B>
constexpr bool SAME = false;
template <class A>
constexpr bool SAME<A, A> = true;

template <bool FIRST, class A, class B>
struct Choice {
  using type = A;
};
template <class A, class B>
struct Choice<false, A, B> {
  using type = B;
};
template <bool FIRST, class A, class B>
using Choose = typename Choice<FIRST, A, B>::type;

template <class Int>
DEVICE constexpr Int ceil_div(Int a, Int b) {
  return (a + b - 1) / b;
}

// Division by a run-time constant as a multiplication, exact for 0 <= n < 2^31.
struct Divisor {
  int value;
  u32 multiplier;
  int shift;

  DEVICE int quotient(int n) const { return u64(u32(n)) * multiplier >> shift; }
};

DEVICE int lane_id() {
  u32 thread = threadIdx.x;
#ifdef FEW_SPARE_REGISTERS  // stops the compiler from keeping all that follows from it through every loop
  asm volatile("" : "+r"(thread));
#endif
  return thread % 32;
}

// The shuffle tells the compiler that all lanes agree, so the value can live in a uniform register.
DEVICE int uniform(int value) { return __shfl_sync(ALL_LANES, value, 0); }
DEVICE int warp_id() { return uniform(threadIdx.x / 32); }

// Combines a value across a warp, for every lane.
template <class Value, class Combine>
DEVICE Value across_warp(Value value, Combine combine) {
  UNROLL
  for (int distance = 16; distance; distance /= 2)
    value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
  return value;
}

#if ARCH >= 80
DEVICE int warp_min(int value) { return __reduce_min_sync(ALL_LANES, value); }
DEVICE int warp_max(int value) { return __reduce_max_sync(ALL_LANES, value); }
#else
DEVICE int warp_min(int value) {
  return across_warp(value, [](int a, int b) { return min(a, b); });
}
DEVICE int warp_max(int value) {
  return across_warp(value, [](int a, int b) { return max(a, b); });
}
#endif

DEVICE void prefetch_line(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// From Hopper on, kernels use programmatic dependent launch (PDL): one may start before the previous one has
// finished. So it must call this before it touches global memory. Only decode.cu reads earlier, and says
// there why it may.
DEVICE void await_prior_kernel() {
#if ARCH >= 90
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif
}
