// Keeps the lines of each head that have the highest sums, and of equal ones the first, by radix select.
#include "sparse/pattern.cuh"

constexpr int THREADS = 1024;

struct SelectParams {
  Batch batch;
  Indices counts;  // (B, H), or null to keep `least`
  const float* sums;
  i64 sum_strides[2];
  int* lines;  // (B, H, capacity): ascending, then NO_LINE
  int heads, least, forced, capacity;
};

struct Ranks {
  const float* sums;
  int count, forced;

  // Sums are not negative, so their bits are in their order. A NaN ranks highest, after the forced lines.
  DEVICE u32 operator()(int line) const {
    const u32 bits = __float_as_uint(sums[line]);
    return line < forced ? ~0u : bits;
  }
};

// The lowest rank that is kept, and how many lines of that very rank are.
struct Threshold {
  u32 rank;
  int ties;
};

// Settles the threshold a byte at a time, from the highest.
DEVICE Threshold find_threshold(const Ranks& ranks, int kept) {
  __shared__ int histogram[256];
  __shared__ Threshold settled;
  Threshold threshold = {0, kept};
  for (int shift = 24; shift >= 0; shift -= 8) {
    if (threadIdx.x < 256) histogram[threadIdx.x] = 0;
    __syncthreads();
    for (int first = threadIdx.x; first < ranks.count; first += 8 * THREADS) {
      u32 digits[8];  // loaded together, since no load can pass an atomic
      UNROLL
      for (int i = 0; i < 8; i++) {
        digits[i] = (ranks(min(first + i * THREADS, ranks.count - 1)) ^ threshold.rank) >> shift;
      }
      UNROLL
      for (int i = 0; i < 8; i++) {
        if (digits[i] < 256 && first + i * THREADS < ranks.count) atomicAdd(&histogram[digits[i]], 1);
      }
    }
    __syncthreads();
    if (threadIdx.x == 0) {
      u32 digit = 255;
      while (digit > 0 && histogram[digit] < threshold.ties) threshold.ties -= histogram[digit--];
      settled = {threshold.rank | digit << shift, threshold.ties};
    }
    __syncthreads();
    threshold = settled;
  }
  return threshold;
}

DEVICE int warp_sum(int value) {
  return across_warp(value, [](int a, int b) { return a + b; });
}

// One block for each head. Each warp takes a run of lines, and counts what it keeps before it writes them.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    select_lines(const __grid_constant__ SelectParams p) {
  __shared__ int warp_higher[32], warp_equal[32];
  const int index = blockIdx.x / p.heads, head = blockIdx.x % p.heads, warp = warp_id();
  int* lines = p.lines + i64(blockIdx.x) * p.capacity;
  await_prior_kernel();
  const Sequence sequence = locate(p.batch, index);
  const float* sums = p.sums + index * p.sum_strides[0] + head * p.sum_strides[1] + sequence.kv_begin;
  const Ranks ranks = {sums, sequence.kv_len, p.forced};
  const i64 asked = p.counts ? p.counts.wide_at(p.counts.offset(index, head)) : 0;
  const int kept = min(max(asked, i64(p.least)), i64(min(ranks.count, p.capacity)));
  for (int i = kept + threadIdx.x; i < p.capacity; i += THREADS) lines[i] = NO_LINE;
  const Threshold threshold = find_threshold(ranks, kept);

  const int run = ceil_div(ranks.count, THREADS) * 32, end = min((warp + 1) * run, ranks.count);
  int higher = 0, equal = 0;
  for (int line = warp * run + lane_id(); line < end; line += 32) {
    higher += ranks(line) > threshold.rank, equal += ranks(line) == threshold.rank;
  }
  higher = warp_sum(higher), equal = warp_sum(equal);
  if (lane_id() == 0) warp_higher[warp] = higher, warp_equal[warp] = equal;
  __syncthreads();
  higher = warp_sum(lane_id() < warp ? warp_higher[lane_id()] : 0);
  equal = warp_sum(lane_id() < warp ? warp_equal[lane_id()] : 0);

  for (int first = warp * run; first < end; first += 32) {
    const int line = first + lane_id();
    const u32 rank = line < end ? ranks(line) : 0;
    const bool is_higher = rank > threshold.rank, is_equal = line < end && rank == threshold.rank;
    const u32 highers = __ballot_sync(ALL_LANES, is_higher), equals = __ballot_sync(ALL_LANES, is_equal);
    const int earlier_ties = equal + lanes_before(equals);
    if (is_higher || (is_equal && earlier_ties < threshold.ties)) {
      lines[higher + lanes_before(highers) + min(earlier_ties, threshold.ties)] = line;
    }
    higher += __popc(highers), equal += __popc(equals);
  }
}
