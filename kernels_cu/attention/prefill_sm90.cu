// Prefill on Hopper: one warpgroup loads by TMA, and two or three teams of four warps multiply by wgmma.
//
// A team sees one unbroken stream of key tiles. Each tile's softmax runs while the tensor cores add the
// previous tile's P V, also across the seam between one tile of queries and the next.
#include "attention/epilogue.cuh"
#include "attention/loader_sm90.cuh"
#include "hopper/wgmma.cuh"

// A team's end of the K or V pipeline, which passes over the tiles that are for the other team alone. It
// cannot mistake an earlier lap for the one it waits for, because the teams take turns and wait within their
// turn.
template <class Item>
class TeamPipeline {
  Pipeline<Item, STAGES> tiles;
  bool shared = true;
  int team;

 public:
  DEVICE TeamPipeline(Item (&items)[STAGES], Handoff<STAGES>& handoff, int team)
      : tiles(items, handoff), team(team) {}

  DEVICE int index() const { return tiles.index(); }

  DEVICE const Item& wait(bool is_shared) {
    shared = SOURCE != SPARSE || is_shared;
    if (!shared) tiles.advance(team);
    return tiles.wait();
  }

  DEVICE void wait_again() { tiles.wait(); }

  DEVICE void release() {
    if (SOURCE == SPARSE) __syncwarp();  // every lane has read the notes
    if (PAIRED) {
      tiles.emptied().arrive_in_pair(), tiles.advance();
    } else {
      tiles.release(shared ? 1 : TEAMS);
    }
    if (!shared) tiles.advance(TEAMS - 1 - team);
  }
};

// A team's queries, which wgmma reads from registers if there are enough: that spares shared memory a third
// of the traffic of Q K^T.
class Queries {
  const QueryTile& tile;
  Barrier &filled, &emptied;
  u32 round = 0;
  LeftOperand<DIM> registers;

 public:
  DEVICE Queries(Shared& shared, int team)
      : tile(shared.queries[team]),
        filled(shared.queries_filled[team]),
        emptied(shared.queries_emptied[team]) {}

  DEVICE void fetch() {
    filled.wait(round++ % 2);
    if constexpr (Q_IN_REGISTERS) {
      UNROLL
      for (int step = 0; step < DIM / 16; step++) {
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

  // Called after each product: frees the tile as soon as no later one will read it.
  DEVICE void used(bool first, bool last) { emptied.arrive(1, Q_IN_REGISTERS ? first : last); }
};

// `warp` counts from the first team's first.
DEVICE void multiply(const AttentionParams& p, Shared& shared, int warp) {
  const int team = warp / 4, first_row = 16 * warp;
  Pipeline works(shared.works, shared.work_handoff);
  Queries queries(shared, team);
  TeamPipeline keys(shared.keys, shared.key_handoff, team);
  TeamPipeline values(shared.values, shared.value_handoff, team);
  const Turn<TEAMS> turn(team);
  Softmax softmax;
  Accumulator<KEYS> scores;
  LeftOperand<KEYS> weights;  // of the tile before
  Accumulator<VALUE_DIM> sums;
  const Work* work;
  Range clear;
  int tile, first_tile, shared_tiles = 0;
  bool weights_shared;

#if STAGED_ENTRIES
  auto request_entries = [&](int tile) { shared.entries[warp].request(p, *work, first_row, tile); };
  auto entries = [&]() -> auto& { return shared.entries[warp].wait(); };
#else
  auto request_entries = [](int) {};
  auto entries = [] { return DirectEntries{}; };
#endif
  auto begin = [&](const Work& next) {
    work = &next, clear = next.clear;
    tile = uniform(next.last_tile), first_tile = uniform(next.first_tile);
    if (SOURCE == SPARSE) shared_tiles = uniform(next.shared_tiles);
    if (__any_sync(ALL_LANES, next.tokens == 0)) return false;
    request_entries(tile);
    queries.fetch();
    return true;
  };
  auto issue_qk = [&] { queries.issue_product(scores, keys.wait(tile < shared_tiles)); };
  auto issue_pv = [&] { issue_add(sums, weights, values.wait(weights_shared)); };
  auto score_tile = [&](bool first_product) {
    queries.used(first_product, tile == first_tile);
    if constexpr (SOURCE == SPARSE) {
      score(p, *work, clear, first_row, scores, shared.notes[keys.index()]);
      keys.release();
    } else {
      keys.release();
      score(p, *work, clear, first_row, scores, ConsecutiveKeys{tile * KEYS}, entries());
    }
    if (tile > first_tile) request_entries(work->tile_before(tile));
  };
  auto drop = [&] { drop_weights(p, *work, first_row, scores, {tile * KEYS}); };
  auto weigh_first = [&] { score_tile(true), softmax.restart(p, scores), drop(); };
  auto weigh = [&] {
    score_tile(false);
    const Shrink shrink = softmax.absorb(p, scores);
    drop();
    return shrink;
  };
  auto keep_weights = [&] { weights.narrow_from<T>(scores), weights_shared = tile < shared_tiles; };
  // The assembler moves a wait to the top of its basic block, ahead of the exponentials. Where P V is still
  // running then, a barrier test that always passes ends the block.
  auto finish_softmax_first = [&] {
    if (VALUE_DIM > 64 && VALUE_DIM < 256) pin(scores), softmax.pin_sums(), values.wait_again();
  };
  auto await_pv = [&] { await_product<0>(sums), values.release(); };
  auto close = [&] {
    const Epilogue<STAGED_OUTPUT> epilogue(p, works.current(), first_row, softmax);
    __syncwarp();
    works.release();
    return epilogue;
  };

  if (!begin(works.wait())) return;
  turn.take(), issue_qk(), turn.pass();
  await_product<0>(scores);
  weigh_first();
  keep_weights();

  while (true) {
    sums.clear();
    while ((tile = work->tile_before(tile)) >= first_tile) {
      turn.take(), issue_qk(), issue_pv(), turn.pass();
      await_product<1>(scores);  // P V stays in flight
      const Shrink shrink = weigh();
      finish_softmax_first();
      await_pv();  // until here the tensor cores own `sums` and `weights`
      keep_weights();
      shrink.apply(sums);
    }
    if (!begin(works.wait_for_next())) break;

    // The seam: the next queries' first scores, beside these queries' last P V.
    turn.take(), issue_qk(), issue_pv(), turn.pass();
    const auto epilogue = close();
    await_product<1>(scores);
    weigh_first();
    await_pv();
    keep_weights();
    epilogue.store(p, sums, shared.staging + warp);
  }

  turn.take(), issue_pv(), turn.pass();
  const auto epilogue = close();
  await_pv();
  epilogue.store(p, sums, shared.staging + warp);
}

// Looking keys up takes more registers, which the teams can spare unless their matrices need them.
constexpr int MATRIX_REGISTERS = VALUE_DIM / 2 + KEYS / 2 + KEYS / 4 + Q_IN_REGISTERS * DIM / 4;
constexpr bool ROOMY_LOADER = SOURCE != CONTIGUOUS && MATRIX_REGISTERS <= 170;
constexpr int TEAM_REGISTERS = TEAMS == 3 ? 160 : ROOMY_LOADER ? 224 : 232;
constexpr int LOADER_REGISTERS = TEAMS == 3 ? 32 : ROOMY_LOADER ? 56 : 40;

#if PAIRED
#define CLUSTER __cluster_dims__(2)
#else
#define CLUSTER
#endif

extern "C" __global__ void CLUSTER __launch_bounds__(128 * (TEAMS + 1), 1)
    prefill_sm90(const __grid_constant__ HopperParams params) {
  Shared& shared = shared_memory<Shared>();
  const int warp = warp_id();
  if (threadIdx.x == 0) shared.init();
  if (threadIdx.x == 32) prefetch_map(params.q_map), prefetch_map(params.k_map), prefetch_map(params.v_map);
  PAIRED ? sync_cluster() : __syncthreads();

  if (warp < 4) {
    shrink_registers_to<LOADER_REGISTERS>();
    load(params, shared, warp);
    if (PAIRED) sync_cluster();
  } else {
    grow_registers_to<TEAM_REGISTERS>();
    await_prior_kernel();
    multiply(params.attention, shared, warp - 4);
    if (PAIRED) sync_cluster();  // until here the other block arrives on this one's barriers
  }
}
