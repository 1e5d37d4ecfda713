// The blocks of a sparse index, as a backward kernel that keeps a tile of keys sees them. It takes the steps
// whose list touches its tile, and counts each key as often as that list names it.
#include "attention/shared/work.cuh"

// The blocks of one list. An entry that is out of range is left out: the list's rows have a NaN lse anyway.
class BlockList {
  const Indices& offsets;
  i64 first;
  int kv_len;

 public:
  static constexpr int NO_BLOCK = -(1 << 30);
  int count;

  DEVICE BlockList(const SparseLists& lists, int sequence, int head, int row_group, int kv_len)
      : offsets(lists.block_offset),
        first(offsets.offset(sequence, head, row_group)),
        kv_len(kv_len),
        count(row_group < lists.row_groups
                  ? min(lists.block_count(sequence, head, row_group), lists.max_blocks)
                  : 0) {}

  // The first key of the n-th block.
  DEVICE int operator[](int n) const {
    const int key = n < count ? offsets.at(first + n * offsets.strides[3]) : -1;
    return within(key, kv_len) ? key : NO_BLOCK;
  }

  // Whether each block starts after the one before has ended. A whole warp asks.
  DEVICE bool is_ascending() const {
    bool ascends = true;
    for (int n = lane_id(); n + 1 < count; n += 32) ascends &= (*this)[n + 1] >= (*this)[n] + SPARSE_BLOCK;
    return __all_sync(ALL_LANES, ascends);
  }

  // Whether the n-th block and those after it hold a whole tile of keys, with no gap.
  DEVICE bool covers(int n, int first_key) const {
    const int start = (*this)[n];
    bool covered = within(first_key - start, SPARSE_BLOCK);
    UNROLL
    for (int i = 1; i <= KEYS / SPARSE_BLOCK; i++) {
      const int key = start + i * SPARSE_BLOCK;
      covered &= (key >= first_key + KEYS) | ((*this)[n + i] == key);
    }
    return covered;
  }
};

// How often a list names each of a tile's keys. One warp works this out, with keys 32 apart in each lane.
template <int COUNT>
struct ListingCounts {
  int own[COUNT / 32] = {};

  DEVICE void count(const BlockList& list, int first_key) {
    NO_UNROLL
    for (int first = 0; first < list.count; first += 64) {
      const int starts[2] = {list[first + lane_id()], list[first + 32 + lane_id()]};
      UNROLL
      for (int i = 0; i < 2; i++) add(starts[i] - first_key);
    }
  }

  DEVICE bool all_once() const {
    bool once = true;
    UNROLL
    for (int i = 0; i < COUNT / 32; i++) once &= own[i] == 1;
    return __all_sync(ALL_LANES, once);
  }

  DEVICE void store(float (&counts)[COUNT]) const {
    UNROLL
    for (int i = 0; i < COUNT / 32; i++) counts[32 * i + lane_id()] = own[i];
  }

 private:
  // Each lane has a block, whose start counts from the tile's first key.
  DEVICE void add(int start) {
    for (u32 lanes = __ballot_sync(ALL_LANES, start > -SPARSE_BLOCK && start < COUNT); lanes;
         lanes &= lanes - 1) {
      const int block = __shfl_sync(ALL_LANES, start, __ffs(lanes) - 1);
      UNROLL
      for (int i = 0; i < COUNT / 32; i++) own[i] += within(32 * i + lane_id() - block, SPARSE_BLOCK);
    }
  }
};
