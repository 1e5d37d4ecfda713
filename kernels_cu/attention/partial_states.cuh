// Merges the states of one tile of queries whose keys were split, first among warps and then among blocks.
#include "attention/epilogue.cuh"
#include "common/counter.cuh"

// Not divided, and not a log-sum-exp: beside a huge top, that would round the sum away.
struct alignas(16) StateRow {
  Real sums[VALUE_DIM];
  RowTotal total;
  Real padding[6];  // puts the rows that a warp writes together in different banks
};

template <int ROWS>
struct State {
  StateRow rows[ROWS];
};

// Blocks merge in a tree of two levels, so that none reads more than FAN_IN states.
constexpr int FAN_IN = 32;

struct Partials {
  void* states;   // StateRow[2 levels][places][rows]
  u64* counters;  // [2 levels][places]
  int places, rows;
};

// A thread merges this many columns, and the weights' sum as one more.
constexpr int PIECE = 4;
using Piece = Vector<Real, PIECE>;
using MergedPiece = MergedState<Real, PIECE + 1>;

// Reads up to BATCH rows that lie `stride` apart, all at once.
template <int BATCH>
DEVICE void absorb_rows(MergedPiece& merged, const StateRow* rows, int count, int stride, int column) {
  Real tops[BATCH], columns[BATCH][PIECE + 1];
  UNROLL
  for (int i = 0; i < BATCH; i++) {
    const StateRow& row = rows[min(i, count - 1) * stride];
    const Piece sums = reinterpret_cast<const Piece&>(row.sums[column]);
    const RowTotal total = row.total;
    tops[i] = i < count ? total.top : -INF;
    UNROLL
    for (int j = 0; j < PIECE; j++) columns[i][j] = sums[j];
    columns[i][PIECE] = total.sum;
  }
  merged.absorb(tops, columns);
}

// Merges `count` states that lie `stride` rows apart into `destination`, or if that is null into the result.
// That is quickest with no more than FEW.
template <int FEW>
DEVICE void merge_rows(const AttentionParams& p, const Work& work, const StateRow* states, int count,
                       int stride, StateRow* destination) {
  constexpr int PIECES = VALUE_DIM / PIECE, MANY = 64 / sizeof(Real);
  const int pieces = work.tokens * p.packing.heads.value * PIECES;
  NO_UNROLL
  for (u32 piece = threadIdx.x; piece < pieces; piece += blockDim.x) {
    const int r = piece / PIECES, column = piece % PIECES * PIECE;
    MergedPiece merged;
    merged.log2_base = p.log2_unit;
    if (count <= FEW) {
      absorb_rows<FEW>(merged, states + r, count, stride, column);
    } else {
      NO_UNROLL
      for (int first = 0; first < count; first += MANY)
        absorb_rows<MANY>(merged, states + first * stride + r, count - first, stride, column);
    }
    const Real* sums = merged.values;
    const RowTotal total = {merged.peak, sums[PIECE]};
    if (destination) {
      reinterpret_cast<Piece&>(destination[r].sums[column]) = {sums[0], sums[1], sums[2], sums[3]};
      if (column == 0) destination[r].total = total;
      continue;
    }
    const Row row(p, work, r);
    if (!row.exists) continue;
    const Real factor = finish_row(p, work, row, total, column == 0);
    const Real out[PIECE] = {sums[0] * factor, sums[1] * factor, sums[2] * factor, sums[3] * factor};
    store_columns(p, row.in<T>(p.out, work), column, Vector<T, PIECE>::narrowed(out));
  }
}

// This block's part in a split: it is piece `own` of `pieces`, whose states have consecutive places.
struct Split {
  int own, pieces, first_place;

  // The first thread calls this early and passes the result to `finish`, which saves a trip to memory there.
  DEVICE u64 peek(const Partials& partials) const {
    return pieces > 1 ? counter(partials, 0, own / FAN_IN).peek() : 0;
  }

  template <int ROWS, int COUNT>
  DEVICE void finish(const AttentionParams& p, const Work& work, const Partials& partials,
                     const State<ROWS> (&warp_states)[COUNT], u64 seen) const {
    merge_rows<COUNT>(p, work, warp_states[0].rows, COUNT, ROWS,
                      pieces == 1 ? nullptr : state(partials, 0, own));
    for (int level = 0, left = pieces, group = own / FAN_IN; left > 1; level++, group /= FAN_IN) {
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
           (level * partials.places + first_place + index) * partials.rows;
  }
  DEVICE Counter counter(const Partials& partials, int level, int group) const {
    return {partials.counters + level * partials.places + first_place + group};
  }

  static DEVICE bool arrives_last(Counter counter, int count) {
    __syncthreads();
    const bool last = threadIdx.x == 0 && counter.increment_in_order() == count - 1;
    if (last) counter.close();
    return __syncthreads_or(last);
  }
};
