// Prefill by mma.sync: for every other card, and on Hopper for the types and arrays that wgmma and TMA cannot
// take.
#include "attention/epilogue.cuh"
#include "attention/schedule.cuh"
#include "attention/stream_sm80.cuh"

struct PrefillParams {
  AttentionParams attention;
  Schedule schedule;
};

struct Shared {
  StreamTiles tiles;
  StreamNotes notes;
  Work work;
  Scheduler scheduler_lanes[32];  // the main loop has no registers to spare for it
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    prefill_sm80(const __grid_constant__ PrefillParams params) {
  const AttentionParams& p = params.attention;
  Shared& shared = shared_memory<Shared>();
  const Work& work = shared.work;
  if (warp_id() == 0) shared.scheduler_lanes[lane_id()] = Scheduler();
  await_prior_kernel();

  while (true) {
    if (warp_id() == 0) {
      Scheduler& scheduler = shared.scheduler_lanes[lane_id()];
      scheduler.draw(params.schedule);
      scheduler.describe(p, params.schedule, shared.work);
    }
    __syncthreads();
    if (uniform(work.tokens) == 0) return;

    Stream stream(p, shared.tiles, shared.notes);
    Stream::Result result;
    stream.start(work, stream.look_up(work, work.last_tile));
    stream.run(work, nullptr, result);
    // Only V's tile is still being read.
    constexpr bool STAGED = VECTORS && sizeof(T) == 2 && !LATENT &&
                            WARPS * sizeof(Staging) <= sizeof(StreamTiles) - sizeof(ValueTile);
    Staging* staging = reinterpret_cast<Staging*>(&shared.tiles) + warp_id();
    UNROLL
    for (int slab = 0; slab < SLABS; slab++) {
      const int row = stream.first_row + 16 * slab;
      const Epilogue<STAGED> epilogue(p, work, row, result.softmax[slab]);
      epilogue.store(p, result.sums[slab], staging, stream.first_column);
    }
    __syncthreads();
  }
}
