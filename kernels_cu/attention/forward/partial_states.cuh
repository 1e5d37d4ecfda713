// Merges the states of one tile of queries whose keys were split, first among warps and then among blocks.
#include "attention/forward/epilogue.cuh"
#include "common/counter.cuh"

// One row's partial state. It keeps the row max and the sum apart, and the output undivided: a log-sum-exp
// would round the sum away beside a huge row max.
struct alignas(16) StateRow {
  Real sums[VALUE_DIM];
  RowStats stats;
  Real padding[6];  // puts the rows that a warp writes together in different banks
};

template <int ROWS>
struct State {
  StateRow rows[ROWS];
};

// Writes a warp's part of a state that has `rows` rows.
template <int N>
DEVICE void write_state(StateRow* state, int rows, int first_row, int first_column,
                        const OnlineSoftmax& softmax, Accumulator<N, Real>& sums, bool bad) {
  const RowStats row_stats[2] = {softmax.stats(0), softmax.stats(1)};
  UNROLL
  for (int half = 0; half < 2; half++) {
    if (first_row + sums.row(half) >= rows) continue;
    StateRow& row = state[first_row + sums.row(half)];
    if (lane_id() % 4 == 0 && first_column == 0)
      row.stats = {row_stats[half].row_max, bad ? NOT_A_NUMBER : row_stats[half].sum};
    UNROLL
    for (int i = 0; i < sums.PER_ROW; i += 2) {
      const int column = first_column + sums.first_column() + sums.column_step(i);
      reinterpret_cast<Vector<Real, 2>&>(row.sums[column]) = {sums.at(half, i), sums.at(half, i + 1)};
    }
  }
}

// Blocks merge in a tree of two levels, so that none reads more than FAN_IN states.
constexpr int FAN_IN = 32;

struct Partials {
  void* states;   // StateRow[2 levels][slots][rows]
  u64* counters;  // [2 levels][slots]
  int slots, rows;
};

// A thread merges this many columns, and the weights' sum as one more.
constexpr int PIECE = 4;
using Piece = Vector<Real, PIECE>;
using MergedPiece = MergedState<Real, PIECE + 1>;

// Reads up to BATCH rows that lie `stride` apart, all at once.
template <int BATCH>
DEVICE void absorb_rows(MergedPiece& merged, const StateRow* rows, int count, int stride, int column) {
  Real maxima[BATCH], columns[BATCH][PIECE + 1];
  UNROLL
  for (int i = 0; i < BATCH; i++) {
    const StateRow& row = rows[min(i, count - 1) * stride];
    const Piece sums = reinterpret_cast<const Piece&>(row.sums[column]);
    const RowStats stats = row.stats;
    maxima[i] = i < count ? stats.row_max : -INF;
    UNROLL
    for (int j = 0; j < PIECE; j++) columns[i][j] = sums[j];
    columns[i][PIECE] = stats.sum;
  }
  merged.absorb(maxima, columns);
}

constexpr int PIECES = VALUE_DIM / PIECE;  // of a row

DEVICE int count_pieces(const AttentionParams& p, const Work& work) {
  return work.tokens * p.packing.heads.value * PIECES;
}

DEVICE void finish_piece(const AttentionParams& p, const Work& work, int r, int column, RowStats stats,
                         const Real* sums) {
  const Row row(p, work, r);
  if (!row.exists) return;
  const Real factor = finish_row(p, work, row, stats, column == 0);
  const Real out[PIECE] = {sums[0] * factor, sums[1] * factor, sums[2] * factor, sums[3] * factor};
  store_columns(p, row.in<T>(p.out, work), column, Vector<T, PIECE>::narrowed(out));
}

// Merges one piece of `count` states that lie `stride` rows apart into `destination`, or if that is null into
// the result. It is fastest when `count` is at most FEW, and otherwise reads MANY at a time.
template <int FEW, int MANY = 64 / sizeof(Real)>
DEVICE void merge_piece(const AttentionParams& p, const Work& work, const StateRow* states, int count,
                        int stride, StateRow* destination, u32 piece) {
  const int r = piece / PIECES, column = piece % PIECES * PIECE;
  MergedPiece merged;
  merged.log2_base = p.softmax_scale_log2;
  if (count <= FEW) {
    absorb_rows<FEW>(merged, states + r, count, stride, column);
  } else {
    NO_UNROLL
    for (int first = 0; first < count; first += MANY)
      absorb_rows<MANY>(merged, states + first * stride + r, count - first, stride, column);
  }
  const Real* sums = merged.values;
  const RowStats stats = {merged.max_lse, sums[PIECE]};
  if (destination) {
    reinterpret_cast<Piece&>(destination[r].sums[column]) = {sums[0], sums[1], sums[2], sums[3]};
    if (column == 0) destination[r].stats = stats;
    return;
  }
  finish_piece(p, work, r, column, stats, sums);
}

// A block merges all the pieces.
template <int FEW>
DEVICE void merge_rows(const AttentionParams& p, const Work& work, const StateRow* states, int count,
                       int stride, StateRow* destination) {
  const int pieces = count_pieces(p, work);
  NO_UNROLL
  for (u32 piece = threadIdx.x; piece < pieces; piece += blockDim.x)
    merge_piece<FEW>(p, work, states, count, stride, destination, piece);
}

// Whether this block is the last of `count`. If so, it sees what the others wrote.
DEVICE bool arrives_last(Counter counter, int count) {
  __syncthreads();
  const bool last = threadIdx.x == 0 && counter.increment_in_order() == count - 1;
  if (last) counter.close();
  return __syncthreads_or(last);
}

// This block's place among those that split the keys: it is number `own` of `splits`. Their partial states
// have consecutive slots.
struct Split {
  int own, splits, first_slot;

  // The first thread calls this early and passes the result to `finish`, which saves a trip to memory there.
  DEVICE u64 peek(const Partials& partials) const {
    return splits > 1 ? counter(partials, 0, own / FAN_IN).peek() : 0;
  }

  template <int ROWS, int COUNT>
  DEVICE void finish(const AttentionParams& p, const Work& work, const Partials& partials,
                     const State<ROWS> (&warp_states)[COUNT], u64 seen) const {
    merge_rows<COUNT>(p, work, warp_states[0].rows, COUNT, ROWS,
                      splits == 1 ? nullptr : state(partials, 0, own));
    for (int level = 0, left = splits, group = own / FAN_IN; left > 1; level++, group /= FAN_IN) {
      const int count = min(FAN_IN, left - group * FAN_IN);
      const Counter arrivals = counter(partials, level, group);
      if (threadIdx.x == 0) arrivals.open(level ? arrivals.peek() : seen, FAN_IN);
      if (!arrives_last(arrivals, count)) return;
      left = ceil_div(left, FAN_IN);
      const StateRow* states = state(partials, level, group * FAN_IN);
      StateRow* destination = left == 1 ? nullptr : state(partials, level + 1, group);
      merge_rows<4>(p, work, states, count, partials.rows, destination);
    }
  }

 private:
  DEVICE StateRow* state(const Partials& partials, int level, int index) const {
    return static_cast<StateRow*>(partials.states) +
           (level * partials.slots + first_slot + index) * partials.rows;
  }
  DEVICE Counter counter(const Partials& partials, int level, int group) const {
    return {partials.counters + level * partials.slots + first_slot + group};
  }
};
