// Prefill on Hopper, warp-specialised: a producer warpgroup loads by TMA, and two or three consumer
// warpgroups multiply by wgmma.
//
// A consumer sees one unbroken stream of key tiles. Each tile's softmax runs while the tensor cores add the
// previous tile's P V, even where one tile of queries ends and the next begins.
#include "attention/forward/epilogue.cuh"
#include "attention/forward/key_chunks.cuh"
#include "attention/forward/producer_sm90.cuh"
#include "sm90/wgmma.cuh"

using Factor = Choose<EIGHT_BITS, e4m3, Choose<FLOAT8, f16, T>>;  // the type of the weights
// Unless the rules need true products, the softmax takes over the scales of eight-bit ones.
constexpr bool FOLDS_SCALES = EIGHT_BITS && !SOFTCAP && !PRESCALE;
static_assert(!QUANTISED || (FOLDS_SCALES && !HAS_MASK && !DROPOUT));

// A consumer's end of the K or V pipeline, which skips the tiles that are for the other consumer alone.
// Despite skipping, it cannot mistake an earlier phase for the one that it waits for: the consumers
// alternate, and each waits for sparse tiles only after it has passed the ping-pong barrier.
template <class Item, bool IN_PAIR>
class ConsumerPipeline {
  Pipeline<Item, STAGES> tiles;
  bool shared = true;
  int consumer;

 public:
  DEVICE ConsumerPipeline(Item (&items)[STAGES], PipelineBarriers<STAGES>& barriers, int consumer)
      : tiles(items, barriers), consumer(consumer) {}

  DEVICE int index() const { return tiles.index(); }

  DEVICE const Item& wait(bool is_shared) {
    shared = SOURCE != SPARSE || is_shared;
    if (!shared) tiles.advance(consumer);
    return tiles.wait();
  }

  DEVICE const Item& wait_again() { return tiles.wait(); }

  DEVICE void release() {
    if (SOURCE == SPARSE || (QUANTISED && ARRIVING_LANES > 1))
      __syncwarp();  // every lane has read the listed keys, or the scales
    if (IN_PAIR) {
      tiles.emptied().arrive_in_pair(), tiles.advance();
    } else {
      tiles.release(shared ? 1 : CONSUMERS);
    }
    if (!shared) tiles.advance(CONSUMERS - 1 - consumer);
  }
};

// A consumer's queries, which wgmma reads from registers if there are enough. That spares shared memory a
// third of the traffic of Q K^T.
class Queries {
  QueryTile& tile;
  Barrier &filled, &emptied;
  u32 round = 0;
  LeftOperand<DIM, Operand> registers;
  float factors[2];  // of the products with eight-bit keys, for the thread's rows

 public:
  DEVICE Queries(Shared& shared, int consumer)
      : tile(shared.queries[consumer]),
        filled(shared.queries_filled[consumer]),
        emptied(shared.queries_emptied[consumer]) {}

  // The warpgroup must meet at a barrier before its next product.
  DEVICE void fetch(const HopperParams& params, const Work& work, int first_row) {
    const AttentionParams& p = params.attention;
    float key_scale = SCALED ? p.product_scale(work.sequence, work.kv_head) : 1;
    UNROLL
    for (int half = 0; half < 2; half++) {
      auto row = [&] { return Row(p, work, first_row + Accumulator<8>::row(half)); };
      factors[half] = QUANTISED ? row().in<RowScale>(params.scales.rows, work)->scale : 1;
    }
    filled.wait(round++ % 2);
    if constexpr (WIDENS && !SAME<Factor, T>)
      convert_to_float16(tile, threadIdx.x / 32 % 4 * 16, factors), publish_stores(), __syncwarp();
    if (FLOAT8 && FOLDS_SCALES && __any_sync(ALL_LANES, key_scale < 0)) negate(), key_scale = -key_scale;
    factors[0] *= key_scale, factors[1] *= key_scale;
    if constexpr (Q_IN_REGISTERS) {
      UNROLL
      for (int step = 0; step < registers.STEPS; step++) {
        registers.blocks[step] = load_block<Role::LEFT>(tile, threadIdx.x / 32 % 4 * 16, step);
      }
    }
  }

  DEVICE void issue_product(Accumulator<KEYS>& scores, const KeyTile& keys) const {
    if constexpr (Q_IN_REGISTERS) {
      issue_transposed(scores, registers, keys);
    } else {
      issue_transposed(scores, tile, keys);
    }
  }

  DEVICE void apply_scales(Accumulator<KEYS>& products) const {
    UNROLL
    for (int i = 0; i < KEYS / 2 && SCALED && !FOLDS_SCALES; i++) products.values[i] *= factors[i / 2 % 2];
  }

  DEVICE ScoreUnits units(float key_scale) const {
    if (!FOLDS_SCALES) return {};
    return {{fma(factors[0], key_scale, ScoreUnits::TINY), fma(factors[1], key_scale, ScoreUnits::TINY)}};
  }

  // Called after each product: frees the tile as soon as no later one will read it.
  DEVICE void used(bool first, bool last) { emptied.arrive(1, Q_IN_REGISTERS ? first : last); }

 private:
  // Gives the warp's rows of float8 the sign of their scale, which the softmax cannot take.
  DEVICE void negate() {
    NO_UNROLL
    for (int i = 0; i < 16 * tile.PANELS; i++) {
      char* const row = tile.bytes + i / 16 * tile.PANEL_BYTES + (threadIdx.x / 32 % 4 * 16 + i % 16) * 128;
      reinterpret_cast<u32*>(row)[lane_id()] ^= 0x80808080;
    }
    publish_stores(), __syncwarp();
  }
};

// `warp` counts from the first consumer's first warp.
DEVICE void run_consumer(const HopperParams& params, Shared& shared, int warp) {
  const AttentionParams& p = params.attention;
  const int consumer = warp / 4, first_row = 16 * warp;
  Pipeline works(shared.works, shared.work_barriers);
  Queries queries(shared, consumer);
  ConsumerPipeline<KeyTile, PAIRED> keys(shared.keys, shared.key_barriers, consumer);
  ConsumerPipeline<ValueTile, PAIRED && !TRANSPOSES> values(shared.values, shared.value_barriers, consumer);
  const PingPongBarrier<CONSUMERS> ping_pong(consumer);
  ChunkedSoftmax<VALUE_DIM> softmax;
  Accumulator<KEYS> scores;
  LeftOperand<KEYS, Choose<EIGHT_BITS, e4m3, u16>> weights;  // of the tile before
  Accumulator<VALUE_DIM> sums;
  const Work* work;
  Range unmasked;
  RowDropout dropout;
  TileCursor at;
  int first_tile, shared_tiles = 0;
  bool weights_shared;
  [[maybe_unused]] int merges = false;  // the work has had a run before this one: see runs.cuh
  float key_scale = 1;

#if STAGED_ENTRIES
  auto request_entries = [&](TileCursor tile) { shared.entries[warp].request(p, *work, first_row, tile); };
  auto entries = [&]() -> auto& { return shared.entries[warp].wait(); };
#else
  auto request_entries = [](TileCursor) {};
  auto entries = [] { return DirectEntries{}; };
#endif
  // The lowest tile of the run that has just begun, whose first weights wait for their tile of V.
  auto find_run_end = [&] {
    if constexpr (EIGHT_BITS) {
      int tiles = params.runs.fewest_tiles;
      if (__all_sync(ALL_LANES,
                     at.tile - tiles >= first_tile && work->live.holds(at.tile * KEYS, SAMPLED_KEYS)))
        tiles = off_centre(p, values.wait_again(), consumer) ? tiles : params.runs.most_tiles;
      return max(first_tile, at.tile - tiles + 1);
    } else {
      return first_tile;
    }
  };
  auto begin = [&](const Work& next) {
    work = &next, unmasked = next.unmasked;
    at = next.start(), first_tile = uniform(next.first_tile);
    if (SOURCE == SPARSE) shared_tiles = uniform(next.shared_tiles);
    if (__any_sync(ALL_LANES, next.tokens == 0)) return false;
    request_entries(at);
    dropout = {p, next, first_row};
    queries.fetch(params, next, first_row);
    return true;
  };
  enum { QK = 1, PV = 2 };
  // Tiles that the producer has not fenced are fenced first, while the other consumer has its turn.
  auto await_turn = [&](int products) {
    if (CONSUMERS_FENCE && products & QK) keys.wait_again();
    if (CONSUMERS_FENCE && products & PV) values.wait_again();
    if (CONSUMERS_FENCE) publish_stores();  // the queries too
    ping_pong.wait();
  };
  auto issue_qk = [&] {
    const KeyTile& tile = keys.wait(at.tile < shared_tiles);
    if (QUANTISED) key_scale = shared.key_scales[keys.index()][lane_id() % KEY_GROUPS];
    queries.issue_product(scores, tile);
  };
  auto issue_pv = [&] { issue_add(sums, weights, values.wait(weights_shared)); };
  auto score_tile = [&](auto await_qk, bool first_product) {
    const ConsecutiveKeys positions = {at.tile * KEYS};
    auto finish_qk = [&] { await_qk(), queries.used(first_product, at.tile == first_tile); };
    if constexpr (SOURCE == SPARSE) {
      finish_qk();
      score(p, *work, unmasked, first_row, scores, shared.listed_keys[keys.index()]);
      keys.release();
    } else {
      Scorer<KEYS, ConsecutiveKeys, ONE_HEAD> scorer(p, *work, first_row, positions, at.is_full());
      finish_qk();
      keys.release();
      queries.apply_scales(scores);
      scorer.score(scores, unmasked, entries());
    }
    if (STAGED_ENTRIES && at.tile > first_tile) request_entries(work->next(at));
  };
  auto drop = [&] { dropout.apply(p, scores, {at.tile * KEYS}); };
  auto await_qk = [&] { await_product<1>(scores); };  // P V stays in flight
  auto first_softmax_step = [&](auto await_qk, bool first_product) {
    score_tile(await_qk, first_product), softmax.restart(p, scores, at.tile, queries.units(key_scale)),
        drop();
  };
  auto softmax_step = [&] {
    score_tile(await_qk, false);
    const auto rescale = softmax.absorb(p, scores, at.tile, queries.units(key_scale));
    drop();
    return rescale;
  };
  auto keep_weights = [&] { weights.narrow_from<Factor>(scores), weights_shared = at.tile < shared_tiles; };
  // The assembler moves a wait to the top of its basic block, ahead of the exponentials, which then cannot
  // overlap P V. At the head dims where that matters, a barrier test that always passes ends the basic block.
  auto finish_softmax_first = [&] {
    if (!EIGHT_BITS && VALUE_DIM > 64 && VALUE_DIM < 256)
      pin(scores), softmax.pin_sums(), values.wait_again();
  };
  auto await_pv = [&] { await_product<0>(sums), values.release(); };
  auto close_work = [&](const auto& softmax) {
#if SPLIT_KEYS
    const SplitEpilogue<STAGED_OUTPUT> epilogue(p, params.schedule.split_states, works.current(),
                                                shared.splits[works.index()], first_row, softmax);
#else
    const Epilogue<STAGED_OUTPUT> epilogue(p, works.current(), first_row, softmax);
#endif
    __syncwarp();
    works.release();
    return epilogue;
  };
  auto close = [&](bool continues) {
#if EIGHT_BITS
    RunEpilogue<decltype(close_work(softmax))> epilogue = {{p, params.runs, merges, softmax}, continues};
    merges = continues;
    if (continues) epilogue.run.keep_stats();
    if (QUANTISED && !continues) epilogue.run.restore_scores(p, params.scales, works.current(), first_row);
    if (!continues) epilogue.last = close_work(epilogue.run);
    return epilogue;
#else
    return close_work(softmax);
#endif
  };

  if (!begin(works.wait())) return;
  await_turn(QK), issue_qk(), ping_pong.signal_next();
  first_softmax_step([&] { await_product<0>(scores); }, true);
  keep_weights();

  while (true) {
    sums.clear();
    const int run_end = find_run_end();
    while ((at = work->next(at)).tile >= run_end) {
      await_turn(QK | PV), issue_qk(), issue_pv(), ping_pong.signal_next();
      const auto rescale = softmax_step();
      finish_softmax_first();
      await_pv();  // until here the tensor cores own `sums` and `weights`
      keep_weights();
      rescale.apply(p, sums);
    }
    const bool continues = EIGHT_BITS && __any_sync(ALL_LANES, at.tile >= first_tile);
    if (!continues && !begin(works.wait_for_next())) break;

    // Between two work tiles or runs, the next one's first Q K^T overlaps this one's last P V.
    await_turn(QK | PV), issue_qk(), issue_pv(), ping_pong.signal_next();
    const auto last_fold = softmax.close(p);
    const auto epilogue = close(continues);
    first_softmax_step(await_qk, !continues);
    await_pv();
    keep_weights();
    if (EIGHT_BITS) pin(weights), softmax.pin_sums();  // frees the scores' registers for the merge
    last_fold.apply(p, sums);
    epilogue.store(p, sums, shared.staging + warp);
  }

  await_turn(PV), issue_pv(), ping_pong.signal_next();
  const auto last_fold = softmax.close(p);
  const auto epilogue = close(false);
  await_pv();
  last_fold.apply(p, sums);
  epilogue.store(p, sums, shared.staging + warp);
}

#if PAIRED
#define CLUSTER __cluster_dims__(2)
#else
#define CLUSTER
#endif

extern "C" __global__ void CLUSTER __launch_bounds__(128 * (CONSUMERS + 1), 1)
    prefill_sm90(const __grid_constant__ HopperParams params) {
  Shared& shared = shared_memory<Shared>();
  const int warp = warp_id();
  if (threadIdx.x == 0) shared.init();
  if (threadIdx.x == 32 && !HALF_CHUNKS)
    prefetch_map(params.q_map), prefetch_map(params.k_map), prefetch_map(params.v_map);
  PAIRED ? sync_cluster() : __syncthreads();

  if (warp < 4) {
    shrink_registers_to<PRODUCER_REGISTERS>();
    run_producer(params, shared, warp);
    if (PAIRED) sync_cluster();
  } else {
    grow_registers_to<CONSUMER_REGISTERS>();
    await_prior_kernel();
    run_consumer(params, shared, warp - 4);
    if (PAIRED) sync_cluster();  // until here the other block arrives on this one's barriers
  }
}
