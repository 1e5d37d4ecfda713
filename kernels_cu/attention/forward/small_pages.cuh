// Gathers a tile of K or V from pages that are too small for TMA.
//
// One warp does it, and beside busy consumers that warp issues an instruction every five cycles or so. Hence
// a row's place is one 32-bit number, in 16-byte chunks from the start of the cache.
#include "attention/shared/keys.cuh"
#include "common/shared.cuh"

class PagedRows {
  static constexpr u32 ABSENT = ~0u;
  static constexpr int PER_CHUNK = 16 / sizeof(Stored);
  u32 places[KEYS / 32];  // of 32 rows each. Eight lanes hold the rows that they will copy together
  PendingIndex pages[KEYS / 32];

 public:
  // Starts reading the page table.
  DEVICE PagedRows(const AttentionParams& p, const Work& work, const Strided& array, int first_key) {
    const Batch& batch = p.batch;
    const Range live = work.live;
    const int begin = work.kv_begin, own = first_key + lane_id() % 8 * 4 + lane_id() / 8;
    const i64 table = batch.page_table.offset(work.sequence);
    const u32 row_stride = u64(array.strides[1]) / PER_CHUNK;
    UNROLL
    for (int i = 0; i < KEYS / 32; i++) {
      const int column = begin + own + 32 * i, entry = batch.page_size.quotient(column);
      places[i] = (column - entry * batch.page_size.value) * row_stride;
      pages[i] = live.holds(own + 32 * i)
                     ? batch.page_table.request(table + entry * batch.page_table.strides[1])
                     : PendingIndex{-1};
    }
  }

  // Waits for its entries. This comes before gather().
  DEVICE void resolve(const Batch& batch, const Strided& array) {
    const u32 page_stride = u64(array.strides[0]) / PER_CHUNK;
    UNROLL
    for (int i = 0; i < KEYS / 32; i++)
      places[i] = within(pages[i].value(), batch.pages) ? places[i] + pages[i].low * page_stride : ABSENT;
  }

  // Absent rows, and columns from `columns` on, become zeros.
  template <class AnyTile>
  DEVICE void gather(AnyTile& tile, const Strided& array, int kv_head, int columns) const {
    const int chunk = lane_id() % 8;
    const uint4* start = reinterpret_cast<const uint4*>(array.at<const Stored>(0, 0, kv_head)) + chunk;
    asm("" : "+l"(start));  // or the compiler adds its parts anew for each row
    UNROLL
    for (int row = 0; row < KEYS; row += 4) {
      const u32 place = __shfl_sync(ALL_LANES, places[row / 32], row % 32 / 4, 8);
      UNROLL
      for (int panel = 0; panel < AnyTile::PANELS; panel++) {
        copy_async(tile.address(row / 8 * 8, panel) + swizzled(row % 8 + lane_id() / 8, chunk),
                   start + place + 8 * panel, place == ABSENT || (8 * panel + chunk) * PER_CHUNK >= columns);
      }
    }
  }
};
