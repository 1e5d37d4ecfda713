// A work tile: one tile of query rows, and the keys that it attends to.
#include "attention/shared/params.cuh"

struct Range {
  int begin, end;

  DEVICE bool holds(int first, int count = 1) const { return first >= begin && first <= end - count; }
};

// The keys that a sparse index lists for 64 rows, in order: every block's keys, then the single columns.
struct Listing {
  i64 blocks_at, columns_at;  // offsets in the index arrays
  int blocks, columns;
};

constexpr int LISTS = SOURCE == SPARSE ? ceil_div(TILE_ROWS, SPARSE_BLOCK) : 1;

struct alignas(16) Work {
  int first_tile, last_tile;
  Range unmasked;  // keys that every row sees, so that no causal or window mask is needed
  int sequence;
  int token, tokens;  // the first query in its sequence, and how many; none once the work runs out
  int q_row;          // of the first query, in q and out
  int position;       // of the first query, among the keys
  int head, heads, kv_head;
  int kv_begin;
  Range live;        // keys that some query of the sequence sees; the memory of others may hold anything
  int shared_tiles;  // the leading tiles on which the lists agree
  Listing lists[LISTS];
  TileLine line;        // of the tile map
  u32 pending, full;    // of the TileCursor at `last_tile`
  alignas(16) int bad;  // an index was out of range; a bit for each list. Apart, since it may be set late

  // Key tiles are taken from the last to the first, skipping those that are hidden. A whole warp calls these.
  DEVICE TileCursor start() const {
    if (!TILE_MAP) return {uniform(last_tile)};
    return {uniform(last_tile), u32(uniform(pending)), u32(uniform(full))};
  }
  DEVICE TileCursor next(TileCursor at) const {
    if (!TILE_MAP) return {at.tile - 1};
    return at.pending ? at.next_in_word() : line.next(at, uniform(first_tile));
  }

  // The keys that any of the queries from `first` to `last` of this tile sees.
  DEVICE Range seen_by_any(const AttentionParams& p, int first, int last) const {
    first = min(first, tokens - 1), last = min(last, tokens - 1);
    return {max(position + first - p.left, 0), min(position + last + p.right + 1, live.end)};
  }

  DEVICE void find_unmasked_keys(const AttentionParams& p) { unmasked = seen_by_any(p, TILE_ROWS, 0); }

  // Even with no keys there is one tile, wholly masked, so that no kernel needs a case for it.
  DEVICE void cover(Range keys) {
    if (keys.end <= keys.begin) keys = {0, 1}, live = {0, 0};
    first_tile = u32(keys.begin) / KEYS, last_tile = u32(keys.end - 1) / KEYS;
  }
};

DEVICE int token_tiles(const AttentionParams& p, const Sequence& sequence) {
  if (sequence.q_len < p.min_queries || sequence.q_len > p.max_queries) return 0;
  return p.packing.tokens.quotient(sequence.q_len - 1) + 1;
}

DEVICE Range live_keys(const AttentionParams& p, const Sequence& sequence) {
  return {max(sequence.kv_len - sequence.q_len - p.left, 0), sequence.kv_len};
}

// Fills in all of `work` except the key tiles and the lists.
DEVICE void describe_rows(Work& work, const AttentionParams& p, const Sequence& sequence, int token_tile,
                          int pack) {
  const Packing& packing = p.packing;
  const int kv_head = packing.packs_per_kv_head.quotient(pack);
  const int in_group = (pack - kv_head * packing.packs_per_kv_head.value) * packing.heads.value;
  const int token = token_tile * packing.tokens.value;
  work.sequence = sequence.index;
  work.token = token, work.tokens = min(packing.tokens.value, sequence.q_len - token);
  work.q_row = sequence.q_begin + token;
  work.position = sequence.kv_len - sequence.q_len + token;
  work.kv_head = kv_head;
  work.head = kv_head * packing.group + in_group,
  work.heads = min(packing.heads.value, packing.group - in_group);
  work.kv_begin = sequence.kv_begin;
  work.live = live_keys(p, sequence);
  work.bad = -sequence.bad;
}

// One row of a tile. A row that does not exist borrows the place of one that does, so reading for it is safe.
struct Row {
  int token, head;  // the token counts from the tile's first
  bool exists;

  DEVICE Row(const AttentionParams& p, const Work& work, int row) {
    const int t = p.packing.heads.quotient(row), h = row - t * p.packing.heads.value;
    exists = t < work.tokens && h < work.heads;
    token = min(t, work.tokens - 1), head = work.head + min(h, work.heads - 1);
  }

  template <class Item>
  DEVICE Item* in(const Strided& array, const Work& work) const {
    return array.at<Item>(work.sequence, work.q_row + token, head);
  }
};
