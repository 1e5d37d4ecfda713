// Decode: few queries against many keys, at the speed of memory.
//
// Each block streams an equal share of the batch's keys. Where a cut falls inside a sequence, each piece
// leaves a partial state, and the block that finishes last merges them in a fixed order.
#include "attention/shares.cuh"
#include "attention/stream_sm80.cuh"

struct DecodeParams {
  AttentionParams attention;
  Sharing sharing;
  Partials partials;
};

struct Shared {
  union {
    StreamTiles tiles;
    struct {
      char loading[sizeof(StreamTiles::queries) + sizeof(StreamTiles::keys)];  // for the next segment
      State<TILE_ROWS> warp_states[KEY_WARPS];
    };
  };
  Segment segments[2];  // the current one and the next
  Split split;
  Share share_lanes[32];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// Leaves each warp's state where the others can merge it.
DEVICE void publish_state(const AttentionParams& p, Stream::Result& result, int first_row, int rows, bool bad,
                          State<TILE_ROWS>& state) {
  static_assert(SLABS == 1);
  const RowTotals totals = result.softmax[0].totals(p);
  Accumulator<VALUE_DIM>& sums = result.sums[0];
  UNROLL
  for (int half = 0; half < 2; half++) {
    if (first_row + sums.row(half) >= rows) continue;
    StateRow& row = state.rows[first_row + sums.row(half)];
    const float factor = totals.inverse_sum[half];
    if (lane_id() % 4 == 0) row.lse = bad ? NOT_A_NUMBER : totals.lse[half];
    UNROLL
    for (int i = 0; i < sums.PER_ROW; i += 2) {
      *reinterpret_cast<float2*>(&row.out[sums.first_column() + sums.column_step(i)]) =
          make_float2(sums.at(half, i) * factor, sums.at(half, i + 1) * factor);
    }
  }
}

DEVICE bool loads_the_same(const Work& a, const Work& b) {
  return a.tokens == b.tokens && a.sequence == b.sequence && a.q_row == b.q_row && a.head == b.head &&
         a.kv_begin == b.kv_begin && a.live.begin == b.live.begin && a.live.end == b.live.end &&
         a.last_tile == b.last_tile;
}

// Starts the block's first segment, and leaves it in segments[0].
//
// The segment is guessed, and its loads begun, from lengths read while the prior kernel was still running.
// That kernel may have been writing them, so the guess is checked while the loads are on their way. A wrong
// guess is harmless, since every index is checked.
DEVICE void start(const DecodeParams& params, Shared& shared, Stream& stream) {
  const Work& work = shared.segments[0].work;
  const Work& guess = shared.segments[1].work;
#pragma unroll 1
  for (int guessing = ARCH >= 90;; guessing = false) {
    if (warp_id() == 0) {
      Share share;
      share.find(params.attention, params.sharing);
      share.next(params.attention, params.sharing, shared.segments[guessing]);
      shared.share_lanes[lane_id()] = share;
    }
    __syncthreads();
    if (!guessing && ARCH >= 90) {
      const bool right = loads_the_same(work, guess);
      if (!right) await_copies();
      __syncthreads();
      if (right) return;
    }
    await_prior_kernel();
    if (shared.segments[guessing].work.tokens) stream.start(shared.segments[guessing].work);
    if (!guessing) return;
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    decode(const __grid_constant__ DecodeParams params) {
  const AttentionParams& p = params.attention;
  Shared& shared = shared_memory<Shared>();
  Stream stream(p, shared.tiles);
  start(params, shared, stream);

  for (int current = 0; shared.segments[current].work.tokens; current ^= 1) {
    const Work& work = shared.segments[current].work;
    u64 seen = 0;
    if (warp_id() == 0) {  // while the first keys are on their way
      Share& share = shared.share_lanes[lane_id()];
      const Split split = share.split(params.sharing, shared.segments[current]);
      shared.split = split, seen = split.peek(params.partials);
      share.next(p, params.sharing, shared.segments[current ^ 1]);
    }
    Stream::Result result;
    stream.run(work, &shared.segments[current ^ 1].work, result);

    const bool bad = __syncthreads_or(result.met_bad_page) || work.bad;
    publish_state(p, result, stream.first_row, params.partials.rows, bad,
                  shared.warp_states[warp_id() % KEY_WARPS]);
    __syncthreads();
    Split(shared.split).finish(p, work, params.partials, shared.warp_states, seen);
    __syncthreads();
  }
}
