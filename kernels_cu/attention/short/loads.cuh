// What the kernels for short sequences read: tiles of consecutive rows, and the entries of a bias and a mask.
#include "attention/shared/rules.cuh"
#include "attention/shared/work.cuh"
#include "attention/short/tile_scheduler.cuh"
#include "common/mma.cuh"

// The block fills a tile, in pieces of PIECE_BYTES. What is not in `rows` and `columns` becomes zero.
template <class AnyTile>
DEVICE void load_tile(AnyTile& tile, const T* first, i64 stride, Range rows, int columns) {
  constexpr int ROWS = AnyTile::PANEL_BYTES / 128, ROW_BYTES = AnyTile::WIDTH * sizeof(T);
  constexpr u32 LANES = (ROW_BYTES < 128 ? ROW_BYTES : 128) / PIECE_BYTES, STEP = 32 * WARPS / LANES;
  const u32 own_row = threadIdx.x / LANES, own_byte = threadIdx.x % LANES * PIECE_BYTES;
  const char* from = reinterpret_cast<const char*>(first + own_row * stride) + own_byte;
  const u32 count = max(rows.end - rows.begin, 0), place = own_row - rows.begin;
  UNROLL
  for (u32 row = 0; row < ROWS; row += STEP, from += STEP * sizeof(T) * stride) {
    if (row + STEP > ROWS && row + own_row >= ROWS) break;
    UNROLL
    for (int panel = 0; panel < AnyTile::PANELS; panel++) {
      const u32 byte = 128 * panel + own_byte;
      if (128 * panel + LANES * PIECE_BYTES > ROW_BYTES && byte >= ROW_BYTES) break;
      const u32 to =
          tile.address(row / 8 * 8, panel) + swizzled(row % 8 + own_row, own_byte / 16) + own_byte % 16;
      copy_piece<PIECE_BYTES>(to, from + 128 * panel,
                              place + row >= count || (PADDED && byte >= columns * sizeof(T)));
    }
  }
}

// A thread's entries of the bias and the mask, for 16 x N scores.
template <int N>
struct HeldEntries {
  Real biases[2][N / 4] = {};
  u32 shown[2] = {};

  template <class AnyWork>
  DEVICE Real bias(const AttentionParams&, const AnyWork&, Pair, int half, int i) const {
    return biases[half][i];
  }
  template <class AnyWork>
  DEVICE bool mask(const AttentionParams&, const AnyWork&, Pair, int half, int i) const {
    return !MASK || shown[half] & 1u << i;
  }
};

// Keeps the entries for a warp's M_TILES of scores in registers, and reads them only when they change.
template <int M_TILES, int N, bool KEYS_ARE_ROWS>
class EntryCache {
  using Layout = Accumulator<N>;
  const Bias* bias = nullptr;
  const u8* mask = nullptr;
  int queries = 0;

 public:
  HeldEntries<N> m_tiles[M_TILES];

  // For the tile that starts at the pair `at`, and the warp's part of it from `row` and `column`.
  DEVICE void refresh(const AttentionParams& p, const ShortSchedule& schedule, Pair at, int row, int column) {
    const int left = min(p.batch.q_rows - at.query, TILE_ROWS);
    const bool moved = left != queries;
    queries = left;
    auto read = [&](const Strided& array, const Divisor& period, auto*& held, auto keep) {
      const auto* previous = held;
      held = corner(array, period, at, held);
      if (moved || held != previous) for_each(p, array, held, row, column, keep);
    };
    if (HAS_BIAS) {
      read(p.bias, schedule.bias_period, bias,
           [](HeldEntries<N>& own, int half, int i, Bias x) { own.biases[half][i] = widen(x); });
    }
    if (MASK) {
      read(p.mask, schedule.mask_period, mask, [](HeldEntries<N>& own, int half, int i, u8 x) {
        own.shown[half] = (i ? own.shown[half] : 0) | (x ? 1u << i : 0);
      });
    }
  }

 private:
  template <class Item>
  static DEVICE const Item* corner(const Strided& array, const Divisor& period, Pair at, const Item*) {
    return array.at<Item>(at.sequence - period.quotient(at.sequence) * period.value, at.head, at.query);
  }

  // A pair past the array's edge borrows the nearest entry.
  template <class Item, class Keep>
  DEVICE void for_each(const AttentionParams& p, const Strided& array, const Item* corner, int row,
                       int column, Keep keep) {
    row += Layout::row(0), column += Layout::first_column();
    asm volatile("" : "+r"(row), "+r"(column));  // or else every offset would be kept in registers
    const int last_row = (KEYS_ARE_ROWS ? p.batch.capacity : queries) - 1;
    const int last_column = (KEYS_ARE_ROWS ? queries : p.batch.capacity) - 1;
    const i64 row_stride = array.strides[2 + KEYS_ARE_ROWS], column_stride = array.strides[3 - KEYS_ARE_ROWS];
    UNROLL
    for (int r = 0; r < 2 * M_TILES; r++) {
      const Item* own = corner + min(row + 8 * r, last_row) * row_stride;
      UNROLL
      for (int i = 0; i < N / 4; i++)
        keep(m_tiles[r / 2], r % 2, i,
             own[u32(min(column + Layout::column_step(i), last_column)) * column_stride]);
    }
  }
};
