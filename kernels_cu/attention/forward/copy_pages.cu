// Copies each sequence's live keys and values from their pages to contiguous rows, a warp to each key. Float8
// becomes TARGET, which holds each value exactly.
//
// The first `batch.count` blocks find the copies' lengths. A bad page or length gives -1, so that the kernel
// which reads the copies gives that sequence NaN.
#include "common/batch.cuh"
#include "common/numeric.cuh"
#include "common/strided.cuh"

constexpr int WARPS = 8, WIDTH = 16 / sizeof(TARGET);  // the columns of a chunk
using Chunk = Vector<STORED, WIDTH>;

struct CopiedArray {
  Strided cache, copy;  // (page or sequence, row, head, column)
  Divisor chunks;       // of a head
};

struct CopyPagesParams {
  Batch batch;
  CopiedArray k, v;
  int* lengths;
  Divisor sequence_blocks;
  int kv_heads, left;
  int min_queries;  // sequences with fewer are left to another kernel
};

class PagedSequence {
  const Batch& batch;

 public:
  Sequence keys;
  int first_live;

  DEVICE PagedSequence(const CopyPagesParams& p, int index) : batch(p.batch) {
    const i64 queries =
        batch.q_offsets ? i64(batch.q_offsets(index + 1)) - batch.q_offsets(index) : batch.q_rows;
    keys = with_keys(batch, index, 0, 0);
    first_live = queries < p.min_queries ? keys.kv_len : max(keys.kv_len - queries - p.left, 0ll);
  }

  DEVICE int page(int key) const {
    return batch.page_table(keys.index, batch.page_size.quotient(keys.kv_begin + key));
  }
  DEVICE int row(int key) const {
    const int column = keys.kv_begin + key;
    return column - batch.page_size.quotient(column) * batch.page_size.value;
  }
};

DEVICE void find_length(const CopyPagesParams& p, const PagedSequence& sequence) {
  bool bad = sequence.keys.bad;
#pragma unroll 8
  for (int key = sequence.first_live + threadIdx.x; key < sequence.keys.kv_len; key += 32 * WARPS)
    bad |= !within(sequence.page(key), p.batch.pages);
  bad = __syncthreads_or(bad);
  if (threadIdx.x == 0) p.lengths[sequence.keys.index] = bad ? -1 : sequence.keys.kv_len;
}

DEVICE Vector<TARGET, WIDTH> converted(const Chunk& chunk) {
  if constexpr (SAME<STORED, TARGET>) {
    return reinterpret_cast<const Vector<TARGET, WIDTH>&>(chunk);
  } else {
    float values[WIDTH];
    chunk.widen_to(values);
    return Vector<TARGET, WIDTH>::narrowed(values);
  }
}

DEVICE void copy_key(const CopiedArray& array, int kv_heads, int page, int row, int sequence, int key) {
  constexpr int BATCH = 4;  // of loads, before the first store
  const int count = kv_heads * array.chunks.value;
  auto head = [&](int n) { return array.chunks.quotient(n); };
  auto column = [&](int n) { return n - head(n) * array.chunks.value; };
  for (int first = lane_id(); first < count; first += 32 * BATCH) {
    Chunk chunks[BATCH];
    UNROLL
    for (int i = 0; i < BATCH; i++) {
      const int n = min(first + 32 * i, count - 1);
      chunks[i] = reinterpret_cast<const Chunk*>(array.cache.at<const STORED>(page, row, head(n)))[column(n)];
    }
    UNROLL
    for (int i = 0, n = first; i < BATCH; i++, n += 32) {
      auto* to = reinterpret_cast<Vector<TARGET, WIDTH>*>(array.copy.at<TARGET>(sequence, key, head(n)));
      if (n < count) to[column(n)] = converted(chunks[i]);
    }
  }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS)
    copy_pages(const __grid_constant__ CopyPagesParams p) {
  const int block = blockIdx.x - p.batch.count;
  const int index = block < 0 ? blockIdx.x : p.sequence_blocks.quotient(block);
  await_prior_kernel();
  const PagedSequence sequence(p, index);
  if (block < 0) return find_length(p, sequence);

  const int key = (block - index * p.sequence_blocks.value) * WARPS + warp_id();
  if (key < sequence.first_live || key >= sequence.keys.kv_len) return;
  const int page = sequence.page(key), row = sequence.row(key);
  if (!within(page, p.batch.pages)) return;
  copy_key(p.k, p.kv_heads, page, row, index, key);
  copy_key(p.v, p.kv_heads, page, row, index, key);
}
