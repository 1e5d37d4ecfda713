// Prefill by mma.sync: for every other card, and on Hopper for the types and arrays that wgmma and TMA cannot
// take.
#include "attention/forward/epilogue.cuh"
#include "attention/forward/tile_scheduler.cuh"
#include "attention/forward/mainloop_sm80.cuh"

struct PrefillParams {
  AttentionParams attention;
  Schedule schedule;
};

struct Shared {
  MainloopTiles tiles;
  TileMetadata metadata;
  Work work;
  TileScheduler scheduler_lanes[32];  // the main loop has no registers to spare for it
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    prefill_sm80(const __grid_constant__ PrefillParams params) {
  const AttentionParams& p = params.attention;
  Shared& shared = shared_memory<Shared>();
  const Work& work = shared.work;
  if (warp_id() == 0) shared.scheduler_lanes[lane_id()] = TileScheduler();
  await_prior_kernel();

  while (true) {
    if (warp_id() == 0) {
      TileScheduler& scheduler = shared.scheduler_lanes[lane_id()];
      scheduler.fetch_next(params.schedule);
      if (scheduler.describe(p, params.schedule, shared.work)) scheduler.check_pages(p, shared.work);
    }
    __syncthreads();
    if (uniform(work.tokens) == 0) return;

    Mainloop mainloop(p, shared.tiles, shared.metadata);
    Mainloop::Result result;
    mainloop.start(work, mainloop.look_up(work, work.last_tile));
    mainloop.run(work, nullptr, result);
    // Only V's tile is still being read.
    constexpr bool STAGED = VECTORS && sizeof(T) == 2 && !LATENT &&
                            WARPS * sizeof(Staging) <= sizeof(MainloopTiles) - sizeof(ValueTile);
    Staging* staging = reinterpret_cast<Staging*>(&shared.tiles) + warp_id();
    UNROLL
    for (int m = 0; m < M_TILES; m++) {
      const int row = mainloop.first_row + 16 * m;
      const Epilogue<STAGED> epilogue(p, work, row, result.softmax[m]);
      epilogue.store(p, result.sums[m], staging, mainloop.first_column);
    }
    __syncthreads();
  }
}
