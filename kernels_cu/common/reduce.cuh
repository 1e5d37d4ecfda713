// Combines values across some of a warp's lanes, or across a block, in a fixed order.
#include "common/base.cuh"

// Combines the values of a group of `lanes` threads, a power of two. The whole warp must call it.
template <class Real, class Combine>
DEVICE Real over_lanes(Real value, int lanes, Combine combine) {
  UNROLL
  for (int distance = 1; distance < 32; distance *= 2) {
    if (distance < lanes) value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
  }
  return value;
}

template <class Real>
DEVICE Real sum_over_lanes(Real sum, int lanes) {
  return over_lanes(sum, lanes, [](Real a, Real b) { return a + b; });
}

// Sums over a group of `size` threads: a whole block, or a power of two inside a warp. `warp_sums` is in
// shared memory.
template <class Real, int N>
DEVICE void sum_over_group(Real (&sums)[N], int size, Real (&warp_sums)[N][32]) {
  UNROLL
  for (int i = 0; i < N; i++) sums[i] = sum_over_lanes(sums[i], size);
  if (size <= 32) return;
  UNROLL
  for (int i = 0; i < N; i++) {
    if (lane_id() == 0) warp_sums[i][threadIdx.x / 32] = sums[i];
  }
  __syncthreads();
  UNROLL
  for (int i = 0; i < N; i++)
    sums[i] = sum_over_lanes(lane_id() < size / 32 ? warp_sums[i][lane_id()] : 0, 32);
}
