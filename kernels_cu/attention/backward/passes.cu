// The preprocess and postprocess passes around a main backward kernel. All rows are whole aligned runs of
// WIDTH elements, or if that is 1, they may have any stride.
#include "attention/backward/row_scratch.cuh"
#include "common/indices.cuh"
#include "common/per_head.cuh"
#include "common/strided.cuh"
#include "common/reduce.cuh"

constexpr int PIECE = 16 / sizeof(T), THREADS = 256;
using Piece = Real[PIECE];
using Run = Choose<WIDTH == PIECE, uint4, Choose<WIDTH == 1, T, uint2>>;

// The rows of an array with the axes (sequence, row, head, column), with LANES threads for each row.
struct RowGrid {
  Divisor heads, rows;
  int count;
};

struct RowCoord {
  int sequence, row, head, lane;
  bool exists;  // if not, it borrows the last row's place

  DEVICE explicit RowCoord(const RowGrid& grid) : lane(threadIdx.x % LANES) {
    const u32 own = blockIdx.x * (THREADS / LANES) + threadIdx.x / LANES;
    // Neighbouring groups of threads take neighbouring heads. With interleaved sums they take neighbouring
    // rows, which share cache lines.
    const Divisor &inner = INTERLEAVED_SUMS ? grid.rows : grid.heads,
                  &outer = INTERLEAVED_SUMS ? grid.heads : grid.rows;
    const int number = min(own, grid.count - 1), rest = inner.quotient(number);
    sequence = outer.quotient(rest), exists = own < grid.count;
    (INTERLEAVED_SUMS ? row : head) = number - rest * inner.value;
    (INTERLEAVED_SUMS ? head : row) = rest - sequence * outer.value;
  }

  template <class Item>
  DEVICE Item* in(const Strided& array) const {
    return array.at<Item>(sequence, row, head);
  }
};

DEVICE void load_piece(Piece& values, const T* row, i64 stride, int column, int columns) {
  Vector<T, PIECE> piece;
  UNROLL
  for (int i = 0; i < PIECE; i += WIDTH) {
    const T* const from = row + (column + i) * (WIDTH > 1 ? 1 : stride);
    reinterpret_cast<Run&>(piece.items[i]) =
        i == 0 || column + i < columns ? *reinterpret_cast<const Run*>(from) : Run{};
  }
  piece.widen_to(values);
}

DEVICE void store_piece(const Piece& values, T* row, int column, int columns) {
  const auto rounded = Vector<T, PIECE>::narrowed(values);
  UNROLL
  for (int i = 0; i < PIECE; i += WIDTH) {
    if (i == 0 || column + i < columns)
      *reinterpret_cast<Run*>(row + column + i) = reinterpret_cast<const Run&>(rounded.items[i]);
  }
}

// Where the main kernel keeps a run of up to eight sums.
template <int COUNT>
DEVICE Vector<Real, COUNT>& sums_at(const RowScratch& rows, i64 index, int column) {
  Real* sums = INTERLEAVED_SUMS ? rows.interleaved_sum(index, column)
                                : rows.sum_row(index) + sum_column(index, column);
  return *reinterpret_cast<Vector<Real, COUNT>*>(sums);
}

struct PrepareParams {
  RowGrid grid;
  Strided out, d_out, lse, lse_remainder, d_lse;
  Strided d_out_copy;  // for a d_out whose strides the main kernel does not take
  RowScratch rows;
  int* counters;  // of two tile schedulers
  int value_dim;
  double shift_per_lse;
};

extern "C" __global__ void __launch_bounds__(THREADS) prepare_rows(const __grid_constant__ PrepareParams p) {
  const RowCoord coord(p.grid);
  const i64 index = p.rows.order.index(coord.sequence, coord.head, coord.row);
  await_prior_kernel();
  const Real lse = *coord.in<Real>(p.lse), d_lse = p.d_lse ? *coord.in<Real>(p.d_lse) : 0;
  Real delta = 0;
  for (int column = coord.lane * PIECE; column < p.value_dim; column += LANES * PIECE) {
    Piece out, d_out;
    load_piece(out, coord.in<T>(p.out), p.out.strides[3], column, p.value_dim);
    load_piece(d_out, coord.in<T>(p.d_out), p.d_out.strides[3], column, p.value_dim);
    if (p.d_out_copy) store_piece(d_out, coord.in<T>(p.d_out_copy), column, p.value_dim);
    UNROLL
    for (int i = 0; i < PIECE; i++) delta += out[i] * d_out[i];
  }
  UNROLL
  for (int distance = 1; distance < LANES; distance *= 2)
    delta += __shfl_xor_sync(ALL_LANES, delta, distance);
  if (!coord.exists) return;

  // A sequence with a bad index has no keys, and its lse is NaN: so is its dQ, from the start.
  constexpr int SUMS = 16 / sizeof(Real);
  Vector<Real, SUMS> start;
  UNROLL
  for (int i = 0; i < SUMS; i++) start.items[i] = lse != lse ? lse : 0;
  for (int column = coord.lane * SUMS; column < SUM_DIM; column += LANES * SUMS) {
    sums_at<SUMS>(p.rows, index, column) = start;
  }
  if (coord.lane) return;
  const Real remainder = p.lse_remainder ? *coord.in<Real>(p.lse_remainder) : 0;
  const RowTerm term = RowTerm::of(lse, remainder, delta - d_lse, p.shift_per_lse);
  *p.rows.shift(index) = term.shift, *p.rows.delta(index) = term.delta;
  if (p.lse_remainder) *p.rows.remainder(index) = term.remainder;
  if (p.rows.semaphores) p.rows.semaphores[index] = 0;
  if (index == 0) p.counters[0] = p.counters[1] = 0;
}

struct FinishParams {
  RowGrid grid;
  Strided d_q;
  RowScratch rows;
  int dim;
  double scale;
};

extern "C" __global__ void __launch_bounds__(THREADS) finish_rows(const __grid_constant__ FinishParams p) {
  const RowCoord coord(p.grid);
  const i64 index = p.rows.order.index(coord.sequence, coord.head, coord.row);
  await_prior_kernel();
  for (int column = coord.lane * PIECE; coord.exists && column < p.dim; column += LANES * PIECE) {
    const auto sums = sums_at<PIECE>(p.rows, index, column);
    Piece d_q;
    UNROLL
    for (int i = 0; i < PIECE; i++) d_q[i] = sums[i] * Real(p.scale);
    store_piece(d_q, coord.in<T>(p.d_q), column, p.dim);
  }
}

struct SplitsParams {
  RowGrid grid;
  Strided splits[2], totals[2];  // of dK and of dV
  int dims[2], count;
};

extern "C" __global__ void __launch_bounds__(THREADS) add_splits(const __grid_constant__ SplitsParams p) {
  const RowCoord coord(p.grid);
  await_prior_kernel();
  UNROLL
  for (int array = 0; array < 2; array++) {
    const int dim = p.dims[array];
    for (int column = coord.lane * PIECE; coord.exists && column < dim; column += LANES * PIECE) {
      Piece total = {}, split;
#pragma unroll 2
      for (int n = 0; n < p.count; n++) {
        load_piece(split, p.splits[array].at<T>(coord.sequence, coord.row, coord.head * p.count + n), 1,
                   column, dim);
        UNROLL
        for (int i = 0; i < PIECE; i++) total[i] += split[i];
      }
      store_piece(total, coord.in<T>(p.totals[array]), column, dim);
    }
  }
}

struct SinkParams {
  Strided lse, d_sinks;
  PerHead sinks;
  RowScratch rows;
  int heads, sequences;  // those of one block
  Indices q_offsets;     // if the rows are packed, and each sequence has its own block
  Strided lse_remainder;
};

// A block for each entry of d_sinks, which is (heads) or (sequences, heads).
// A sink is a key with no value, so its dP is 0.
extern "C" __global__ void __launch_bounds__(1024) sum_sinks(const __grid_constant__ SinkParams p) {
  __shared__ Real warp_sums[1][32];
  const int own = blockIdx.x / p.heads, head = blockIdx.x % p.heads, rows = p.rows.order.head_rows;
  await_prior_kernel();
  const Real sink = p.sinks.at<Real>(own, head);
  auto first_row = [&](int i) -> u32 {
    return p.q_offsets ? min(max(p.q_offsets(i), 0), rows) : i * p.sequences * rows;
  };
  Real total[1] = {};
  for (u32 n = first_row(own) + threadIdx.x, end = first_row(own + 1); n < end; n += 1024) {
    const int sequence = n / rows, row = n % rows;
    const Real lse = *p.lse.at<Real>(sequence, row, head),
               delta = *p.rows.delta(p.rows.order.index(sequence, head, row));
    const Real remainder = p.lse_remainder ? *p.lse_remainder.at<Real>(sequence, row, head) : 0;
    if (lse != -INF) total[0] -= pow2((sink - lse - remainder) * Real(LOG2_E)) * delta;
  }
  sum_over_group(total, 1024, warp_sums);
  if (threadIdx.x == 0) *p.d_sinks.at<Real>(own, head, 0) += total[0];
}
