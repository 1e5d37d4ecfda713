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
  int beside_prefill;  // the prior kernel is this call's prefill, which has waited, and writes other rows
};

using WarpStates = State<TILE_ROWS>[KEY_WARPS];  // take the place of V's tile, and may need more
static_assert(!LATENT || sizeof(WarpStates) <= sizeof(KeyTile));

struct Shared {
  union {
    StreamTiles tiles;
    char room[sizeof(StreamTiles) - sizeof(StreamTiles::values) + sizeof(WarpStates)];
  };
  StreamNotes notes;
  Segment segments[2];  // the current one and the next
  Split split;          // of the current one
  LengthsCopy lengths;
  Share share_lanes[32];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// Leaves each warp's state where the others can merge it.
DEVICE void publish_state(const Stream& stream, Stream::Result& result, int rows, bool bad,
                          State<TILE_ROWS>& state) {
  static_assert(SLABS == 1);
  const RowTotal totals[2] = {result.softmax[0].total(0), result.softmax[0].total(1)};
  Sums& sums = result.sums[0];
  UNROLL
  for (int half = 0; half < 2; half++) {
    if (stream.first_row + sums.row(half) >= rows) continue;
    StateRow& row = state.rows[stream.first_row + sums.row(half)];
    if (lane_id() % 4 == 0 && stream.first_column == 0)
      row.total = {totals[half].top, bad ? NOT_A_NUMBER : totals[half].sum};
    UNROLL
    for (int i = 0; i < sums.PER_ROW; i += 2) {
      const int column = stream.first_column + sums.first_column() + sums.column_step(i);
      reinterpret_cast<Vector<Real, 2>&>(row.sums[column]) = {sums.at(half, i), sums.at(half, i + 1)};
    }
  }
}

// Finds and starts the block's first segment.
//
// Finding it takes longer than a small decode takes to load, so it is done while the prior kernel drains.
// That kernel may still be writing the lengths, in which case it is done again.
DEVICE void start(const DecodeParams& params, Shared& shared, Stream& stream) {
  const AttentionParams& p = params.attention;
  const Work& work = shared.segments[0].work;
  bool guessing = ARCH >= 90 && !params.beside_prefill && LengthsCopy::holds(p.batch);
  if (params.beside_prefill) {
    __threadfence();  // in place of the wait, so that no stale line is read from L1
  } else if (!guessing) {
    await_prior_kernel();
  }
  shared.lengths.init(p.batch);

  Stream::Lookup lookup;
  for (;; guessing = false) {
    if (warp_id() == 0) {
      Share share;
      share.find(p, shared.lengths.batch, params.sharing);
      share.next(p, shared.lengths.batch, params.sharing, shared.segments[0]);
      shared.share_lanes[lane_id()] = share;
    }
    __syncthreads();
    if (guessing) await_prior_kernel();
    lookup = stream.look_up(work, work.last_tile);
    if (!guessing || !shared.lengths.refresh(p.batch)) break;
  }
  if (uniform(work.tokens)) stream.start(work, lookup);
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    decode(const __grid_constant__ DecodeParams params) {
  const AttentionParams& p = params.attention;
  Shared& shared = shared_memory<Shared>();
  Stream stream(p, shared.tiles, shared.notes);
  start(params, shared, stream);

  for (int current = 0; uniform(shared.segments[current].work.tokens); current ^= 1) {
    const Work& work = shared.segments[current].work;
    if (warp_id() == 0) {  // while the first keys are on their way
      Share& share = shared.share_lanes[lane_id()];
      shared.split = share.split(params.sharing, shared.segments[current]);
      share.next(p, shared.lengths.batch, params.sharing, shared.segments[current ^ 1]);
    }
    __syncthreads();
    const Split split = {uniform(shared.split.own), uniform(shared.split.pieces), shared.split.first_place};
    const u64 seen = threadIdx.x == 0 ? split.peek(params.partials) : 0;
    Stream::Result result;
    stream.run(work, &shared.segments[current ^ 1].work, result);

    const bool bad = __syncthreads_or(result.met_bad_page) || work.bad;
    WarpStates& states = reinterpret_cast<WarpStates&>(stream.value_tile());
    publish_state(stream, result, params.partials.rows, bad, states[stream.key_warp]);
    __syncthreads();
    split.finish(p, work, params.partials, states, seen);
    __syncthreads();
  }
  if (params.beside_prefill && blockIdx.x == gridDim.x - 1) await_prior_kernel();  // so as to end after it
}
