// Deals out the key tiles of a backward pass to persistent blocks.
//
// A tile of KEYS keys meets, in steps, each tile of TILE_ROWS queries that sees it, from the last to the
// first, with each head of its group. Where tiles are too few to fill the card, several parts take these
// steps in rotation, each with a dK and dV of its own. A unit is one part of one KV head.
#include "attention/work.cuh"
#include "backward/params.cuh"

struct Step {
  int query, head;  // the first query, in its sequence
};

// Every row of k is in a tile, padding included, so a tile may have no step. Its gradients are 0, or NaN if
// bad.
struct alignas(16) KeyWork {
  int steps, top;  // `top` numbers the first step among all (query tile, head of the group)
  Range clear;     // queries that see every key of the tile
  int sequence, kv_head;
  int out_head;     // in d_k and d_v
  int k_row, keys;  // the first row in k, v and their gradients, and how many; none once the work runs out
  int first_key;    // its position
  Range live;       // positions that some query sees; the memory of others may hold anything
  int q_begin, q_len;
  int position;  // of query 0, among the keys
  int bad;
  int tile, followed;  // this tile's number, and the end of the queries that the tile before meets

  DEVICE Step step(const BackwardParams& g, int n) const {
    const int number = top - n * g.walk.parts, query_tile = g.walk.group.quotient(number);
    return {query_tile * TILE_ROWS, number + (kv_head - query_tile) * g.walk.group.value};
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

  // For repeatable sums, the key tiles add to a step's dQ in their order. The one before was dealt earlier,
  // so waiting for it cannot deadlock. The turn is passed on only once the additions are complete.
  DEVICE void await_turn(const BackwardParams& g, Step step) const {
    if (step.query >= followed) return;
    asm volatile(
        "{ .reg .b32 next; .reg .pred waits; RETRY: ld.acquire.gpu.global.b32 next, [%0];"
        "  setp.ne.b32 waits, next, %1; @waits bra.uni RETRY; }" ::"l"(g.rows.turns + row_index(g, step)),
        "r"(tile)
        : "memory");
  }
  DEVICE void pass_turn(const BackwardParams& g, Step step) const {
    asm volatile("st.release.gpu.global.b32 [%0], %1;" ::"l"(g.rows.turns + row_index(g, step)), "r"(tile + 1)
                 : "memory");
  }
};

// One warp of each block runs this, after await_prior_kernel().
class KeyWalk {
  static constexpr int SPAN = SOURCE == SPARSE ? 1 << 30 : KEYS;  // the keys in a tile
  BatchCursor<int> cursor;
  int index = -1;
  // Packed keys only: the rows of k that go with the sequence which this lane last read.
  Range own_rows;
  int own_sequence, rows_taken = 0;

 public:
  // Describes the block's next tile, or sets `work.keys` to 0.
  DEVICE bool next(const BackwardParams& g, KeyWork& work) {
    draw(g.walk);
    const Batch& batch = g.attention.batch;
    const int units = g.walk.kv_heads * g.walk.parts;
    Sequence sequence;
    Range rows = {0, batch.capacity};
    int first, tile, unit;
    auto tiles_of = [&](Range rows) -> int { return ceil_div<u32>(rows.end - rows.begin, SPAN); };
    if (batch.q_offsets) {
      auto size = [&](const Sequence& s) { return tiles_of(claim_rows(batch, s)) * units; };
      if (!cursor.seek(batch, size, index, sequence, first)) return work.keys = 0;
      const bool own = own_sequence == sequence.index && own_rows.end > own_rows.begin;
      const int lane = __ffs(__ballot_sync(ALL_LANES, own)) - 1;
      rows = {__shfl_sync(ALL_LANES, own_rows.begin, lane), __shfl_sync(ALL_LANES, own_rows.end, lane)};
      order(g.walk, index - first, tiles_of(rows), units, tile, unit);
    } else {
      if (index >= batch.count * units * tiles_of(rows)) return work.keys = 0;
      order(g.walk, index, tiles_of(rows), batch.count * units, tile, unit);
      sequence = with_keys(batch, u32(unit) / units, 0, batch.q_rows);
      unit -= sequence.index * units;
    }
    describe(work, g, sequence, rows, tile, unit);
    return true;
  }

  static DEVICE void describe(KeyWork& work, const BackwardParams& g, const Sequence& sequence, Range rows,
                              int tile, int unit) {
    const AttentionParams& p = g.attention;
    const int parts = g.walk.parts, group = g.walk.group.value, part_bits = __ffs(parts) - 1;
    KeyWork w;
    w.sequence = sequence.index, w.kv_head = unit >> part_bits, w.out_head = unit, w.tile = tile;
    w.k_row = rows.begin + tile * SPAN, w.keys = min(rows.end - w.k_row, SPAN);
    w.first_key = w.k_row - sequence.kv_begin, w.live = live_keys(p, sequence);
    w.q_begin = sequence.q_begin, w.q_len = sequence.q_len, w.position = sequence.kv_len - sequence.q_len;
    w.bad = sequence.bad;

    const int first = max(w.first_key, w.live.begin), last = min(w.first_key + SPAN, w.live.end) - 1;
    const Range queries = first <= last ? w.seeing_any(p, first, last) : Range{0, 0};
    w.clear = SOURCE != SPARSE && last - first == KEYS - 1 ? w.seeing_any(p, last, first) : Range{0, 0};
    w.followed = tile > 0 && first > w.live.begin && first <= last ? w.seeing_any(p, 0, first - 1).end : 0;
    const int lowest = u32(queries.begin) / TILE_ROWS * group;
    const int highest = ceil_div<u32>(queries.end, TILE_ROWS) * group - 1;
    w.top = highest - (highest - unit & parts - 1);
    w.steps = queries.begin < queries.end ? (w.top - lowest >> part_bits) + 1 : 0;
    work = w;
  }

 private:
  DEVICE void draw(const Walk& walk) {
    if (!walk.counter) {
      index = index < 0 ? blockIdx.x : index + gridDim.x;
      return;
    }
    // Even the first tile is drawn, so that no block waits for the turn of one that has yet to start.
    if (lane_id() == 0) index = atomicAdd(walk.counter, 1);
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

  // A unit's tiles are dealt in a run, whose blocks read the same queries at about the same time and so find
  // them in L2. To even out the end of the launch, the last units all have the first half of their tiles
  // dealt, then the next quarter, and so on.
  static DEVICE void order(const Walk& walk, u32 rank, u32 tiles, u32 units, int& tile, int& unit) {
    const u32 whole = units - min(ceil_div<u32>(walk.last_tiles, tiles), units);
    u32 first = 0, run = tiles, passed = 0;
    if (rank < whole * tiles) {
      units = whole;
    } else {
      passed = whole, units -= whole, rank -= whole * tiles;
      const u32 left = tiles - rank / units, later = left > 1 ? 1 << 31 - __clz(left - 1) : 0;
      first = tiles - min(max(2 * later, 1), tiles), run = tiles - later - first;
      rank -= first * units;
    }
    const u32 first_unit = rank / (run * walk.abreast) * walk.abreast;
    const u32 abreast = min(walk.abreast, units - first_unit);
    rank -= first_unit * run;
    tile = first + rank / abreast, unit = passed + first_unit + rank % abreast;
  }
};
