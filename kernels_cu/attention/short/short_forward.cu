// The forward pass for sequences whose keys fit one tile. It is bound by memory, so the blocks are small, and
// with two STAGES each loads its next sequence while it computes. A warp has 16 queries.
//
// A PACKED sequence may turn out longer, and then takes several tiles of keys.
#include "attention/forward/epilogue.cuh"
#include "attention/shared/score.cuh"
#include "attention/short/loads.cuh"
#include "common/products.cuh"

static_assert(TILE_ROWS == 16 * WARPS);

struct ShortForwardParams {
  AttentionParams attention;
  ShortSchedule schedule;
};

// A tile of queries and one of keys. A head's splits are its tiles of queries.
struct Visit {
  Work work = {};
  int tile = 0;

  DEVICE bool advance(const AttentionParams& p, const ShortSchedule& schedule, SequenceWalk& walk) {
    if (PACKED && tile > work.first_tile) return tile--, true;
    if (!walk.next(p.batch, schedule)) return false;
    describe_rows(work, p, walk.sequence, PACKED ? walk.tile : walk.split, walk.head);
    work.cover(work.seen_by_any(p, 0, TILE_ROWS));
    work.find_unmasked_keys(p);
    return tile = PACKED ? work.last_tile : 0, true;
  }
};

struct Stage {
  Tile<TILE_ROWS, DIM, T> q;
  Tile<KEYS, DIM, T> k;
  Tile<KEYS, VALUE_DIM, T> v;

  DEVICE void load(const AttentionParams& p, const Visit& visit) {
    const Work& work = visit.work;
    const int first = visit.tile * KEYS, row = work.kv_begin + first;
    const Range keys = {work.live.begin - first, work.live.end - first};
    load_tile(q, p.q.at<T>(work.sequence, work.q_row, work.head), p.q.strides[1], {0, work.tokens}, p.dim);
    load_tile(k, p.k.at<T>(work.sequence, row, work.kv_head), p.k.strides[1], keys, p.dim);
    load_tile(v, p.v.at<T>(work.sequence, row, work.kv_head), p.v.strides[1], keys, p.value_dim);
  }
};
static_assert(STAGES * sizeof(Stage) <= SHARED_BYTES);

// A warp's queries, over the keys so far.
struct RunningRows {
  Accumulator<VALUE_DIM, Real> sums[1];
  OnlineSoftmax softmax;

  DEVICE void attend(const AttentionParams& p, const Visit& visit, Stage& stage, int first_row,
                     const HeldEntries<KEYS>& entries) {
    const Work& work = visit.work;
    const ConsecutiveKeys keys = {visit.tile * KEYS};
    Accumulator<KEYS, Real> scores[1] = {};
    Scorer<KEYS, ConsecutiveKeys, true> scorer(p, work, first_row, keys, false);
    multiply_transposed<T>(scores, stage.q, first_row, stage.k, 0);
    scorer.score(scores[0], work.unmasked, entries);
    if (!PACKED || visit.tile == work.last_tile) {
      softmax.restart(p, scores[0]), sums[0].clear();
    } else {
      softmax.absorb(p, scores[0]).apply(sums[0]);
    }
    RowDropout(p, work, first_row).apply(p, scores[0], keys);
    Weights<T, KEYS> weights[1];
    weights[0].keep(scores[0]);
    multiply_weights<T>(sums, weights, stage.v, 0);
    if (PACKED && visit.tile > work.first_tile) return;

    // The output passes through the place of the warp's own queries.
    const Epilogue<sizeof(T) == 2 && PIECE_BYTES == 16> epilogue(p, work, first_row, softmax);
    epilogue.store(p, sums[0], reinterpret_cast<Staging*>(stage.q.bytes + 128 * first_row));
  }
};

extern "C" __global__ void __launch_bounds__(32 * WARPS, BLOCKS_PER_SM)
    short_forward(const __grid_constant__ ShortForwardParams params) {
  const AttentionParams& p = params.attention;
  Stage* const stages = &shared_memory<Stage>();
  const int first_row = 16 * warp_id();
  await_prior_kernel();
  SequenceWalk walk(p.batch, params.schedule);
  Visit next;
  if (!next.advance(p, params.schedule, walk)) return;
  stages[0].load(p, next);

  EntryCache<1, KEYS, false> entries;
  RunningRows rows;
  NO_UNROLL
  for (u32 stage = 0;; stage = (stage + 1) % STAGES) {
    // Loads return in order, so the entries and the lengths are read before the next tiles.
    const Visit now = next;
    entries.refresh(p, params.schedule, {now.work.sequence, now.work.head, now.work.token}, first_row, 0);
    const bool continues = next.advance(p, params.schedule, walk);
    await_copies();
    __syncthreads();
    if (STAGES > 1 && continues) stages[stage ^ 1].load(p, next);
    if (first_row < now.work.tokens) rows.attend(p, now, stages[stage], first_row, entries.m_tiles[0]);
    if (!continues) return;
    if (STAGES == 1) __syncthreads(), stages[0].load(p, next);
  }
}
