// The backward tile scheduler: assigns the key tiles to persistent blocks.
//
// A tile of KEYS keys is processed in steps. A step is one tile of TILE_ROWS queries that sees those keys,
// for one query head of the GQA group. The steps go from the last queries to the first.
//
// With a tile map they pass over the hidden tiles, and take one head after the other.
//
// Where the key tiles are too few to fill the card, each tile's steps are divided round-robin among several
// splits, and each split has a dK and dV of its own. A head split is one split of one KV head.
#include "attention/shared/work.cuh"
#include "attention/backward/params.cuh"

struct Step {
  int query, head;  // the first query, in its sequence
  int full;         // no pair is hidden, except by its position
};

// Every row of k is in a tile, padding included, so a tile may have no step. Its gradients are 0, or NaN if
// bad.
struct alignas(16) KeyWork {
  int steps, first_step;  // the latter is an index among all (query tile, head of the group)
  Range unmasked;         // queries that see every key of the tile
  int sequence, kv_head;
  int out_head;     // in d_k and d_v
  int k_row, keys;  // the first row in k, v and their gradients, and how many; none once the work runs out
  int first_key;    // its position
  Range live;       // positions that some query sees; the memory of others may hold anything
  int q_begin, q_len;
  int position;  // of query 0, among the keys
  int bad;
  int tile, previous_tile_end;  // its number, and the end of the previous tile's queries
  int mapped;                   // whether the tile map holds for it

  // Without a tile map. StepCursor serves either way.
  DEVICE Step step(const BackwardParams& g, int n) const {
    const int number = first_step - n * g.schedule.splits, query_tile = g.schedule.group.quotient(number);
    return {query_tile * TILE_ROWS, number + (kv_head - query_tile) * g.schedule.group.value};
  }

  DEVICE int row_of(int position) const { return k_row - first_key + position; }

  // Of a step's first query, in RowScratch.
  DEVICE i64 row_index(const BackwardParams& g, Step step) const {
    return g.rows.order.index(sequence, step.head, q_begin + step.query);
  }

  // The queries that see any of the live keys from position `first` to `last`.
  DEVICE Range seeing_any(const AttentionParams& p, int first, int last) const {
    return {max(first - position - p.right, 0), min(last - position + p.left + 1, q_len)};
  }

  // The tiles of queries that see any of the live keys.
  DEVICE Range query_tiles(const AttentionParams& p) const {
    const int first = max(first_key, live.begin), last = min(first_key + KEYS, live.end) - 1;
    const Range queries = first <= last ? seeing_any(p, first, last) : Range{0, 0};
    const int end = queries.begin < queries.end ? ceil_div<u32>(queries.end, TILE_ROWS) : 0;
    return {int(u32(queries.begin) / TILE_ROWS), LISTED_BLOCKS ? min(end, p.sparse.row_groups) : end};
  }

  // The map's line for this tile of keys, or for one that is `back` tiles earlier.
  DEVICE TileLine line(const AttentionParams& p, int head, int back = 0) const {
    return {mapped ? p.tile_map.line(sequence, head, u32(k_row) / KEYS - back) : nullptr};
  }

  // With a tile map, the splits take the query tiles round-robin. This is our share of any 32.
  DEVICE u32 own_query_tiles(const BackwardParams& g) const {
    u32 pattern = 1 << (out_head & g.schedule.splits - 1);
    for (int period = g.schedule.splits; period < 32; period *= 2) pattern |= pattern << period;
    return pattern;
  }

  // How many tiles of keys back the nearest one is that has this step too; 0 if none has. A whole warp asks.
  DEVICE int distance_to_previous(const AttentionParams& p, Step step) const {
    if (!TILE_MAP || !line(p, step.head).words) return 1;
    const int farthest = first_key / KEYS - max(position + step.query - p.left, 0) / KEYS;
    const u32 query_tile = u32(step.query) / TILE_ROWS;
    NO_UNROLL
    for (int first = 1; first <= farthest; first += 32) {
      const int back = first + lane_id();
      const bool has =
          back <= farthest && line(p, step.head, back).words[query_tile / 32].shown >> query_tile % 32 & 1;
      if (const u32 lanes = __ballot_sync(ALL_LANES, has)) return first + __ffs(lanes) - 1;
    }
    return 0;
  }

  // For deterministic sums, a semaphore makes the key tiles add to a step's dQ in their order. The previous
  // tile was scheduled earlier, so waiting for it cannot deadlock. The semaphore is released only once the
  // additions are complete. With a tile map, a whole warp waits.
  DEVICE void await_semaphore(const BackwardParams& g, Step step) const {
    if (step.query >= previous_tile_end) return;
    const int back = distance_to_previous(g.attention, step);
    if (back == 0) return;
    asm volatile(
        "{ .reg .b32 next; .reg .pred waits; RETRY: ld.acquire.gpu.global.b32 next, [%0];"
        "  setp.ne.b32 waits, next, %1; @waits bra.uni RETRY; }" ::"l"(g.rows.semaphores +
                                                                       row_index(g, step)),
        "r"(tile - back + 1)
        : "memory");
  }
  DEVICE void release_semaphore(const BackwardParams& g, Step step) const {
    asm volatile("st.release.gpu.global.b32 [%0], %1;" ::"l"(g.rows.semaphores + row_index(g, step)),
                 "r"(tile + 1)
                 : "memory");
  }
};

// Goes through a key tile's steps. A whole warp calls `next`, at most `work.steps` times.
class StepCursor {
  int taken = 0;  // steps, or with a tile map heads
  TileCursor at = {-1};

 public:
  DEVICE Step next(const BackwardParams& g, const KeyWork& work) {
    if (!TILE_MAP) return work.step(g, taken++);
    auto head = [&] { return work.kv_head * g.schedule.group.value + taken - 1; };
    if (at.pending) {
      at = at.next_in_word();
    } else {
      const Range tiles = work.query_tiles(g.attention);
      for (int end = taken ? at.tile & ~31 : 0;; end = tiles.end, taken++) {
        at = work.line(g.attention, head()).last_before(end, tiles.begin, work.own_query_tiles(g));
        if (at.tile >= tiles.begin) break;
      }
    }
    return {at.tile * TILE_ROWS, head(), at.is_full()};
  }
};

// One warp of each block runs this, after await_prior_kernel().
class KeyTileScheduler {
  static constexpr int SPAN = SOURCE == SPARSE ? 1 << 30 : KEYS;  // the keys in a tile
  BatchCursor<int> cursor;
  int index = -1;
  // Packed keys only: the rows of k that go with the sequence which this lane last read.
  Range own_rows;
  int own_sequence, rows_taken = 0;
  bool keys_in_order;  // or else two sequences may have written the same lines of the tile map

 public:
  // Describes the block's next tile, or sets `work.keys` to 0.
  DEVICE bool next(const BackwardParams& g, KeyWork& work) {
    const Batch& batch = g.attention.batch;
    if (TILE_MAP && index < 0) keys_in_order = kv_offsets_ascend(batch);
    fetch_next(g.schedule);
    const int head_splits = g.schedule.kv_heads * g.schedule.splits;
    Sequence sequence;
    Range rows = {0, batch.capacity};
    int first, tile, head_split;
    auto tiles_of = [&](Range rows) -> int { return ceil_div<u32>(rows.end - rows.begin, SPAN); };
    if (batch.q_offsets) {
      auto size = [&](const Sequence& s) { return tiles_of(claim_rows(batch, s)) * head_splits; };
      if (!cursor.seek(batch, size, index, sequence, first)) return work.keys = 0;
      const bool own = own_sequence == sequence.index && own_rows.end > own_rows.begin;
      const int lane = __ffs(__ballot_sync(ALL_LANES, own)) - 1;
      rows = {__shfl_sync(ALL_LANES, own_rows.begin, lane), __shfl_sync(ALL_LANES, own_rows.end, lane)};
      order(g.schedule, index - first, tiles_of(rows), head_splits, tile, head_split);
    } else {
      if (index >= batch.count * head_splits * tiles_of(rows)) return work.keys = 0;
      order(g.schedule, index, tiles_of(rows), batch.count * head_splits, tile, head_split);
      sequence = with_keys(batch, u32(head_split) / head_splits, 0, batch.q_rows);
      head_split -= sequence.index * head_splits;
    }
    describe(work, g, sequence, rows, tile, head_split, TILE_MAP && keys_in_order);
    return true;
  }

  static DEVICE void describe(KeyWork& work, const BackwardParams& g, const Sequence& sequence, Range rows,
                              int tile, int head_split, bool has_map = false) {
    const AttentionParams& p = g.attention;
    const int splits = g.schedule.splits, group = g.schedule.group.value, split_bits = __ffs(splits) - 1;
    KeyWork w;
    w.sequence = sequence.index, w.kv_head = head_split >> split_bits, w.out_head = head_split, w.tile = tile;
    w.k_row = rows.begin + tile * SPAN, w.keys = min(rows.end - w.k_row, SPAN);
    w.first_key = w.k_row - sequence.kv_begin, w.live = live_keys(p, sequence);
    w.q_begin = sequence.q_begin, w.q_len = sequence.q_len, w.position = sequence.kv_len - sequence.q_len;
    w.bad = sequence.bad;
    // The map's tiles start at a sequence's first key, and so do ours unless it has been given unused rows.
    w.mapped = has_map && w.first_key % KEYS == 0;

    const int first = max(w.first_key, w.live.begin), last = min(w.first_key + SPAN, w.live.end) - 1;
    const Range queries = first <= last ? w.seeing_any(p, first, last) : Range{0, 0};
    w.unmasked = SOURCE != SPARSE && last - first == KEYS - 1 ? w.seeing_any(p, last, first) : Range{0, 0};
    w.previous_tile_end =
        tile > 0 && first > w.live.begin && first <= last ? w.seeing_any(p, 0, first - 1).end : 0;
    const int lowest = u32(queries.begin) / TILE_ROWS * group;
    const int highest = ceil_div<u32>(queries.end, TILE_ROWS) * group - 1;
    w.first_step = highest - (highest - head_split & splits - 1);
    w.steps = queries.begin < queries.end ? (w.first_step - lowest >> split_bits) + 1 : 0;
    if (TILE_MAP) w.steps = count_shown_steps(g, w);
    work = w;
  }

 private:
  static DEVICE bool kv_offsets_ascend(const Batch& batch) {
    bool ascend = true;
    for (int i = lane_id(); i < batch.count && batch.kv_offsets; i += 32)
      ascend &= batch.kv_offsets(i) <= batch.kv_offsets(i + 1);
    return __all_sync(ALL_LANES, ascend);
  }

  static DEVICE int count_shown_steps(const BackwardParams& g, const KeyWork& work) {
    const AttentionParams& p = g.attention;
    const Range tiles = work.query_tiles(p);
    const int group = g.schedule.group.value, lines = p.tile_map.head_lines ? group : 1;
    int steps = 0;
    NO_UNROLL
    for (int n = 0; n < lines; n++)
      steps +=
          work.line(p, work.kv_head * group + n).count_shown(tiles.begin, tiles.end, work.own_query_tiles(g));
    return p.tile_map.head_lines ? steps : steps * group;
  }

  DEVICE void fetch_next(const KeySchedule& schedule) {
    if (!schedule.counter) {
      index = index < 0 ? blockIdx.x : index + gridDim.x;
      return;
    }
    // Even the first tile comes from the counter, so that no block waits on the semaphore for a block that
    // has yet to start.
    if (lane_id() == 0) index = atomicAdd(schedule.counter, 1);
    index = uniform(index);
  }

  // A sequence takes the rows that those before it left, up to the end of its keys, and the last takes the
  // rest. So whatever the offsets hold, no row is left out.
  DEVICE Range claim_rows(const Batch& batch, const Sequence& s) {
    own_sequence = s.index;
    if (!batch.kv_offsets) return own_rows = {0, s.index >= 0 ? batch.capacity : 0};
    int end = s.index >= 0 ? batch.kv_offsets(s.index + 1) : 0;
    end = s.index == batch.count - 1 ? batch.capacity : within(end, batch.capacity + 1) ? end : 0;
    const int reach = warp_scan(max(end, rows_taken), [](int a, int b) { return max(a, b); });
    const int lower = __shfl_up_sync(ALL_LANES, reach, 1), taken = lane_id() ? lower : rows_taken;
    rows_taken = __shfl_sync(ALL_LANES, reach, 31);
    return own_rows = s.kv_len ? Range{min(taken, s.kv_begin), end} : Range{taken, reach};
  }

  // Many masks let every query see the first keys, whose tile then has several times the steps of any other.
  // It would hold up the end of the launch, so the last head splits take all their first tiles first.
  static DEVICE void order(const KeySchedule& schedule, u32 rank, u32 tiles, u32 head_splits, int& tile,
                           int& head_split) {
    constexpr u32 FEWEST_TILES = 32;  // with fewer, too many would find no queries in L2
    const u32 last = tiles >= FEWEST_TILES && TILE_MAP ? min(schedule.first_tiles, head_splits) : 0;
    const u32 earlier = head_splits - last;
    const bool among_last = TILE_MAP && rank >= earlier * tiles;
    if (among_last) {
      rank -= earlier * tiles;
      if (rank < last) {
        tile = 0, head_split = earlier + rank;
        return;
      }
      rank -= last, tiles--;
    }
    order_by_head(schedule, rank, tiles, among_last ? last : earlier, tile, head_split);
    if (among_last) tile++, head_split += earlier;
  }

  // A head split's tiles are scheduled together, so that their blocks read the same queries at about the same
  // time and find them in L2. The last head splits are ordered differently, to even out the end of the
  // launch: first the first half of the tiles of each, then the next quarter of each, and so on.
  static DEVICE void order_by_head(const KeySchedule& schedule, u32 rank, u32 tiles, u32 head_splits,
                                   int& tile, int& head_split) {
    const u32 whole = head_splits - min(ceil_div<u32>(schedule.tail_tiles, tiles), head_splits);
    u32 first = 0, run = tiles, passed = 0;
    if (rank < whole * tiles) {
      head_splits = whole;
    } else {
      passed = whole, head_splits -= whole, rank -= whole * tiles;
      const u32 left = tiles - rank / head_splits, later = left > 1 ? 1 << 31 - __clz(left - 1) : 0;
      first = tiles - min(max(2 * later, 1), tiles), run = tiles - later - first;
      rank -= first * head_splits;
    }
    const u32 first_head_split = rank / (run * schedule.alternating) * schedule.alternating;
    const u32 alternating = min(schedule.alternating, head_splits - first_head_split);
    rank -= first_head_split * run;
    tile = first + rank / alternating, head_split = passed + first_head_split + rank % alternating;
  }
};
