// The key sources: contiguous, paged and sparse. From a tile's column to a key's position, and then to
// memory.
#include "attention/shared/work.cuh"

constexpr int NO_KEY = 0x7fffffff;  // a position that every mask hides

// The position of the n-th key of a listing, if it is in `wanted`.
DEVICE int listed_key(const AttentionParams& p, const Listing& list, Range wanted, int n) {
  const Indices &blocks = p.sparse.block_offset, &columns = p.sparse.column_index;
  const int column = n - list.blocks * SPARSE_BLOCK;
  int key = NO_KEY;
  if (column < 0) {
    key = blocks.at(list.blocks_at + n / SPARSE_BLOCK * blocks.strides[3]) + n % SPARSE_BLOCK;
  } else if (column < list.columns) {
    key = columns.at(list.columns_at + column * columns.strides[3]);
  }
  return wanted.holds(key) ? key : NO_KEY;
}

// A key's place on the first two axes of k and v.
struct Slot {
  enum { UNUSED = -1, BAD_PAGE = -2 };
  int outer, row;

  DEVICE const Stored* in(const Strided& array, const Work& work) const {
    return outer < 0 ? nullptr : array.at<const Stored>(outer, row, work.kv_head);
  }
};

// Finds a key's slot in two steps, so that other work can hide the read of the page table.
class SlotLookup {
  PendingIndex outer;
  int row;

 public:
  DEVICE SlotLookup(const AttentionParams& p, const Work& work, int key) {
    row = Slot::UNUSED;
    if (!work.live.holds(key)) return;
    row = work.kv_begin + key, outer.low = work.sequence;
    if (SOURCE != PAGED) return;
    const int entry = p.batch.page_size.quotient(row);
    row -= entry * p.batch.page_size.value;
    outer = p.batch.page_table.request(p.batch.page_table.offset(work.sequence, entry));
  }
  SlotLookup() = default;

  DEVICE Slot slot(const AttentionParams& p) const {
    const bool exists = SOURCE != PAGED || within(outer.value(), p.batch.pages);
    return {row < 0 ? Slot::UNUSED : exists ? outer.low : Slot::BAD_PAGE, row};
  }
};

DEVICE Slot find_slot(const AttentionParams& p, const Work& work, int key) {
  return SlotLookup(p, work, key).slot(p);
}

// Whether `count` entries along an axis are all under `limit`. A whole warp calls this and those below.
DEVICE bool all_within(const Indices& array, i64 first, int axis, int count, int limit) {
  bool good = true;
#pragma unroll 4
  for (int i = lane_id(); i < count; i += 32)
    good &= within(array.at(first + i * array.strides[axis]), limit);
  return __all_sync(ALL_LANES, good);
}

// `columns` are those of the sequence's keys in its row of the page table.
DEVICE bool pages_exist(const Batch& batch, int sequence, Range columns) {
  if (columns.begin >= columns.end) return true;
  const int first = batch.page_size.quotient(columns.begin), last = batch.page_size.quotient(columns.end - 1);
  return all_within(batch.page_table, batch.page_table.offset(sequence, first), 1, last - first + 1,
                    batch.pages);
}

// Leaves the listing empty if a count or an entry is out of range.
DEVICE bool read_listing(Listing& list, const AttentionParams& p, const Work& work, int row_group) {
  const SparseLists& lists = p.sparse;
  if (work.live.end == 0 || row_group >= lists.row_groups) return work.live.end == 0;
  list.blocks_at = lists.block_offset.offset(work.sequence, work.head, row_group);
  list.columns_at = lists.column_index.offset(work.sequence, work.head, row_group);
  const int blocks = lists.block_count(work.sequence, work.head, row_group);
  const int columns = lists.column_count(work.sequence, work.head, row_group);
  const bool good = within(blocks, lists.max_blocks + 1) && within(columns, lists.max_columns + 1) &&
                    all_within(lists.block_offset, list.blocks_at, 3, blocks, work.live.end) &&
                    all_within(lists.column_index, list.columns_at, 3, columns, work.live.end);
  if (good) list.blocks = blocks, list.columns = columns;
  return good;
}

DEVICE int listed_count(const Listing& list) { return list.blocks * SPARSE_BLOCK + list.columns; }

// How many entries two lists have in common at their start.
DEVICE int common_entries(const Indices& array, i64 a, i64 b, int count) {
  for (int first = 0; first < count; first += 32) {
    const i64 step = (first + lane_id()) * array.strides[3];
    const u32 differ =
        __ballot_sync(ALL_LANES, first + lane_id() < count && array.at(a + step) != array.at(b + step));
    if (differ) return first + __ffs(differ) - 1;
  }
  return count;
}

// The leading tiles on which two listings agree, and which need loading only once.
DEVICE int common_tiles(const AttentionParams& p, const Listing& a, const Listing& b) {
  int keys =
      SPARSE_BLOCK * common_entries(p.sparse.block_offset, a.blocks_at, b.blocks_at, min(a.blocks, b.blocks));
  if (a.blocks == b.blocks && keys == a.blocks * SPARSE_BLOCK) {
    keys += common_entries(p.sparse.column_index, a.columns_at, b.columns_at, min(a.columns, b.columns));
  }
  return keys == listed_count(a) && keys == listed_count(b) ? keys / KEYS + 1 : keys / KEYS;
}

// Fills in the key tiles of sparse work.
DEVICE void read_lists(Work& work, const AttentionParams& p) {
  int longest = 1, bad = work.bad;
  NO_UNROLL
  for (int i = 0; i < LISTS; i++) {
    const int first_row = i * SPARSE_BLOCK < work.tokens ? i * SPARSE_BLOCK : 0;  // no rows: follow list 0
    Listing list = {};
    bad |= !read_listing(list, p, work, (work.token + first_row) / SPARSE_BLOCK) << i;
    work.lists[i] = list, longest = max(longest, listed_count(list));
  }
  __syncwarp();
  work.bad = bad;
  work.first_tile = 0, work.last_tile = (longest - 1) / KEYS;
  if (LISTS == 2) work.shared_tiles = common_tiles(p, work.lists[0], work.lists[LISTS - 1]);
}
