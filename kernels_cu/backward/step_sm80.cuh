// What the mma.sync backward kernels have in common: the tiles of one step, and the way to its P and dS.
#include "backward/patches_sm80.cuh"
#include "backward/scores.cuh"

template <int ROWS, int COLUMNS>
using InputTile = Choose<REMOTE, RemoteTile<ROWS, COLUMNS, T>, Tile<ROWS, COLUMNS, T>>;

// Whether dK, dV and the options leave registers for larger patches of scores.
constexpr bool ROOMY = sizeof(T) == 2 && KEYS * (DIM + VALUE_DIM) <= 64 * THREADS && !HAS_TERMS && !DROPOUT;
using ScorePatch = Patch<KEYS, TILE_ROWS, (ROOMY ? 2 : 1) * FLEETING>;

// `address(row)` is null for a row of zeros.
template <int ROWS, class AnyTile, class Address>
DEVICE void load_rows(AnyTile& tile, const Strided& array, int columns, Address address) {
  constexpr int COUNT = ROWS / WARPS < 8 ? 8 : ROWS / WARPS;
  const int first = threadIdx.x / 32 * COUNT;
  if (COUNT * WARPS > ROWS && first >= ROWS) return;
  gather_rows<COUNT, VECTORS>(tile, first, columns, array.strides[3], address(first + lane_id() % COUNT));
}

// `position(row)` gives the position of the key in each row.
struct KeyTiles {
  InputTile<KEYS, DIM> k;
  InputTile<KEYS, VALUE_DIM> v;

  template <class Position>
  DEVICE void load(const AttentionParams& p, const KeyWork& work, Position position) {
    auto fill = [&](auto& tile, const Strided& array, int columns) {
      load_rows<KEYS>(tile, array, columns, [&](int row) {
        const int key = position(row);
        return work.live.holds(key) ? array.at<T>(work.sequence, work.row_of(key), work.kv_head) : nullptr;
      });
    };
    fill(k, p.k, p.key_columns()), fill(v, p.v, p.value_columns());
  }
};

struct QueryTiles {
  InputTile<TILE_ROWS, DIM> q;
  InputTile<TILE_ROWS, VALUE_DIM> d_out;
  RowTerms<ScorePatch::WIDTH> terms[ScorePatch::ABREAST];

  DEVICE void load(const BackwardParams& g, const KeyWork& work, Step step) {
    const AttentionParams& p = g.attention;
    auto fill = [&](auto& tile, const Strided& array, int columns) {
      load_rows<TILE_ROWS>(tile, array, columns, [&](int row) {
        const int query = step.query + row;
        const T* address = array.at<T>(work.sequence, work.q_begin + query, step.head);
        return query < work.q_len ? address : nullptr;
      });
    };
    fill(q, p.q, p.key_columns()), fill(d_out, g.d_out, p.value_columns());
    const int warp = threadIdx.x / 32;
    if (warp < ScorePatch::ABREAST)
      terms[warp].fetch(g, work, {step.query + warp * ScorePatch::WIDTH, step.head});
  }
};

// Once the tiles have loaded, calls `use(scores, terms, s, d_p, row, column)` for each slab of this warp's,
// where `scores` has weighed `s` and is ready to differentiate.
template <class Position, class Use>
DEVICE void weigh_scores(const BackwardParams& g, const KeyWork& work, Step step, const KeyTiles& keys,
                         const QueryTiles& queries, Position position, Use use) {
  ScorePatch::for_own_numbers([&](u32 number) {
    ScorePatch s(number), d_p(number);
    multiply_transposed<T>(s.slabs, keys.k, opaque(s.row), queries.q, opaque(s.column));
    multiply_transposed<T>(d_p.slabs, keys.v, opaque(s.row), queries.d_out, opaque(s.column));
    const auto& terms = queries.terms[s.column / s.WIDTH];
    UNROLL
    for (int slab = 0; slab < s.SLABS; slab++) {
      const int row = s.row + 16 * slab, own = row + s.slabs[0].row(0);
      Scores<ScorePatch::WIDTH> scores(g, work, {step.query + int(s.column), step.head}, position(own),
                                       position(own + 8));
      scores.weigh(s.slabs[slab], terms);
      use(scores, terms, s.slabs[slab], d_p.slabs[slab], row, s.column);
    }
  });
}

template <int N>
DEVICE void store_slab(ScoreTile& tile, Accumulator<N, Real>& slab, u32 first_row, u32 first_column) {
  UNROLL
  for (int i = 0; i < N / 4; i++) {
    const u32 at = (first_column + i / 2 * 8) * sizeof(T), own = slab.first_column() * sizeof(T);
    const int place = opaque((first_row + slab.row(0)) * 128 + (at % 128 ^ own ^ slab.row(0) * 16));
    *reinterpret_cast<Vector<T, 2>*>(tile.bytes + at / 128 * tile.PANEL_BYTES + i % 2 * 8 * 128 + place) =
        Vector<T, 2>::narrowed({slab.values[2 * i], slab.values[2 * i + 1]});
  }
}

template <class Position>
DEVICE void fill_scores(ScoreTile& tile, const BackwardParams& g, const KeyWork& work, Step step,
                        const KeyTiles& keys, const QueryTiles& queries, Position position) {
  auto store = [&](const auto& scores, const auto& terms, auto& s, auto& d_p, u32 row, u32 column) {
    scores.differentiate(s, d_p, terms);
    store_slab(tile, s, row, WEIGHTS + column), store_slab(tile, d_p, row, D_SCORES + column);
  };
  weigh_scores(g, work, step, keys, queries, position, store);
}

// The walk is kept in shared memory, since the main loops have no registers to spare.
struct SharedWalk {
  KeyWork work;
  KeyWalk lanes[32];

  DEVICE void init() {
    if (threadIdx.x < 32) lanes[lane_id()] = KeyWalk();
  }

  // The whole block calls this.
  DEVICE bool next(const BackwardParams& g) {
    __syncthreads();
    if (warp_id() == 0) {
      KeyWalk walk = lanes[lane_id()];
      walk.next(g, work);
      lanes[lane_id()] = walk;
    }
    __syncthreads();
    return uniform(work.keys);
  }
};

DEVICE void add_atomically(float* to, float x) {
  asm volatile("red.global.add.f32 [%0], %1;" ::"l"(to), "f"(x));
}
DEVICE void add_atomically(double* to, double x) {
  asm volatile("red.global.add.f64 [%0], %1;" ::"l"(to), "d"(x));
}

template <int MOST>
DEVICE void add_to_sums(QueryGradient<MOST>& d_q, const BackwardParams& g, const KeyWork& work, Step step) {
  const i64 index = work.row_index(g, step) + d_q.first_token();
  const int queries = work.q_len - step.query - d_q.first_token();
  Real* const sums[2] = {g.rows.woven_sum(index, d_q.first_feature()),
                         g.rows.woven_sum(index + 1, d_q.first_feature())};
  auto add = [&](int query, int feature, Real x) {
    add_atomically(sums[query % 2] + query / 8 * 8 * SUM_DIM + feature * 8, x);
  };
  if (step.query + TILE_ROWS <= work.q_len) return d_q.for_each(add);
  d_q.for_each([&](int query) { return query < queries; }, add);
}
