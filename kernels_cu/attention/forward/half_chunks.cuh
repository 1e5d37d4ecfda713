// Gathers a tile whose rows are only whole pieces of 8 bytes, as at head dim 100, which TMA cannot take.
//
// The loading warp does not wait for its copies, so the consumers fence them before a product.
#include "attention/shared/work.cuh"
#include "common/shared.cuh"

constexpr bool HALF_CHUNKS = PIECE_BYTES == 8;
static_assert(!HALF_CHUNKS || (SOURCE == CONTIGUOUS && sizeof(Stored) == 2 && !PAIRED));

// One warp calls it. `row_at` gives the start of each of the first 16 rows, and 16 rows on is `stride`
// elements further. Rows that are not `live`, and columns from `columns` on, become zeros.
template <int ROWS, int COLUMNS, class Item, class RowAt>
DEVICE void gather_half_chunks(Tile<ROWS, COLUMNS, Item>& tile, RowAt row_at, i64 stride, Range live,
                               int columns) {
  const int piece = lane_id() % 16, column = piece * CHUNK / 2;
  auto gather = [&](auto is_live) {
    NO_UNROLL
    for (int row = lane_id() / 16; row < 16; row += 2) {
      const T* from = row_at(row) + column;
      const u32 to = tile.address() + swizzled(row, piece / 2) + piece % 2 * 8;
      UNROLL
      for (int first = 0; first < ROWS; first += 16, from += stride) {
        UNROLL
        for (int panel = 0; panel < tile.PANELS; panel++) {
          copy_piece<8>(to + first * 128 + panel * tile.PANEL_BYTES, from + panel * PANEL,
                        !is_live(first + row) || panel * PANEL + column >= columns);
        }
      }
    }
  };
  // Testing each row would add half to the instructions, which this warp has no time for.
  if (live.holds(0, ROWS)) {
    gather([](int) { return true; });
  } else {
    gather([&](int row) { return live.holds(row); });
  }
}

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
  for (int row = lane_id(); row < TILE_ROWS; row += 32) {
    const T* const start = Row(p, work, row).in<const T>(p.q, work);
    UNROLL
    for (int column = 0; column <= DIM; column += PANEL) prefetch_line(start + min(column, p.dim - 1));
  }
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
