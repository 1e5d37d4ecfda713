// From vertical and diagonal lines to the lists of blocks and columns of a sparse index.
#include "sparse/pattern.cuh"

struct SortParams {
  Indices lines;  // (B, H, width)
  int* sorted;
  int heads, width, limit;  // lines from `limit` on become NO_LINE
};

// Each thread counts the lines that come before its own. That is quadratic, but a head has a few thousand.
extern "C" __global__ void __launch_bounds__(128) sort_lines(const __grid_constant__ SortParams p) {
  __shared__ int others[128];
  const int pieces = ceil_div(p.width, 128), head = blockIdx.x / pieces;
  const int own = blockIdx.x % pieces * 128 + threadIdx.x;
  auto read = [&](int i) {
    const i64 line =
        i < p.width ? p.lines.wide_at(p.lines.offset(head / p.heads, head % p.heads, i)) : NO_LINE;
    return line > -NO_LINE && line < p.limit ? int(line) : NO_LINE;
  };
  await_prior_kernel();
  const int line = read(own);
  int rank = 0;
  for (int first = 0; first < p.width; first += 128) {
    others[threadIdx.x] = read(first + threadIdx.x);
    __syncthreads();
    for (int i = 0; i < 128; i++) rank += first + i < own ? others[i] <= line : others[i] < line;
    __syncthreads();
  }
  if (own < p.width) p.sorted[i64(head) * p.width + rank] = line;
}

// Yields the fewest blocks that cover the diagonals of the 64 positions before `end`, from left to right.
class BlockIterator {
  const int* distances;  // ascending, so they are taken from the back
  int left = 0, kv_len, covered = 0;
  i64 end;

 public:
  DEVICE BlockIterator(const int* distances, int width, i64 end, int kv_len)
      : distances(distances), kv_len(kv_len), end(end) {
    while (left < width) {  // distances from `end` on lead to no key
      const int middle = (left + width) / 2;
      if (distances[middle] < end) {
        left = middle + 1;
      } else {
        width = middle;
      }
    }
  }

  DEVICE int next() {
    while (left > 0) {
      const i64 wanted = max(end - distances[--left] - BLOCK, 0ll);
      if (wanted + BLOCK <= covered) continue;
      if (wanted >= kv_len || covered >= kv_len) break;
      covered = max(covered, int(wanted)) + BLOCK;
      return covered - BLOCK;
    }
    left = 0;
    return NO_LINE;
  }
};

struct ListKind {
  const int* lines;  // (B, H, width), ascending
  int* counts;       // (B, H, groups)
  int* entries;      // (B, H, groups, capacity)
  int width, capacity;
};

struct ListParams {
  Batch batch;
  Indices q_lens;
  ListKind blocks, columns;
  i64 sequence_stride;  // of the counts
  int heads, groups, causal, after_keys;
};

// Each lane produces one of `count` lists. They swap entries through `tile`, so that the warp writes whole
// runs. Returns the length of the lane's own list.
DEVICE int write_blocks(BlockIterator iterator, const ListKind& kind, i64 first_list, int count) {
  __shared__ int tile[32][33];
  const int lane = lane_id();
  int listed = 0;
  for (int first = 0; first < kind.capacity; first += 32) {
    const bool padding = __all_sync(ALL_LANES, listed < first);
    for (int i = 0; i < 32 && !padding; i++) {
      const int entry = iterator.next();
      listed += entry != NO_LINE;
      tile[lane][i] = entry != NO_LINE ? entry : 0;
    }
    __syncwarp();
    if (first + lane < kind.capacity) {
      int* entry = kind.entries + first_list * kind.capacity + first + lane;
      for (int list = 0; list < count; list++, entry += kind.capacity)
        *entry = padding ? 0 : tile[list][lane];
    }
    __syncwarp();
  }
  if (lane < count) kind.counts[first_list + lane] = listed;
  return listed;
}

// Whether one of `count` ascending blocks holds `key`.
DEVICE bool in_a_block(const int* blocks, int count, int key) {
  int before = 0;  // blocks that start at or before the key
  for (int step = count ? 1 << (31 - __clz(count)) : 0; step; step /= 2) {
    if (before + step <= count && blocks[before + step - 1] <= key) before += step;
  }
  return before && key - blocks[before - 1] < BLOCK;
}

// The whole warp lists each vertical before `end` that lies in no block, once.
DEVICE void write_columns(const ListKind& kind, const int* verticals, i64 list, int end, const int* blocks,
                          int block_count) {
  int* const entries = kind.entries + list * kind.capacity;
  int listed = 0;
  for (int first = 0; first < kind.width && verticals[first] < end; first += 32) {
    const int i = first + lane_id(), key = i < kind.width ? verticals[i] : NO_LINE;
    const bool kept =
        within(key, end) && (i == 0 || verticals[i - 1] != key) && !in_a_block(blocks, block_count, key);
    const u32 keepers = __ballot_sync(ALL_LANES, kept);
    if (kept) entries[listed + lanes_before(keepers)] = key;
    listed += __popc(keepers);
  }
  for (int i = listed + lane_id(); i < kind.capacity; i += 32) entries[i] = 0;
  if (lane_id() == 0) kind.counts[list] = listed;
}

// A warp takes 32 neighbouring groups of a head.
extern "C" __global__ void __launch_bounds__(32) write_lists(const __grid_constant__ ListParams p) {
  const int pieces = ceil_div(p.groups, 32), head = blockIdx.x / pieces,
            first_group = blockIdx.x % pieces * 32;
  const int index = head / p.heads, count = min(p.groups - first_group, 32);
  const i64 first_list = index * p.sequence_stride + i64(head % p.heads) * p.groups + first_group;
  await_prior_kernel();
  const Sequence sequence = locate(p.batch, index);
  const int q_len = p.q_lens ? p.q_lens(index) : sequence.q_len;
  const i64 first_row = i64(first_group + lane_id()) * BLOCK;
  const int kv_len = first_row < q_len && q_len <= p.batch.q_rows ? sequence.kv_len : 0;
  const i64 end = first_row + BLOCK + kv_len - (p.after_keys ? 0 : q_len);

  const BlockIterator iterator(p.blocks.lines + i64(head) * p.blocks.width, p.blocks.width, end, kv_len);
  const int block_count = write_blocks(iterator, p.blocks, first_list, count);
  const int columns_end = p.causal && end < kv_len ? max(end, 0ll) : kv_len;
  for (int i = 0; i < count; i++) {
    write_columns(p.columns, p.columns.lines + i64(head) * p.columns.width, first_list + i,
                  __shfl_sync(ALL_LANES, columns_end, i),
                  p.blocks.entries + (first_list + i) * p.blocks.capacity,
                  __shfl_sync(ALL_LANES, block_count, i));
  }
}
