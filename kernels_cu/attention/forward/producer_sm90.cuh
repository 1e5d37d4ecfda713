// The producer warpgroup of the Hopper prefill: one warp runs the tile scheduler, and the others load Q, K
// and V.
//
// With PAIRED, blocks 2i and 2i + 1 are a cluster that reads the same key tiles. Each block loads half of a
// tile and multicasts it to both, which halves the reads from L2 and leaves more power for the products.
#include "attention/forward/converters_sm90.cuh"
#include "attention/forward/half_chunks.cuh"
#include "attention/forward/key_loads_sm90.cuh"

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
  Transposer transposer(shared, 0);
  Widener<false, true> key_widener(shared);
  Widener<true, true> value_widener(shared);
  for (u32 round = 0;; round++, works.release()) {
    const Work& work = works.wait();
    if (work.tokens == 0) return;
    auto corner = [&](int consumer) {
      return corner_in(p.q, work.sequence, work.q_row + p.packing.heads.quotient(64 * consumer), work.head);
    };
    if (HALF_CHUNKS && round > 0) prefetch_queries(p, work);
    if (!HALF_CHUNKS && round > 0 && lane_id() < CONSUMERS)
      prefetch_box<QueryTile>(params.q_map, corner(lane_id()));
    UNROLL
    for (int consumer = 0; consumer < CONSUMERS; consumer++) {
      Barrier& filled = shared.queries_filled[consumer];
      shared.queries_emptied[consumer].wait(~round & 1);
      if (HALF_CHUNKS) {
        gather_queries(p, work, 64 * consumer, shared.queries[consumer]);
        filled.arrive_after_copies();
        continue;
      }
      if (Q_IN_REGISTERS && round > 0) publish_stores();  // orders TMA after the consumer's ldmatrix
      filled.arrive_expecting(sizeof(QueryTile));
      if (lane_id() == 0) copy_box(shared.queries[consumer], 0, params.q_map, corner(consumer), filled);
    }
    __syncwarp();
    if constexpr (FLOAT8) {
      for (TileCursor at = work.start(); at.tile >= work.first_tile; at = work.next(at))
        transposer.next_tile(), key_widener.next_tile(), value_widener.next_tile();
      __syncwarp();
    }
  }
}

template <bool VALUES, class Tiles>
DEVICE void load_listed_tiles(const HopperParams& params, Shared& shared, const Work& work, Tiles& tiles,
                              int tile) {
  const AttentionParams& p = params.attention;
  const bool both = consumers_share_tile(work, tile);
  NO_UNROLL
  for (int consumer = 0; consumer < (both ? 1 : LISTS); consumer++) {
    const Range wanted = work.seen_by_any(p, 64 * consumer, both ? TILE_ROWS : 64 * consumer + 63);
    load_listed_tile<VALUES>(params, work, work.lists[consumer], wanted, tile * KEYS, tiles,
                             shared.listed_keys[tiles.index()]);
  }
}

// Loads a slot of what quantise.cu has made. A slot that does not exist reads as zeros.
[[maybe_unused]] __device__ const float4 NO_KEY_SCALES = {};

template <bool VALUES, class Tiles>
DEVICE void load_slot(const HopperParams& params, Shared& shared, const Work& work, Tiles& tiles, int tile) {
  const int first = work.live.end ? params.scales.first_slots[work.sequence] : -1;
  const int slot = first < 0 ? -1 : first + tile,
            row = PAIRED ? blockIdx.x % 2 * (VALUES ? VALUE_DIM : KEYS) / 2 : 0;
  auto& to = tiles.acquire();
  auto& scales = shared.key_scales[tiles.index()];
  tiles.filled().arrive_expecting(sizeof(to) + !VALUES * sizeof(scales));
  __syncwarp();
  if (elected()) {
    copy_box<PAIRED>(to, row, VALUES ? params.v_map : params.k_map, {slot, row, work.kv_head},
                     tiles.filled());
    const void* from = slot < 0 ? &NO_KEY_SCALES.x : params.scales.of_keys(slot, work.kv_head);
    if (!VALUES) copy_bytes(scales, from, sizeof(scales), tiles.filled());
  }
  tiles.advance();
}

template <bool VALUES, class Tiles>
DEVICE void load_key_tiles(const HopperParams& params, Shared& shared, Tiles tiles) {
  Pipeline works(shared.works, shared.work_barriers);
  Widener<VALUES, false> widener(shared);
  Transposer transposer(shared, 1);
  auto convert = [&] {
    widener.next_tile();
    if constexpr (VALUES) transposer.next_tile();
  };
  bool lags = false;
  for (;; works.release()) {
    const Work& work = works.wait();
    if (work.tokens == 0) break;
    [[maybe_unused]] PageLoader<VALUES> pages(params, work, work.last_tile);
    for (TileCursor at = work.start(), next; at.tile >= work.first_tile; at = next) {
      const int tile = at.tile;
      next = work.next(at);
      // The scheduler is asked for more when one tile is left after this.
      const bool nearly_done = next.tile == work.first_tile || work.last_tile == work.first_tile;
      if (!VALUES && nearly_done && params.schedule.counter) shared.work_wanted.arrive();
      if constexpr (SOURCE == SPARSE) {
        load_listed_tiles<VALUES>(params, shared, work, tiles, tile);
      } else if constexpr (QUANTISED) {
        load_slot<VALUES>(params, shared, work, tiles, tile);
      } else if constexpr (HALF_CHUNKS) {
        gather_keys<VALUES>(params.attention, work, tile * KEYS, tiles.acquire());
        tiles.filled().arrive_after_copies();
        tiles.advance();
      } else {
        Barrier& landed = WIDENS ? shared.landed[VALUES][tiles.index()] : tiles.filled();
        if constexpr (SOURCE == PAGED) pages.load(tile, next.tile, tiles, landed);
        if constexpr (SOURCE != PAGED) load_contiguous_tile<VALUES>(params, work, tile * KEYS, tiles, landed);
      }
      // With a stage to spare, a tile is converted while the next is on its way.
      constexpr bool SPARE_STAGE = STAGES > 2 || TRANSPOSES;
      if (FLOAT8 && (lags || !SPARE_STAGE)) convert();
      lags = SPARE_STAGE;
    }
    __syncwarp();
  }
  if (FLOAT8 && lags) convert();
  await_copies();
}

DEVICE void run_producer(const HopperParams& params, Shared& shared, int warp) {
  if (warp == 0) schedule_work(params, shared);
  await_prior_kernel();
  if (warp == 1) load_queries(params, shared);
  if (warp == 1 && HALF_CHUNKS) await_copies();
  if (warp == 2) load_key_tiles<false>(params, shared, Pipeline(shared.keys, shared.key_barriers));
#if TRANSPOSES
  if (warp == 3)
    load_key_tiles<true>(params, shared, Pipeline(shared.untransposed, shared.untransposed_barriers));
#else
  if (warp == 3) load_key_tiles<true>(params, shared, Pipeline(shared.values, shared.value_barriers));
#endif
}
