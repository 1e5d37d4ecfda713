// Turns the block lists of a sparse index into the backward pass's tile map, a warp to each list. A tile is
// full if the list is seen to name each of its keys once. The kernel also marks the keys that some query
// sees, since the others may hold anything. Both start as zeros.
#include "attention/backward/listed_blocks.cuh"
#include "attention/backward/params.cuh"

constexpr int WARPS = 4;

extern "C" __global__ void __launch_bounds__(32 * WARPS)
    map_blocks(const __grid_constant__ BackwardParams g) {
  const AttentionParams& p = g.attention;
  const Batch& batch = p.batch;
  const int heads = g.schedule.kv_heads * g.schedule.group.value,
            blocks = ceil_div(p.sparse.row_groups, WARPS);
  const int index = blockIdx.x / blocks / heads, head = blockIdx.x / blocks % heads;
  const int row_group = blockIdx.x % blocks * WARPS + warp_id(), query = row_group * SPARSE_BLOCK;
  await_prior_kernel();

  // The tile scheduler finds bad query offsets, and then reads nothing that is written here.
  const i64 claimed =
      batch.q_offsets ? i64(batch.q_offsets(index + 1)) - batch.q_offsets(index) : batch.q_rows;
  if (claimed > batch.q_rows || query >= claimed || row_group >= p.sparse.row_groups) return;
  const Sequence sequence = with_keys(batch, index, 0, claimed);
  const int position = sequence.kv_len - sequence.q_len + query,
            queries = min(sequence.q_len - query, SPARSE_BLOCK);
  const Range seen = {max(position - p.left, 0), min(position + queries + p.right, sequence.kv_len)};
  const BlockList list(p.sparse, index, head, row_group, sequence.kv_len);
  u8* const listed = g.listed_keys.at<u8>(index, g.schedule.group.quotient(head), sequence.kv_begin);
  const bool ascending = list.is_ascending();

  for (int first = 0; first < list.count; first += 32) {
    const int start = list[first + lane_id()];
    const Range own = {max(start, seen.begin), min(start + SPARSE_BLOCK, seen.end)};
    for (int tile = own.begin / KEYS; own.begin < own.end && tile * KEYS < own.end; tile++) {
      TileBits* line = p.tile_map.line(index, head, sequence.kv_begin / KEYS + tile);
      atomicOr(&line[row_group / 32].shown, 1u << row_group % 32);
      if (ascending && list.covers(first + lane_id(), tile * KEYS))
        atomicOr(&line[row_group / 32].full, 1u << row_group % 32);
    }
    for (u32 lanes = __ballot_sync(ALL_LANES, own.begin < own.end); lanes; lanes &= lanes - 1) {
      const int lane = __ffs(lanes) - 1, end = __shfl_sync(ALL_LANES, own.end, lane);
      for (int key = __shfl_sync(ALL_LANES, own.begin, lane) + lane_id(); key < end; key += 32)
        listed[key] = 1;
    }
  }
}
