// The producer warpgroup of the Hopper prefill: one warp runs the tile scheduler, and the others load Q, K
// and V.
//
// With PAIRED, blocks 2i and 2i + 1 are a cluster that reads the same key tiles. Each block loads half of a
// tile and multicasts it to both, which halves the reads from L2 and leaves more power for the products.
#include "attention/forward/epilogue.cuh"
#include "attention/forward/small_pages.cuh"
#include "attention/forward/tile_scheduler.cuh"
#include "attention/shared/score.cuh"
#if STAGED_ENTRIES
#include "attention/forward/staged_entries.cuh"
#endif
#include "sm90/tma.cuh"
#include "sm90/widening.cuh"

constexpr int CONSUMERS = TILE_ROWS / 64;  // consumer warpgroups, each with 64 rows
constexpr int WORK_SLOTS = 4;
static_assert(SOURCE != SPARSE || (CONSUMERS == 2 && STAGES >= 2 && !FLOAT8 && !SPLIT_KEYS));

struct HopperParams {
  TensorMap q_map, k_map, v_map;
  AttentionParams attention;
  Schedule schedule;
  int box_keys;  // in one TMA copy of K or V; 0 if pages are too small for TMA
};

using QueryTile = Tile<64, DIM>;
using KeyTile = Tile<KEYS, DIM>;
using ValueTile = Tile<KEYS, VALUE_DIM>;

// Passes a tile's index from the first block of a pair to the second, which is never many rounds behind.
class ClusterMailbox {
  static constexpr int SIZE = 8;
  volatile u64 messages[SIZE];

 public:
  DEVICE void init() {
    for (int i = 0; i < SIZE; i++) messages[i] = 0;
  }
  DEVICE void send(u32 round, int value) {
    if (lane_id() > 0) return;
    asm volatile(
        "{ .reg .b32 there; mapa.shared::cluster.u32 there, %0, 1; st.relaxed.cluster.shared::cluster.u64 "
        "[there], %1; }" ::"r"(shared_address(const_cast<u64*>(messages + round % SIZE))),
        "l"(u64(round) << 32 | value)
        : "memory");
  }
  DEVICE int receive(u32 round) const {
    while (messages[round % SIZE] >> 32 != round) __nanosleep(100);
    return uniform(messages[round % SIZE]);
  }
};

struct Shared {
  QueryTile queries[CONSUMERS];
  KeyTile keys[STAGES];
  ValueTile values[STAGES];
#if STAGED_OUTPUT
  Staging staging[4 * CONSUMERS];
#else
  static constexpr Staging* staging = nullptr;
#endif
#if STAGED_ENTRIES
  StagedEntries entries[4 * CONSUMERS];
#endif
  ListedKeys listed_keys[SOURCE == SPARSE ? STAGES : 1];  // one for each stage of `keys`
  Work works[WORK_SLOTS];
  Split splits[WORK_SLOTS];
  Barrier queries_filled[CONSUMERS], queries_emptied[CONSUMERS];
  PipelineBarriers<STAGES> key_barriers, value_barriers;
  PipelineBarriers<WORK_SLOTS> work_barriers;
  Barrier work_wanted;
  Barrier landed[2][STAGES];  // float8 K and V, which are yet to be widened
  ClusterMailbox mailbox;

  DEVICE void init() {
    UNROLL
    for (int consumer = 0; consumer < CONSUMERS; consumer++)
      queries_filled[consumer].init(1), queries_emptied[consumer].init(4);
    key_barriers.init(4 * CONSUMERS << PAIRED), value_barriers.init(4 * CONSUMERS << PAIRED);
    work_barriers.init(4 * CONSUMERS + 3);
    work_wanted.init(1);
    UNROLL
    for (int i = 0; i < 2 * STAGES && FLOAT8; i++) landed[i / STAGES][i % STAGES].init(1);
    if (PAIRED) mailbox.init();
    publish_barriers();
  }
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// Where two consumers' sparse lists differ, each gets a tile of its own, one after the other.
DEVICE bool consumers_share_tile(const Work& work, int tile) {
  return SOURCE != SPARSE || tile < work.shared_tiles;
}

DEVICE void schedule_work(const HopperParams& params, Shared& shared) {
  Pipeline works(shared.works, shared.work_barriers);
  TileScheduler scheduler;
  // Where shapes alone decide the first tile, it is worked out before the PDL wait.
  if (!TileScheduler::equal_sequences(params.attention) || SOURCE == SPARSE || TILE_MAP) await_prior_kernel();
  scheduler.splitter.plan(params.attention, params.schedule.split_states, params.schedule.slots);
  for (u32 round = 0;; round++) {
    if (PAIRED && params.schedule.counter && round > 0) {  // the first block fetches for both
      if (blockIdx.x % 2 == 0)
        scheduler.fetch_next(params.schedule, 2), shared.mailbox.send(round, scheduler.index + 1);
      if (blockIdx.x % 2 == 1) scheduler.index = shared.mailbox.receive(round);
    } else {
      scheduler.fetch_next(params.schedule);
    }
    Work& work = works.acquire();
    const bool more = scheduler.describe(params.attention, params.schedule, work);
    if (SPLIT_KEYS && more) shared.splits[works.index()] = scheduler.splitter.current();
    __syncwarp();
    works.filled().arrive();
    works.advance();
    if (!more) return;
    if (round == 0) await_prior_kernel();
    scheduler.check_pages(params.attention, work);  // consumers read `bad` only once they have the next work
    scheduler.splitter.record(params.schedule.split_states, scheduler.index, work);
    // A tile fetched early might wait here while another block has nothing to do.
    if (params.schedule.counter) shared.work_wanted.wait(round % 2);
  }
}

DEVICE void load_queries(const HopperParams& params, Shared& shared) {
  const AttentionParams& p = params.attention;
  Pipeline works(shared.works, shared.work_barriers);
  for (u32 round = 0;; round++, works.release()) {
    const Work& work = works.wait();
    if (work.tokens == 0) return;
    auto corner = [&](int consumer) {
      return corner_in(p.q, work.sequence, work.q_row + p.packing.heads.quotient(64 * consumer), work.head);
    };
    if (round > 0 && lane_id() < CONSUMERS) prefetch_box<QueryTile>(params.q_map, corner(lane_id()));
    UNROLL
    for (int consumer = 0; consumer < CONSUMERS; consumer++) {
      Barrier& filled = shared.queries_filled[consumer];
      shared.queries_emptied[consumer].wait(~round & 1);
      if (Q_IN_REGISTERS && round > 0) publish_stores();  // orders TMA after the consumer's ldmatrix
      filled.arrive_expecting(sizeof(QueryTile));
      if (lane_id() == 0) copy_box(shared.queries[consumer], 0, params.q_map, corner(consumer), filled);
    }
    __syncwarp();
  }
}

// Starts filling the next tile of K or V, which completes a phase of `landed`. `key_at(column)` is each key's
// position, and `boxed` says whether the keys come in consecutive runs that each fill a TMA box. TMA copies
// the tile if those runs hold only live keys. Otherwise the warp gathers it with cp.async.
template <bool VALUES, class Tiles, class KeyAt, class OnAcquire>
DEVICE void load_tile(const HopperParams& params, const Work& work, Tiles& tiles, Barrier& landed,
                      KeyAt key_at, bool boxed, OnAcquire on_acquire) {
  const AttentionParams& p = params.attention;
  const Strided& array = VALUES ? p.v : p.k;
  const int box_keys = SOURCE == CONTIGUOUS ? KEYS : params.box_keys;
  const int first_column = PAIRED ? blockIdx.x % 2 * KEYS / 2 : 0,
            column = first_column + lane_id() * box_keys;
  const bool has_box = lane_id() * box_keys < KEYS >> PAIRED;
  Slot slot = {};
  if (SOURCE == CONTIGUOUS) {
    // Masks discard the scores of other keys, but in V, 0 * NaN would spread. Past the array, TMA reads 0.
    const int key = key_at(0);
    const bool ends_array = work.live.end && work.kv_begin + work.live.end == p.batch.capacity;
    boxed = !VALUES || work.live.holds(key, ends_array ? 1 : KEYS);
    slot = {work.sequence, work.kv_begin + key + first_column};
  } else if (SOURCE == PAGED) {
    boxed &= work.live.holds(key_at(0), KEYS);
    if (boxed) slot = find_slot(p, work, has_box ? key_at(column) : NO_KEY);
  } else if (boxed) {
    const int first = has_box ? key_at(column) : NO_KEY,
              last = has_box ? key_at(column + box_keys - 1) : NO_KEY;
    slot = find_slot(p, work, first);
    boxed = __all_sync(ALL_LANES, !has_box || (work.live.holds(first) && work.live.holds(last)));
  }

  PagedRows paged_rows;
  if (SOURCE == PAGED && !boxed) paged_rows.look_up(p, work, array, key_at(0));

  auto& tile = landing_place<Stored>(tiles.acquire());
  on_acquire();
  if (boxed) {
    landed.arrive_expecting(sizeof(tile));
    __syncwarp();
    const BoxCorner corner = corner_in(array, slot.outer, slot.row, work.kv_head);
    // TMA takes its operands from uniform registers. Left to itself, the compiler loops over the lanes once
    // for each panel, which takes longer than a tile can wait.
#pragma unroll 2
    for (int box = 0; box * box_keys < KEYS >> PAIRED; box++) {
      auto of_box = [&](int own) { return SOURCE == CONTIGUOUS ? own : __shfl_sync(ALL_LANES, own, box); };
      const BoxCorner at = {of_box(corner.outer), of_box(corner.row), corner.head};
      if (elected())
        copy_box<PAIRED>(tile, first_column + box * box_keys, VALUES ? params.v_map : params.k_map, at,
                         landed);
    }
  } else {
    const int columns = VALUES ? p.value_columns() : p.key_columns();
    if constexpr (SOURCE == PAGED) {
      paged_rows.gather(tile, array, work.kv_head, columns);
    } else {
      constexpr int STEP = KEYS % 32 || CONSUMERS > 2 ? 16 : 32;
      slot = find_slot(p, work, key_at(lane_id() % STEP));
      NO_UNROLL
      for (int row = 0; row < KEYS; row += STEP) {
        const Stored* address = slot.in(array, work);
        if (row + STEP < KEYS) slot = find_slot(p, work, key_at(row + STEP + lane_id() % STEP));
        gather_rows<STEP, true>(tile, row, columns, 1, address);
      }
    }
    if (FLOAT8) {
      landed.arrive_after_copies();
    } else {
      publish_copies();  // here, so that the consumers' loop needs no fence
      __syncwarp();
      landed.arrive();
    }
  }
  tiles.advance();
}

template <bool VALUES, class Tiles>
DEVICE void load_listed_tiles(const HopperParams& params, Shared& shared, const Work& work, Tiles& tiles,
                              int tile) {
  const AttentionParams& p = params.attention;
  const bool both = consumers_share_tile(work, tile);
  NO_UNROLL
  for (int consumer = 0; consumer < (both ? 1 : LISTS); consumer++) {
    const Listing& list = work.lists[consumer];
    const Range wanted = work.seen_by_any(p, 64 * consumer, both ? TILE_ROWS : 64 * consumer + 63);
    auto key_at = [&](int column) { return listed_key(p, list, wanted, tile * KEYS + column); };
    load_tile<VALUES>(params, work, tiles, tiles.filled(), key_at,
                      (tile + 1) * KEYS <= list.blocks * SPARSE_BLOCK, [&] {
                        if (!VALUES) shared.listed_keys[tiles.index()].record(key_at);
                      });
  }
}

// Hands a float8 tile to the consumers, once it has landed.
template <class Tiles>
DEVICE void convert_tile(Tiles& tiles, Barrier (&landed)[STAGES]) {
  landed[tiles.index()].wait(tiles.parity());
  widen_in_place(tiles.acquired());
  publish_stores(), __syncwarp(), tiles.filled().arrive();
  tiles.advance();
}

template <bool VALUES, class Tiles>
DEVICE void load_key_tiles(const HopperParams& params, Shared& shared, Tiles tiles) {
  Pipeline works(shared.works, shared.work_barriers);
  Tiles unconverted = tiles;
  bool lags = false;
  for (;; works.release()) {
    const Work& work = works.wait();
    if (work.tokens == 0) break;
    for (TileCursor at = work.start(), next; at.tile >= work.first_tile; at = next) {
      const int tile = at.tile;
      next = work.next(at);
      // The scheduler is asked for more when one tile is left after this.
      const bool nearly_done = next.tile == work.first_tile || work.last_tile == work.first_tile;
      if (!VALUES && nearly_done && params.schedule.counter) shared.work_wanted.arrive();
      if constexpr (SOURCE == SPARSE) {
        load_listed_tiles<VALUES>(params, shared, work, tiles, tile);
      } else {
        Barrier& landed = FLOAT8 ? shared.landed[VALUES][tiles.index()] : tiles.filled();
        load_tile<VALUES>(
            params, work, tiles, landed, [&](int column) { return tile * KEYS + column; }, params.box_keys,
            [] {});
      }
      // With a stage to spare, a tile is converted while the next is on its way.
      if (FLOAT8 && (lags || STAGES == 2)) convert_tile(unconverted, shared.landed[VALUES]);
      lags = STAGES > 2;
    }
    __syncwarp();
  }
  if (FLOAT8 && lags) convert_tile(unconverted, shared.landed[VALUES]);
  await_copies();
}

DEVICE void run_producer(const HopperParams& params, Shared& shared, int warp) {
  if (warp == 0) schedule_work(params, shared);
  await_prior_kernel();
  if (warp == 1) load_queries(params, shared);
  if (warp == 2) load_key_tiles<false>(params, shared, Pipeline(shared.keys, shared.key_barriers));
  if (warp == 3) load_key_tiles<true>(params, shared, Pipeline(shared.values, shared.value_barriers));
}
