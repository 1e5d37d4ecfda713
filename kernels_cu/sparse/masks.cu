// From a mask of blocks to a sparse index, and from a sparse index to a mask of keys.
#include "sparse/pattern.cuh"

struct BlockMaskParams {
  const u8* mask;  // (B, H, groups, blocks)
  i64 strides[4];
  int* block_count;
  int* block_offset;
  int* column_count;
  int heads, groups, blocks;
};

// One warp for each list.
extern "C" __global__ void __launch_bounds__(32) list_blocks(const __grid_constant__ BlockMaskParams p) {
  const int list = blockIdx.x, head = list / p.groups;
  const u8* row =
      p.mask + head / p.heads * p.strides[0] + head % p.heads * p.strides[1] + list % p.groups * p.strides[2];
  int* offsets = p.block_offset + i64(list) * p.blocks;
  await_prior_kernel();
  int count = 0;
  for (int first = 0; first < p.blocks; first += 32) {
    const int block = first + lane_id();
    const bool kept = block < p.blocks && row[block * p.strides[3]];
    const u32 ballot = __ballot_sync(ALL_LANES, kept);
    if (kept) offsets[count + lanes_before(ballot)] = block * BLOCK;
    count += __popc(ballot);
  }
  for (int i = count + lane_id(); i < p.blocks; i += 32) offsets[i] = 0;
  if (lane_id() == 0) p.block_count[list] = count, p.column_count[list] = 0;
}

struct MaskParams {
  Indices block_count, block_offset, column_count, column_index;
  u8* mask;  // (B, H, q_len, kv_len)
  i64 sequence_stride;
  int block_capacity, column_capacity, heads, q_len, kv_len;
};

// One block for each list. It marks the keys in the first of the list's rows, and copies that to the others.
extern "C" __global__ void __launch_bounds__(256) fill_mask(const __grid_constant__ MaskParams p) {
  const int groups = ceil_div(p.q_len, BLOCK), group = blockIdx.x % groups;
  const int index = blockIdx.x / groups / p.heads, head = blockIdx.x / groups % p.heads;
  u8* row = p.mask + index * p.sequence_stride + (i64(head) * p.q_len + group * BLOCK) * p.kv_len;
  auto mark = [&](const Indices& counts, const Indices& entries, int capacity, int width) {
    const int count = counts(index, head, group);
    for (int i = threadIdx.x; i < count && count <= capacity; i += 256) {
      const int start = entries(index, head, group, i);
      if (!within(start, p.kv_len)) continue;
      for (int key = start; key < min(start + width, p.kv_len); key++) row[key] = 1;
    }
  };
  await_prior_kernel();
  for (int key = threadIdx.x; key < p.kv_len; key += 256) row[key] = 0;
  __syncthreads();
  mark(p.block_count, p.block_offset, p.block_capacity, BLOCK);
  mark(p.column_count, p.column_index, p.column_capacity, 1);
  __syncthreads();
  for (int key = threadIdx.x; key < p.kv_len; key += 256) {
    const u8 listed = row[key];
    for (int i = 1; i < min(p.q_len - group * BLOCK, BLOCK); i++) row[i64(i) * p.kv_len + key] = listed;
  }
}
