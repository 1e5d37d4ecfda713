// The producer warpgroup of the Hopper backward pass. One warp runs the tile scheduler and loads K and V, one
// loads Q and dO, and two take turns to add each step's dQ to the accumulator in global memory.
#include "attention/backward/listed_blocks.cuh"
#include "attention/backward/scores.cuh"
#include "attention/shared/half_chunks.cuh"
#include "sm90/tma.cuh"

constexpr int CONSUMERS = 2;                        // consumer warpgroups
constexpr int SUBTILES = TILE_ROWS / SUBTILE_ROWS;  // a consumer has one's scores in registers at a time
constexpr int WORK_SLOTS = 4;
constexpr int KEY_WARPS = KEYS / 16;                   // those that form dS
constexpr bool SAME_KEYS = KEY_WARPS < 4 * CONSUMERS;  // in both consumers: see backward_sm90.cu
constexpr int D_Q_PARTS = SAME_KEYS && D_Q_COLUMNS < DIM ? CONSUMERS : 1;  // of a step
static_assert(!SAME_KEYS || SUBTILES == 1);
static_assert(!LISTED_BLOCKS || (TILE_MAP && TILE_ROWS == SPARSE_BLOCK && !HALF_CHUNKS));

struct HopperBackwardParams {
  TensorMap q_map, k_map, v_map, d_out_map;
  BackwardParams backward;
};

using KeyTile = Tile<KEYS, DIM>;
using ValueTile = Tile<KEYS, VALUE_DIM>;

struct QueryInputs {
  Tile<TILE_ROWS, DIM> q;
  Tile<TILE_ROWS, VALUE_DIM> d_out;
};

// A step's dQ leaves through the memory that its Q and dO came in by.
union QueryTiles {
  QueryInputs inputs;
  float d_q[TILE_ROWS * SUM_DIM];
};

struct Shared {
  KeyTile keys[KEY_STAGES];
  ValueTile values[1];
  QueryTiles queries[STAGES];
  Tile<KEYS, TILE_ROWS> d_scores;
  float4 weights[4][SAME_KEYS ? 4 * TILE_ROWS : 1];  // on their way between the consumers
  RowTerms<SUBTILE_ROWS> terms[STAGES][SUBTILES];    // these three go with the queries
  Step steps[STAGES];                                // with a tile map
  float listings[LISTED_BLOCKS ? STAGES : 1][KEYS];
  KeyWork works[WORK_SLOTS];
  PipelineBarriers<KEY_STAGES> key_barriers;
  PipelineBarriers<1> value_barriers;
  PipelineBarriers<STAGES> query_barriers;  // emptied once dQ has left
  PipelineBarriers<WORK_SLOTS> work_barriers;
  Barrier weights_filled, d_scores_filled, d_scores_emptied, queries_read, d_q_filled[STAGES], work_wanted;

  // A warp's n-th step, whose queries are in `stage`.
  DEVICE Step step(const BackwardParams& g, const KeyWork& work, int n, int stage) const {
    if (!TILE_MAP) return work.step(g, n);
    // Only the first lane's read counts, which racecheck cannot see.
    auto first = [](const int& field) { return uniform(ARRIVING_LANES > 1 && lane_id() ? 0 : field); };
    return {first(steps[stage].query), first(steps[stage].head), first(steps[stage].full)};
  }

  DEVICE void init() {
    key_barriers.init(4 * CONSUMERS), value_barriers.init(KEY_WARPS), query_barriers.init(1);
    work_barriers.init(4 * CONSUMERS + 3), work_wanted.init(1);
    weights_filled.init(4), d_scores_filled.init(KEY_WARPS), d_scores_emptied.init(4 * D_Q_PARTS);
    queries_read.init(4 * CONSUMERS);
    UNROLL
    for (int stage = 0; stage < STAGES; stage++) d_q_filled[stage].init(4 * D_Q_PARTS);
    publish_barriers();
  }
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// A copy for uniform registers. A read of shared memory would queue behind those of the products.
DEVICE KeyWork uniform(KeyWork work) {
  int* fields = reinterpret_cast<int*>(&work);
  UNROLL
  for (int i = 0; i < sizeof(work) / sizeof(int); i++) fields[i] = uniform(fields[i]);
  return work;
}

// One of q, k, v and d_out.
struct Source {
  const TensorMap& map;
  const Strided& array;
  int rows, columns;

  // Brings the work's tile of K or V into L2.
  template <int COLUMNS>
  DEVICE void prefetch(const KeyWork& work) const {
    if constexpr (HALF_CHUNKS) {
      NO_UNROLL
      for (int own = lane_id(); own < work.keys; own += 32)
        prefetch_row<COLUMNS>(array.at<T>(work.sequence, work.k_row + own, work.kv_head), columns);
    } else if (lane_id() == 0) {
      prefetch_box<Tile<KEYS, COLUMNS>>(map, corner_in(array, work.sequence, work.k_row, work.kv_head));
    }
  }

  // Starts loading the `live` rows of a tile, and fills the others with zeros: in a product, 0 * NaN would
  // spread. TMA copies whole chunks if those others lie past the array's end. Otherwise the warp gathers
  // them, and this returns true: the copies must then be fenced. `listed`, if given, has a byte for each row,
  // and a row whose byte is 0 is not live either.
  template <int ROWS, int COLUMNS>
  DEVICE bool load(Tile<ROWS, COLUMNS>& tile, int sequence, int row, int head, Range live, Barrier& filled,
                   const u8* listed = nullptr) const {
    if constexpr (HALF_CHUNKS) {
      auto row_at = [&](int own) { return array.at<const T>(sequence, row + own, head); };
      gather_half_chunks(tile, row_at, 16 * array.strides[1], live, columns);
      return true;
    }
    auto is_live = [&](int own) { return live.holds(own) && (!listed || listed[own]); };
    bool whole = live.holds(0, min(ROWS, rows - row));
    UNROLL
    for (int own = lane_id(); own < ROWS && listed; own += 32) whole &= own >= rows - row || is_live(own);
    if (listed ? __all_sync(ALL_LANES, whole) : whole) {
      if (lane_id() > 0) return false;
      filled.expect(sizeof(tile));
      copy_box(tile, 0, map, corner_in(array, sequence, row, head), filled);
      return false;
    }
    const int chunk = lane_id() % 8;
    const T* from = array.at<T>(sequence, row + lane_id() / 8, head) + chunk * CHUNK;
    NO_UNROLL
    for (int own = lane_id() / 8; own < ROWS; own += 4, from += 4 * array.strides[1]) {
      UNROLL
      for (int panel = 0; panel < tile.PANELS; panel++) {
        const bool zeros = !is_live(own) || panel * PANEL + chunk * CHUNK >= columns;
        copy_async(tile.address(0, panel) + swizzled(own, chunk), from + panel * PANEL, zeros);
      }
    }
    return true;
  }
};

template <class Tiles>
DEVICE void load_key_rows(const BackwardParams& g, const Source& source, const KeyWork& work, Tiles& tiles) {
  const Range live = {work.live.begin - work.first_key, work.live.end - work.first_key};
  const u8* listed = LISTED_BLOCKS ? g.listed_keys.at<u8>(work.sequence, work.kv_head, work.k_row) : nullptr;
  auto& tile = tiles.acquire();
  if (source.load(tile, work.sequence, work.k_row, work.kv_head, live, tiles.filled(), listed))
    publish_copies();
  __syncwarp();
  tiles.filled().arrive();
  tiles.advance();
}

DEVICE void schedule_and_load_keys(const HopperBackwardParams& params, Shared& shared) {
  const AttentionParams& p = params.backward.attention;
  const Source k = {params.k_map, p.k, p.batch.capacity, p.key_columns()};
  const Source v = {params.v_map, p.v, p.batch.capacity, p.value_columns()};
  Pipeline works(shared.works, shared.work_barriers);
  Pipeline keys(shared.keys, shared.key_barriers);
  Pipeline values(shared.values, shared.value_barriers);
  KeyTileScheduler scheduler;
  for (u32 round = 0;; round++) {
    KeyWork& work = works.acquire();
    const bool more = scheduler.next(params.backward, work);
    __syncwarp();
    works.filled().arrive();
    works.advance();
    if (!more) return;
    if (work.steps) {
      k.prefetch<DIM>(work), v.prefetch<VALUE_DIM>(work);
      // In the order in which their stages become free.
      if (KEY_STAGES > 1) load_key_rows(params.backward, k, work, keys);
      load_key_rows(params.backward, v, work, values);
      if (KEY_STAGES == 1) load_key_rows(params.backward, k, work, keys);
    }
    // A tile fetched early might wait here while another block has nothing to do.
    shared.work_wanted.wait(round % 2);
  }
}

// Brings a step's entries of the bias or the mask into L2, from where the consumers read them.
template <class Item>
DEVICE void prefetch_entries(const Strided& array, const KeyWork& work, Step step) {
  if (array.strides[3] != 1) return;
  NO_UNROLL
  for (int query = step.query + lane_id(); query < min(step.query + TILE_ROWS, work.q_len); query += 32) {
    const Item* row = array.at<Item>(work.sequence, step.head, query) + work.first_key;
    UNROLL
    for (int key = 0; key < KEYS; key += 128 / sizeof(Item)) {
      if (key < work.keys) prefetch_line(row + key);
    }
  }
}

DEVICE void load_queries(const HopperBackwardParams& params, Shared& shared) {
  constexpr int LOOKAHEAD = 2;  // the steps left to load when the next tile of keys is asked for
  const BackwardParams& g = params.backward;
  const AttentionParams& p = g.attention;
  const Source q = {params.q_map, p.q, p.batch.q_rows, p.key_columns()};
  const Source d_out = {params.d_out_map, g.d_out, p.batch.q_rows, p.value_columns()};
  Pipeline works(shared.works, shared.work_barriers);
  Pipeline queries(shared.queries, shared.query_barriers);
  for (;; works.release()) {
    const KeyWork work = uniform(works.wait());
    if (work.keys == 0) return;
    if (work.steps < LOOKAHEAD) shared.work_wanted.arrive();
    StepCursor cursor;
    for (int n = 0; n < work.steps; n++, queries.advance()) {
      if (n == work.steps - LOOKAHEAD) shared.work_wanted.arrive();
      Step step = cursor.next(g, work);
      if (HAS_BIAS) prefetch_entries<Bias>(p.bias, work, step);
      if (MASK && !step.full) prefetch_entries<u8>(p.mask, work, step);
      ListingCounts<KEYS> counts;
      if (LISTED_BLOCKS && (HAS_MASK || !step.full)) {
        counts.count({p.sparse, work.sequence, step.head, step.query / SPARSE_BLOCK, work.live.end},
                     work.first_key);
        step.full = !HAS_MASK && counts.all_once();
      }
      const int row = work.q_begin + step.query;
      const Range live = {0, work.q_len - step.query};
      QueryInputs& tiles = queries.acquire().inputs;
      const bool gathered = q.load(tiles.q, work.sequence, row, step.head, live, queries.filled());
      d_out.load(tiles.d_out, work.sequence, row, step.head, live, queries.filled());
      if (TILE_MAP && lane_id() == 0) shared.steps[queries.index()] = step;
      if (LISTED_BLOCKS && !step.full) counts.store(shared.listings[queries.index()]);
      __syncwarp();
      UNROLL
      for (int subtile = 0; subtile < SUBTILES; subtile++) {
        shared.terms[queries.index()][subtile].fetch(g, work,
                                                     {step.query + subtile * SUBTILE_ROWS, step.head});
      }
      // q and d_out have the same rows, so both were gathered or neither. The consumers fence half chunks.
      if (gathered && !HALF_CHUNKS) publish_copies();
      queries.filled().arrive_after_copies();
    }
  }
}

// `n` counts from the first step of a tile of keys, while the two warps' turns carry on across tiles.
DEVICE void add_d_q(const BackwardParams& g, Shared& shared, int turn) {
  Pipeline works(shared.works, shared.work_barriers);
  Pipeline queries(shared.queries, shared.query_barriers);
  queries.advance(turn);
  for (int n = turn;; works.release()) {
    const KeyWork work = uniform(works.wait());
    if (work.keys == 0) return;
    for (; n < work.steps; n += CONSUMERS, queries.advance(CONSUMERS)) {
      // The whole warp waits, because one lane alone would spin instead of sleeping.
      auto await_d_q = [&] { shared.d_q_filled[queries.index()].wait(queries.parity()); };
      if (TILE_MAP) await_d_q();  // only then is the step known
      const Step step = shared.step(g, work, n, queries.index());
      if (g.rows.semaphores) work.await_semaphore(g, step), fence_global_copies();
      if (!TILE_MAP) await_d_q();
      if (lane_id() == 0) {
        const int rows = min(work.q_len - step.query, TILE_ROWS);
        start_adding(g.rows.sum_row(work.row_index(g, step)), queries.current().d_q, rows * SUM_DIM);
        await_addends_read();
        queries.emptied().arrive_alone();
        if (g.rows.semaphores) await_additions(), fence_global_copies(), work.release_semaphore(g, step);
      }
      __syncwarp();
    }
    n -= work.steps;
  }
}

DEVICE void run_producer(const HopperBackwardParams& params, Shared& shared, int warp) {
  if (warp == 0) schedule_and_load_keys(params, shared);
  if (warp == 1) load_queries(params, shared);
  if (warp >= 2) add_d_q(params.backward, shared, warp - 2);
  await_copies(), await_additions();
}
