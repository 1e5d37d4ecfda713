// Decode: few queries against many keys, at the speed of memory.
//
// The batch's keys are split evenly among the blocks (stream-K). Where a sequence is split, each block leaves
// a partial state, and the block that finishes last merges them in a fixed order.
#include "attention/forward/stream_k.cuh"
#include "attention/forward/mainloop_sm80.cuh"

struct DecodeParams {
  AttentionParams attention;
  StreamK stream_k;
  Partials partials;
  int beside_prefill;  // the prior kernel is this call's prefill: it has waited, and writes other rows
};

using WarpStates = State<TILE_ROWS>[KEY_WARPS];  // take the place of V's tile, and may need more
static_assert(!LATENT || sizeof(WarpStates) <= sizeof(KeyTile));

struct Shared {
  union {
    MainloopTiles tiles;
    RunCosts runs;  // before the first load
    char room[sizeof(MainloopTiles) - sizeof(MainloopTiles::values) + sizeof(WarpStates)];
  };
  TileMetadata metadata;
  Segment segments[2];  // the current one and the next
  Split split;          // of the current one
  LengthsCopy lengths;
  StreamKScheduler scheduler_lanes[32];
};
static_assert(sizeof(Shared) <= SHARED_BYTES && M_TILES == 1);

// Finds and starts the block's first segment.
//
// Finding it takes longer than a small decode takes to load, so it is done speculatively, before the PDL
// wait. The prior kernel may still be writing the lengths. If they turn out to have changed, it is done
// again.
DEVICE void start(const DecodeParams& params, Shared& shared, Mainloop& mainloop) {
  const AttentionParams& p = params.attention;
  const Work& work = shared.segments[0].work;
  bool speculating = ARCH >= 90 && !params.beside_prefill && LengthsCopy::holds(p.batch);
  if (params.beside_prefill) {
    __threadfence();  // in place of the wait, so that no stale line is read from L1
  } else if (!speculating) {
    await_prior_kernel();
  }
  shared.lengths.init(p.batch);

  Mainloop::Lookup lookup;
  for (;; speculating = false) {
    const RunCosts* runs =
        StreamKScheduler::price_runs(p, shared.lengths.batch, params.stream_k, shared.runs);
    if (warp_id() == 0) {
      StreamKScheduler scheduler;
      scheduler.find(p, shared.lengths.batch, params.stream_k, runs);
      scheduler.next(p, shared.lengths.batch, params.stream_k, shared.segments[0]);
      shared.scheduler_lanes[lane_id()] = scheduler;
    }
    __syncthreads();
    if (speculating) await_prior_kernel();
    lookup = mainloop.look_up(work, work.last_tile);
    if (!speculating || !shared.lengths.refresh(p.batch)) break;
  }
  if (uniform(work.tokens)) {
    mainloop.start(work, lookup);
  } else if (params.beside_prefill) {
    await_prior_kernel();  // a block with work would hold up the blocks that wait for its place
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    decode(const __grid_constant__ DecodeParams params) {
  const AttentionParams& p = params.attention;
  Shared& shared = shared_memory<Shared>();
  Mainloop mainloop(p, shared.tiles, shared.metadata);
  start(params, shared, mainloop);

  for (int current = 0; uniform(shared.segments[current].work.tokens); current ^= 1) {
    const Work& work = shared.segments[current].work;
    if (warp_id() == 0) {  // while the first keys are on their way
      StreamKScheduler& scheduler = shared.scheduler_lanes[lane_id()];
      shared.split = scheduler.split(params.stream_k, shared.segments[current]);
      scheduler.next(p, shared.lengths.batch, params.stream_k, shared.segments[current ^ 1]);
    }
    __syncthreads();
    const Split split = {uniform(shared.split.own), uniform(shared.split.splits), shared.split.first_slot};
    const u64 seen = threadIdx.x == 0 ? split.peek(params.partials) : 0;
    Mainloop::Result result;
    mainloop.run(work, &shared.segments[current ^ 1].work, result);

    const bool bad = __syncthreads_or(result.met_bad_page) || work.bad;
    WarpStates& states = reinterpret_cast<WarpStates&>(mainloop.value_tile());
    write_state(states[mainloop.key_warp].rows, params.partials.rows, mainloop.first_row,
                mainloop.first_column, result.softmax[0], result.sums[0], bad);
    __syncthreads();
    split.finish(p, work, params.partials, states, seen);
    __syncthreads();
  }
  if (params.beside_prefill && blockIdx.x == gridDim.x - 1) await_prior_kernel();  // to end after the prefill
}
