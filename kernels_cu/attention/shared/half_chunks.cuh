// Gathers a tile whose rows are only whole pieces of 8 bytes, as at head dim 100, which TMA cannot take.
#include "attention/shared/work.cuh"
#include "common/shared.cuh"

constexpr bool HALF_CHUNKS = PIECE_BYTES == 8;
static_assert(!HALF_CHUNKS || (SOURCE == CONTIGUOUS && sizeof(Stored) == 2));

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

// Into L2. Such a row may start anywhere in a line.
template <int COLUMNS>
DEVICE void prefetch_row(const T* start, int columns) {
  UNROLL
  for (int column = 0; column <= COLUMNS; column += PANEL) prefetch_line(start + min(column, columns - 1));
}
