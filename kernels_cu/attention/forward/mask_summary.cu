// Summarises a mask, a block to each group of queries.
#include "attention/shared/mask_summary.cuh"

struct SummaryParams {
  Strided mask;  // (sequence, head, query, key)
  u32* words;
  int heads, groups, queries, keys;
  Divisor keys_per_bit;
};

extern "C" __global__ void __launch_bounds__(128) summarize_mask(const __grid_constant__ SummaryParams p) {
  constexpr int STEP = VECTORS ? 16 : 1;
  __shared__ u32 words[SUMMARY_WORDS];
  if (threadIdx.x < SUMMARY_WORDS) words[threadIdx.x] = 0;
  __syncthreads();
  await_prior_kernel();

  const int matrix = blockIdx.x / p.groups, first = blockIdx.x % p.groups * SUMMARY_ROWS;
  const u8* rows = p.mask.at<const u8>(matrix / p.heads, matrix % p.heads, first);
  for (int key = threadIdx.x * STEP; key < p.keys; key += blockDim.x * STEP) {
    u32 any = 0;
    UNROLL
    for (int row = 0; row < SUMMARY_ROWS; row++) {
      const u8* at = rows + min(row, p.queries - 1 - first) * p.mask.strides[2] + key * p.mask.strides[3];
      const uint4 bytes = VECTORS ? *reinterpret_cast<const uint4*>(at) : uint4{*at};
      any |= bytes.x | bytes.y | bytes.z | bytes.w;
    }
    const int bit = p.keys_per_bit.quotient(key);
    if (any) atomicOr(&words[bit / 32], 1u << bit % 32);
  }
  __syncthreads();
  if (threadIdx.x < SUMMARY_WORDS)
    p.words[i64(blockIdx.x) * SUMMARY_WORDS + threadIdx.x] = words[threadIdx.x];
}
