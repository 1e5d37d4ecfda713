// Latent attention (MLA) on Hopper: V is the first 512 of K's 576 columns, so a key tile is loaded once.
//
// The sums of 64 rows fill half the registers, and their queries a third of shared memory. So the work is
// divided by product. One warpgroup, the scorer, keeps the queries in registers, multiplies Q K^T and does
// the softmax. Two more, the adders, each add P V to half of the columns, and load the tiles in between. The
// batch's keys are split among the blocks as in a decode, and merge_splits.cu follows.
#define FEW_SPARE_REGISTERS
#include "attention/forward/latent_producer_sm90.cuh"
#include "attention/shared/score.cuh"
#include "sm90/wgmma.cuh"
#include "sm90/widening.cuh"

using Factor = Choose<FLOAT8, f16, T>;  // the type of the products
using Sums = Accumulator<VALUE_DIM / 2>;

// The scorer is warpgroup 0.
DEVICE void sync_warpgroup(int warpgroup) {
  asm volatile("bar.sync %0, 128;" ::"r"(1 + warpgroup) : "memory");
}

// Numbers the groups of four threads that hold the same two rows.
DEVICE int quad(int first_row) { return first_row / 2 + lane_id() / 4; }

// One warp describes the block's next segment.
DEVICE void schedule(const LatentParams& params, Shared& shared, StreamKScheduler& scheduler, int slot,
                     bool is_first) {
  const AttentionParams& p = params.attention;
  Segment& segment = shared.segments[slot];
  scheduler.next(p, p.batch, params.stream_k, segment);
  __syncwarp();
  if (!uniform(segment.work.tokens)) return;
  const Split split = scheduler.split(params.stream_k, segment);
  if (lane_id() == 0) {
    shared.splits[slot] = split;
    SplitWork& left = params.splits.work(blockIdx.x, !is_first);
    if (split.splits > 1) left.work = segment.work, left.split = split;
  }
  __syncwarp();
}

DEVICE StreamKScheduler& stored_scheduler(const LatentParams& params) {
  return static_cast<StreamKScheduler*>(params.schedulers)[32 * blockIdx.x + lane_id()];
}

// Of the partial state that a split segment leaves; null past its rows.
DEVICE StateRow* state_row(const LatentParams& params, const Shared& shared, int segment, int row) {
  const Split& split = shared.splits[segment];
  const bool exists = row < shared.segments[segment].work.tokens * params.attention.packing.heads.value;
  return exists ? params.splits.state(split.first_slot + split.own) + row : nullptr;
}

// The scorer's queries.
class Queries {
  static constexpr int STEPS = (DIM - LastQueries::WIDTH) / 16;  // that are in registers
  LeftOperand<16 * STEPS> registers;

 public:
  DEVICE Queries(const AttentionParams& p, Shared& shared, const Work& work, Stage& stage, int warp) {
    if constexpr (FLOAT8) {
      const float key_scale = p.product_scale(work.sequence, work.kv_head);
      float scales[2] = {1, 1};
      if constexpr (!SAME<Factor, T>) convert_to_float16(stage, 16 * warp, scales);
      if (lane_id() % 4 == 0)
        shared.score_scales[quad(16 * warp)] = {scales[0] * key_scale, scales[1] * key_scale};
      __syncwarp();
    }
    UNROLL
    for (int step = STEPS; step < DIM / 16; step++) {
      store_block(reinterpret_cast<Staging*>(&shared.last_queries)[(step - STEPS) / 4 * 4 + warp], step % 4,
                  load_block<Role::LEFT>(stage, 16 * warp, step));
    }
    UNROLL
    for (int step = 0; step < STEPS; step++)
      registers.blocks[step] = load_block<Role::LEFT>(stage, 16 * warp, step);
    publish_stores();
    sync_warpgroup(0);
  }

  // The assembler gives wgmma no operand in the first 24 registers, which leaves one block too few. So the
  // last block changes places with the first, once that has been read.
  template <class Action>
  DEVICE void multiply(Accumulator<KEYS>& scores, const Shared& shared, const Stage& keys,
                       Action once_issued) {
    const Descriptor a(shared.last_queries), b(keys);
    auto right = [&](int step) { return b.plus(column_bytes<Stage>(step)); };
    begin_product();
    wgmma_transposed(scores, registers.blocks[0], right(0), false);
    commit_product();
    UNROLL
    for (int step = 1; step < STEPS - 1; step++) {
      wgmma_transposed(scores, registers.blocks[step], right(step));
    }
    commit_product();
    asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
    swap_ends();
    begin_product();
    wgmma_transposed(scores, registers.blocks[0], right(STEPS - 1));
    UNROLL
    for (int step = STEPS; step < DIM / 16; step++)
      wgmma_transposed(scores, a.plus(column_bytes<LastQueries>(step - STEPS)), right(step));
    commit_product();
    once_issued();
    await_product<0>(scores);
    swap_ends();
  }

 private:
  // By XOR, so that the assembler cannot just rename the registers.
  DEVICE void swap_ends() {
    UNROLL
    for (int i = 0; i < 4; i++) {
      asm volatile("xor.b32 %0, %0, %1; xor.b32 %1, %0, %1; xor.b32 %0, %0, %1;"
                   : "+r"(registers.blocks[0].quarters[i]),
                     "+r"(registers.blocks[STEPS - 1].quarters[i])::"memory");
    }
  }
};

DEVICE void run_scorer(const LatentParams& params, Shared& shared, int warp) {
  const AttentionParams& p = params.attention;
  const int first_row = 16 * warp;
  PipelineState position;
  auto await_item = [&]() -> Stage& {
    shared.filled[position.stage()].wait(position.parity());
    publish_stores();  // those of the loading warps, which cannot wait for their copies
    return shared.stages[position.stage()];
  };
  auto pass_on = [&] { __syncwarp(), shared.scored[position.stage()].arrive(), position.advance(); };

  for (int segment = 0; uniform(shared.segments[segment].work.tokens); segment = next_segment(segment)) {
    const Work& work = shared.segments[segment].work;
    if (warp == 3) {
      StreamKScheduler scheduler = stored_scheduler(params);
      schedule(params, shared, scheduler, next_segment(next_segment(segment)), false);
      stored_scheduler(params) = scheduler;
    }
    Queries queries(p, shared, work, await_item(), warp);
    pass_on();

    OnlineSoftmax softmax;
    // If the next keys are there, the adders learn of a tile's weights only when the next Q K^T is under way.
    // Their P V then keeps the tensor cores busy during the next softmax.
    bool withheld = false;
    for (int tile = uniform(work.last_tile);; tile--) {
      if (values_apart(p)) await_item(), pass_on();
      Accumulator<KEYS> scores;
      queries.multiply(scores, shared, await_item(),
                       [&] { shared.scored[previous_stage(position.stage())].arrive(1, withheld); });

      UNROLL
      for (int i = 0; i < KEYS / 2 * FLOAT8; i++)
        scores.values[i] *= shared.score_scales[quad(first_row)][i / 2 % 2];
      score(p, work, work.unmasked, first_row, scores, ConsecutiveKeys{tile * KEYS});
      const Rescale rescale = softmax.absorb(p, scores);
      if (lane_id() % 4 == 0)
        shared.factors[position.stage()][quad(first_row)] = {rescale.factors[0], rescale.factors[1]};
      RowDropout(p, work, first_row).apply(p, scores, {tile * KEYS});

      sync_warpgroup(0);  // every warp has read the columns that the weights replace
      Staging& weights = reinterpret_cast<Staging*>(&shared.weights(position.stage()))[warp];
      UNROLL
      for (int step = 0; step < KEYS / 16; step++)
        store_block(weights, step, narrow_block<Factor>(scores, step));
      publish_stores();
      if (tile == uniform(work.first_tile)) break;

      Barrier& scored = shared.scored[position.stage()];
      position.advance();
      withheld =
          STAGES > 2 && !values_apart(p) && shared.filled[position.stage()].has_passed(position.parity());
      __syncwarp();
      scored.arrive(1, !withheld);
    }
    if (uniform(shared.splits[segment].splits) > 1) {
      UNROLL
      for (int half = 0; half < 2; half++) {
        const RowStats stats = softmax.stats(half);
        StateRow* row = state_row(params, shared, segment, first_row + Sums::row(half));
        if (row && lane_id() % 4 == 0) row->stats = {stats.row_max, work.bad ? NOT_A_NUMBER : stats.sum};
      }
    } else {
      const Epilogue<true> epilogue(p, work, first_row, softmax);
      if (lane_id() % 4 == 0)
        shared.last_factors[position.stage()][quad(first_row)] = epilogue.handed_factors();
    }
    pass_on();
  }
}

// `warp` counts from the first adder's first warp.
DEVICE void run_adder(const LatentParams& params, Shared& shared, int warp) {
  const AttentionParams& p = params.attention;
  const int first_row = warp % 4 * 16, first_column = warp / 4 * (VALUE_DIM / 2);
  Producer producer(params, shared, warp);
  PipelineState position;
  auto await_item = [&] { shared.scored[position.stage()].wait(position.parity()); };

  for (int segment = 0; uniform(shared.segments[segment].work.tokens); segment = next_segment(segment)) {
    const Work& work = shared.segments[segment].work;
    position.advance();  // past the queries
    Sums sums;
    sums.clear();
    int tiles = uniform(work.last_tile - work.first_tile + 1);
    do {
      producer.replace_before(position);
      const Descriptor values(shared.stages[position.stage()], {0, first_column});
      if (values_apart(p)) await_item(), position.advance();
      await_item();
      const Vector<float, 2> factors = shared.factors[position.stage()][quad(first_row)];
      Rescale{{factors[0], factors[1]}, bool(__any_sync(ALL_LANES, factors[0] != 1 | factors[1] != 1))}.apply(
          sums);

      const Descriptor weights(shared.weights(position.stage()));
      pin(sums);
      begin_product();
      UNROLL
      for (int step = 0; step < KEYS / 16; step++)
        wgmma_add_rows(sums, weights.plus(column_bytes<Panel>(step)), values.plus(step * 16 * 128));
      commit_product();
      producer.prepare();
      await_product<0>(sums);
      position.advance();
    } while (--tiles);

    const int stage = previous_stage(position.stage());
    if (uniform(shared.splits[segment].splits) > 1) {
      UNROLL
      for (int half = 0; half < 2; half++) {
        StateRow* row = state_row(params, shared, segment, first_row + Sums::row(half));
        if (!row) continue;
        Real* own = row->sums + first_column + sums.first_column();
        UNROLL
        for (int i = 0; i < sums.PER_ROW; i += 2)
          reinterpret_cast<Vector<Real, 2>&>(own[sums.column_step(i)]) = {sums.at(half, i),
                                                                          sums.at(half, i + 1)};
      }
    } else {
      const Epilogue<true> epilogue(p, work, first_row, shared.last_factors[stage][quad(first_row)]);
      sync_warpgroup(1 + warp / 4);  // the output passes through columns that only this warpgroup has read
      Staging* staging = reinterpret_cast<Staging*>(shared.stages + stage);
      epilogue.store(p, sums, staging + first_column / PANEL * 4 + warp % 4, first_column);
      publish_stores();
    }
    __syncwarp();
  }
}

#if PAIRED
#define CLUSTER __cluster_dims__(2)
#else
#define CLUSTER
#endif

extern "C" __global__ void CLUSTER __launch_bounds__(384, 1)
    latent_sm90(const __grid_constant__ LatentParams params) {
  const AttentionParams& p = params.attention;
  Shared& shared = shared_memory<Shared>();
  const int warp = warp_id();
  if (threadIdx.x == 32) shared.init();
  if (threadIdx.x == 64 && params.box_keys) prefetch_map(params.k_map);
  await_prior_kernel();

  const RunCosts* runs = StreamKScheduler::price_runs(p, p.batch, params.stream_k, shared.runs);
  if (warp == 0) {
    static_assert(2 * sizeof(SplitWork) == 32 * sizeof(uint4));
    reinterpret_cast<uint4*>(&params.splits.work(blockIdx.x, 0))[lane_id()] = {};
    __syncwarp();
    StreamKScheduler scheduler;
    scheduler.find(p, p.batch, params.stream_k, runs);
    NO_UNROLL
    for (int slot = 0; slot < 2; slot++) schedule(params, shared, scheduler, slot, slot == 0);
    stored_scheduler(params) = scheduler;
  }
  if (runs) publish_stores();  // TMA will overwrite them
  PAIRED ? sync_cluster() : __syncthreads();

  if (warp < 4) {
    grow_registers_to<184>();
    run_scorer(params, shared, warp);
    if (PAIRED) sync_cluster();
  } else {
    shrink_registers_to<160>();
    run_adder(params, shared, warp - 4);
    if (PAIRED) sync_cluster();  // until here the other block arrives on this one's barriers
  }
}
