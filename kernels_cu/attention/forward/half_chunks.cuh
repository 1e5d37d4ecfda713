// Loads the Hopper prefill's tiles from rows of 8-byte pieces.
#include "attention/shared/half_chunks.cuh"

static_assert(!HALF_CHUNKS || !PAIRED);

// The 64 rows of a work tile from `first_row`.
template <class AnyTile>
DEVICE void gather_queries(const AttentionParams& p, const Work& work, int first_row, AnyTile& tile) {
  const Divisor& heads = p.packing.heads;  // a power of two up to 16
  auto row_at = [&](int row) {
    const int token = heads.quotient(first_row + row);
    return p.q.at<const T>(work.sequence, work.q_row + token, work.head + (row & (heads.value - 1)));
  };
  gather_half_chunks(tile, row_at, heads.quotient(16) * p.q.strides[1],
                     {0, work.tokens * int(heads.value) - first_row}, p.key_columns());
}

// Brings all the work tile's queries into L2, while their tiles are still in use.
DEVICE void prefetch_queries(const AttentionParams& p, const Work& work) {
  NO_UNROLL
  for (int row = lane_id(); row < TILE_ROWS; row += 32)
    prefetch_row<DIM>(Row(p, work, row).in<const T>(p.q, work), p.dim);
}

// The tile of K or V from `key`.
template <bool VALUES, class AnyTile>
DEVICE void gather_keys(const AttentionParams& p, const Work& work, int key, AnyTile& tile) {
  const Strided& array = VALUES ? p.v : p.k;
  const int columns = VALUES ? p.value_columns() : p.key_columns();
  const T* const start = array.at<const T>(work.sequence, work.kv_begin + key, work.kv_head);
  auto row_at = [&](int row) { return start + row * array.strides[1]; };
  gather_half_chunks(tile, row_at, 16 * array.strides[1], {work.live.begin - key, work.live.end - key},
                     columns);
}
