// What the mma.sync backward kernels have in common: the tiles of one step, and the way to its P and dS.
#include "attention/backward/scores.cuh"
#include "attention/backward/stores_sm80.cuh"

template <int ROWS, int COLUMNS>
using InputTile = Choose<IN_GLOBAL_MEMORY, GlobalTile<ROWS, COLUMNS, T>, Tile<ROWS, COLUMNS, T>>;
using ScoreFragment = Fragment<KEYS, TILE_ROWS, TEMPORARY_BLOCKS>;

// Not inlined, so that the scheduler stays in local memory: the main loops have no registers to spare.
__device__ __noinline__ void next_key_tile(KeyTileScheduler& scheduler, const BackwardParams& g,
                                           KeyWork& work) {
  scheduler.next(g, work);
}

// The rows of a tile that this warp loads. The last warps may have none.
template <int ROWS>
struct OwnRows {
  static constexpr int COUNT = ROWS / WARPS < 8 ? 8 : ROWS / WARPS;
  const int first = threadIdx.x / 32 * COUNT;

  DEVICE bool exist() const { return COUNT * WARPS == ROWS || first < ROWS; }
};

// Where a step's queries are. Made early, it leaves little to compute when their tiles are free.
struct QuerySource {
  KeyWork work;  // a copy, so that the few fields in use are in registers
  Step step;
  const T *q, *d_out;  // at the sequence's first query

  DEVICE QuerySource(const BackwardParams& g, const KeyWork& work, Step step)
      : work(work),
        step(step),
        q(g.attention.q.at<T>(work.sequence, work.q_begin, step.head)),
        d_out(g.d_out.at<T>(work.sequence, work.q_begin, step.head)) {}
};

// In shared memory. The whole block calls its methods, whose `position(row)` is that of a row of k and v.
struct Inputs {
  InputTile<KEYS, DIM> k;
  InputTile<KEYS, VALUE_DIM> v;
  InputTile<TILE_ROWS, DIM> q;
  InputTile<TILE_ROWS, VALUE_DIM> d_out;
  RowTerms<ScoreFragment::WIDTH> terms[ScoreFragment::FRAGMENTS_PER_ROW];
  KeyWork work;

  DEVICE bool fetch_work(const BackwardParams& g, KeyTileScheduler& scheduler) {
    __syncthreads();
    if (warp_id() == 0) next_key_tile(scheduler, g, work);
    __syncthreads();
    return uniform(work.keys);
  }

  template <class Position>
  DEVICE void load_keys(const AttentionParams& p, Position position) {
    const OwnRows<KEYS> own;
    if (!own.exist()) return;
    const int key = position(own.first + lane_id() % own.COUNT);
    auto load = [&](auto& tile, const Strided& array, int columns) {
      const T* row =
          work.live.holds(key) ? array.at<T>(work.sequence, work.row_of(key), work.kv_head) : nullptr;
      gather_rows<OwnRows<KEYS>::COUNT, VECTORS>(tile, own.first, columns, array.strides[3], row);
    };
    load(k, p.k, p.key_columns()), load(v, p.v, p.value_columns());
  }

  DEVICE void load_queries(const BackwardParams& g, const QuerySource& source) {
    const AttentionParams& p = g.attention;
    const OwnRows<TILE_ROWS> own;
    auto load = [&](auto& tile, const Strided& array, const T* origin, int columns) {
      copy_rows<OwnRows<TILE_ROWS>::COUNT, VECTORS>(tile, own.first, columns, array.strides, origin,
                                                    source.step.query, 0, source.work.q_len);
    };
    if (own.exist())
      load(d_out, g.d_out, source.d_out, p.value_columns()), load(q, p.q, source.q, p.key_columns());
    const int warp = threadIdx.x / 32;
    if (warp < ScoreFragment::FRAGMENTS_PER_ROW)
      terms[warp].fetch(g, source.work, {source.step.query + warp * ScoreFragment::WIDTH, source.step.head});
  }

  // Calls `use(scores, terms, s, d_p, row, column)` for each 16 rows of this warp's fragments. By then `s`
  // holds the weights, and `scores` is ready to differentiate. `values` is v, or a warp's copy of its rows.
  template <class Values, class Position, class Use>
  DEVICE void compute_weights(const BackwardParams& g, Step step, const Values& values, Position position,
                              Use use) const {
    ScoreFragment::for_own_fragments([&](u32 number) {
      ScoreFragment s(number), d_p(number);
      multiply_transposed<T>(s.m_tiles, k, opaque(s.row), q, opaque(s.column));
      multiply_transposed<T>(d_p.m_tiles, values, SAME<Values, decltype(v)> ? opaque(s.row) : 0, d_out,
                             opaque(s.column));
      const Step columns = {step.query + int(s.column), step.head, step.full};
      const auto& own_terms = terms[s.column / s.WIDTH];
      UNROLL
      for (int m = 0; m < s.M_TILES; m++) {
        const int row = s.row + 16 * m, own = row + s.m_tiles[0].row(0);
        Scores<ScoreFragment::WIDTH> scores(g, work, columns, position(own), position(own + 8));
        scores.compute_weights(s.m_tiles[m], own_terms);
        use(scores, own_terms, s.m_tiles[m], d_p.m_tiles[m], row, s.column);
      }
    });
  }

  template <class Values, class Position>
  DEVICE void fill(ScoreTile& tile, const BackwardParams& g, Step step, const Values& values,
                   Position position) const {
    compute_weights(g, step, values, position,
                    [&](const auto& scores, const auto& terms, auto& s, auto& d_p, u32 row, u32 column) {
                      scores.differentiate(s, d_p, terms);
                      store_m_tile(tile, s, row, WEIGHTS + column),
                          store_m_tile(tile, d_p, row, D_SCORES + column);
                    });
  }
};

template <class AnyGradient>
DEVICE void add_to_sums(AnyGradient& d_q, const BackwardParams& g, const KeyWork& work, Step step) {
  const i64 index = work.row_index(g, step) + d_q.first_token();
  const int queries = work.q_len - step.query - d_q.first_token();
  Real* const sums[2] = {g.rows.interleaved_sum(index, d_q.first_feature()),
                         g.rows.interleaved_sum(index + 1, d_q.first_feature())};
  auto add = [&](int query, int feature, Real x) {
    // The sparse kernel adds each sum only once, so it can afford the order that Hopper's kernel shares with
    // it.
    Real* const in_row =
        g.rows.sum_row(index + query) + sum_column(index + query, d_q.first_feature() + feature);
    add_atomically(SOURCE == SPARSE ? in_row : sums[query % 2] + query / 8 * 8 * SUM_DIM + feature * 8, x);
  };
  if (step.query + TILE_ROWS <= work.q_len) return d_q.for_each(add);
  d_q.for_each([&](int query) { return query < queries; }, add);
}
