// The whole backward pass, for sequences whose keys fit one tile. No other block adds to a step's dQ, so
// there is no accumulator, no pass before or after, and every sum has a fixed order.
//
// With ONE_STEP a block has a single step in each sequence. If it also SUMS_BIAS, it keeps the gradient of a
// bias that the sequences share in registers, and leaves its slice's total in `d_bias`.
#include "attention/backward/scores.cuh"
#include "attention/short/loads.cuh"
#include "attention/short/steps.cuh"

static_assert(ONE_STEP || !SUMS_BIAS);

struct ShortBackwardParams {
  BackwardParams backward;
  ShortSchedule schedule;
  Strided d_q, d_lse;
};

using ScoreFragment = Fragment<KEYS, TILE_ROWS, ONE_PER_WARP>;
constexpr int M_TILES = ScoreFragment::M_TILES, WIDTH = ScoreFragment::WIDTH;
using Terms = RowTerms<WIDTH>[ScoreFragment::FRAGMENTS_PER_ROW];

struct KeyStage {
  Tile<KEYS, DIM, T> k;
  Tile<KEYS, VALUE_DIM, T> v;

  DEVICE void load(const AttentionParams& p, const KeyWork& work) {
    const Range keys = {work.live.begin - work.first_key, work.live.end - work.first_key};
    load_tile(k, p.k.at<T>(work.sequence, work.k_row, work.kv_head), p.k.strides[1], keys, p.dim);
    load_tile(v, p.v.at<T>(work.sequence, work.k_row, work.kv_head), p.v.strides[1], keys, p.value_dim);
  }
};

struct QueryStage {
  Tile<TILE_ROWS, DIM, T> q;
  Tile<TILE_ROWS, VALUE_DIM, T> d_out;
  union {
    Tile<TILE_ROWS, VALUE_DIM, T> out;
    ScoreTile scores;
  };

  // The queries of a sequence without keys may hold anything.
  DEVICE void load(const BackwardParams& g, const Visit& visit) {
    const AttentionParams& p = g.attention;
    const GradientRows at = visit.queries();
    auto fill = [&](auto& tile, const Strided& array, int columns) {
      const Range rows = {0, visit.work.live.end ? at.count : 0};
      load_tile(tile, array.at<T>(at.sequence, at.first, at.head), array.strides[1], rows, columns);
    };
    fill(q, p.q, p.dim), fill(d_out, g.d_out, p.value_dim), fill(out, p.out, p.value_dim);
  }
};

struct Shared {
  KeyStage keys[STAGES];
  QueryStage queries[STAGES];
  Terms terms;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// Works out the terms of a step's queries, as prepare_rows does for the other kernels.
class PendingTerms {
  static constexpr u32 LANES = THREADS >= 4 * TILE_ROWS ? 4 : 2, PIECE = 16 / sizeof(T);  // for each query
  const u32 row = threadIdx.x / LANES, lane = threadIdx.x % LANES;
  Real lse, remainder, d_lse;

 public:
  DEVICE void request(const ShortBackwardParams& params, const Visit& visit) {
    const AttentionParams& p = params.backward.attention;
    const GradientRows at = visit.queries();
    auto read = [&](const Strided& array) { return *array.at<Real>(at.sequence, at.first + row, at.head); };
    lse = remainder = d_lse = 0;
    if (row >= min(at.count, TILE_ROWS)) return;
    lse = read(p.lse);
    if (REMAINDER) remainder = read(p.lse_remainder);
    if (params.d_lse) d_lse = read(params.d_lse);
  }

  // Once the stage has landed.
  DEVICE void finish(const BackwardParams& g, const Visit& visit, const QueryStage& stage,
                     Terms& terms) const {
    if (THREADS > LANES * TILE_ROWS && row >= TILE_ROWS) return;
    Real sums[2] = {};
    UNROLL
    for (u32 first = 0; first < VALUE_DIM; first += LANES * PIECE) {
      const u32 column = first + lane * PIECE;
      if (first + LANES * PIECE > VALUE_DIM && column >= VALUE_DIM) break;
      const auto out = stage.out.read<PIECE>(row, column), d_out = stage.d_out.read<PIECE>(row, column);
      UNROLL
      for (int i = 0; i < PIECE; i++) sums[i % 2] += widen(out[i]) * widen(d_out[i]);
    }
    const Real product = sum_over_lanes(sums[0] + sums[1], LANES);
    const RowTerm term = RowTerm::of(lse, remainder, product - d_lse, PRESCALE ? 1 : LOG2_E);
    if (lane) return;
    terms[row / WIDTH].set(g, visit.work, visit.step, row, term);
    if (g.rows.deltas && row < visit.queries().count && visit.ends_queries)  // for the sinks' gradient
      *g.rows.delta(visit.work.row_index(g, visit.step) + row) = term.delta;
  }
};

// A warp's part of the scores.
class ScoreWarp {
  ScoreFragment d_bias;
  EntryCache<M_TILES, WIDTH, true> entries;
  bool met_bad_index = false;

 public:
  DEVICE void read_entries(const ShortBackwardParams& params, const Visit& visit) {
    const Pair corner = {visit.work.sequence, visit.step.head, visit.step.query};
    entries.refresh(params.backward.attention, params.schedule, corner, d_bias.row, d_bias.column);
  }

  // Leaves P^T and dS^T in the stage. The whole block calls it.
  DEVICE void fill(const BackwardParams& g, const Visit& visit, const KeyStage& keys, QueryStage& stage,
                   const Terms& terms) {
    ScoreFragment s, d_p;
    if (s.exists) {
      multiply_transposed<T>(s.m_tiles, keys.k, opaque(s.row), stage.q, opaque(s.column));
      multiply_transposed<T>(d_p.m_tiles, keys.v, opaque(s.row), stage.d_out, opaque(s.column));
    }
    __syncthreads();  // the terms are there, and `out` is free
    met_bad_index |= visit.work.bad;
    if (!s.exists) return;
    const Step columns = {visit.step.query + int(s.column), visit.step.head};
    const RowTerms<WIDTH>& own_terms = terms[s.column / WIDTH];
    UNROLL
    for (int m = 0; m < M_TILES; m++) {
      const int row = s.row + 16 * m, key = visit.work.first_key + row + s.m_tiles[0].row(0);
      Scores<WIDTH, HeldEntries<WIDTH>> scores(g, visit.work, columns, key, key + 8, entries.m_tiles[m]);
      scores.compute_weights(s.m_tiles[m], own_terms);
      scores.differentiate(s.m_tiles[m], d_p.m_tiles[m], own_terms, visit.adds_to_keys,
                           [&](int half, int i, Real x) { d_bias.m_tiles[m].at(half, i) += x; });
      store_m_tile(stage.scores, s.m_tiles[m], row, WEIGHTS + s.column);
      store_m_tile(stage.scores, d_p.m_tiles[m], row, D_SCORES + s.column);
    }
  }

  DEVICE void store_bias_gradient(const BackwardParams& g, int slice, Step step) {
    const Batch& batch = g.attention.batch;
    UNROLL
    for (int m = 0; m < M_TILES; m++) {
      auto& sums = d_bias.m_tiles[m];
      UNROLL
      for (int n = 0; n < WIDTH / 2; n++) {
        const int half = n % 2, i = n / 2, key = d_bias.row + 16 * m + sums.row(half);
        const int query = step.query + d_bias.column + sums.first_column() + sums.column_step(i);
        if (d_bias.exists && query < batch.q_rows && key < batch.capacity)
          g.d_bias.at<Real>(slice, step.head, query)[key] = met_bad_index ? NOT_A_NUMBER : sums.at(half, i);
      }
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    short_backward(const __grid_constant__ ShortBackwardParams params) {
  const BackwardParams& g = params.backward;
  const AttentionParams& p = g.attention;
  Shared& shared = shared_memory<Shared>();
  await_prior_kernel();
  StepWalk walk(p.batch, params.schedule);
  Visit next;
  if (!walk.next(g, params.schedule, next)) return;

  PendingTerms terms;
  u32 key_stage = 0, query_stage = 0;
  auto load_next = [&] {
    terms.request(params, next);
    query_stage = (query_stage + 1) % STAGES;
    shared.queries[query_stage].load(g, next);
    if (!next.new_keys) return;
    key_stage = (key_stage + 1) % STAGES;
    shared.keys[key_stage].load(p, next.work);
  };
  load_next();

  ScoreWarp scores;
  KeyGradient<DIM, ONE_PER_WARP> d_k;
  KeyGradient<VALUE_DIM, ONE_PER_WARP> d_v;
  QueryGradient d_q;
  NO_UNROLL
  while (true) {
    // Loads return in order, so the entries and the lengths are read before the next tiles.
    const Visit now = next;
    const KeyStage& keys = shared.keys[key_stage];
    QueryStage& queries = shared.queries[query_stage];
    scores.read_entries(params, now);
    const bool continues = walk.next(g, params.schedule, next);
    await_copies();
    __syncthreads();
    terms.finish(g, now, queries, shared.terms);
    if (STAGES > 1 && continues) load_next();
    scores.fill(g, now, keys, queries, shared.terms);
    __syncthreads();

    if (now.adds_to_keys) d_v.add(queries.d_out, queries.scores, WEIGHTS);
    if (now.ends_keys)
      store_gradient(d_v, p.value_scale, g.d_v, p.value_dim, now.own_keys), d_v = decltype(d_v)();
    if (now.adds_to_keys) d_k.add(queries.q, queries.scores, D_SCORES);
    if (now.ends_keys) store_gradient(d_k, g.scale, g.d_k, p.dim, now.own_keys), d_k = decltype(d_k)();
    if (now.adds_to_queries) d_q.add(keys.k, queries.scores, D_SCORES);
    if (STAGES == 1 && continues) __syncthreads(), load_next();
    if (now.ends_queries)
      store_gradient(d_q, g.scale, params.d_q, p.dim, now.queries()), d_q = QueryGradient();
    if (continues) continue;
    if (SUMS_BIAS) scores.store_bias_gradient(g, walk.slice(), now.step);
    return;
  }
}
