// Merges attention states: two of them, or a stack that may be cut into segments.
//
// Macros: ELEMENT; WIDTH, the elements in a vector; LSE_A and LSE_B, the types of the incoming log-sum-exps;
// LOADS, the vectors of a row (merge_pair) or the states (merge_stack) that a thread fetches at once.
#include "rowwise/rows.cuh"
#include "common/state.cuh"

using T = ELEMENT;
using Real = SumType<T>;

// How log-sum-exps are written down.
struct Convention {
  double log2_base;
  int infinity_is_empty;

  template <class Stored>
  DEVICE Real read(const Vector<Stored, 1>& stored) const {
    const Real lse = widen(stored.items[0]);
    return infinity_is_empty && lse == INF ? -INF : lse;
  }
};

struct PairParams {
  Rows rows;
  ThreadGroups thread_groups;
  Strided out_a, lse_a, out_b, lse_b, out, lse;
  Strided mask;  // rows where it is false are left alone
  Convention convention;
  u32 columns;
};

// One thread group, inside one warp, takes a whole row, so that it knows when the row's lse may be
// overwritten. Without the launch bounds, the assembler saves registers by putting off loads.
extern "C" __global__ void __launch_bounds__(512, 1) merge_pair(const __grid_constant__ PairParams p) {
  const ThreadCoord coord = p.thread_groups.coord();
  const Row row = p.rows.locate(coord.row);
  const char *out_a = p.out_a.start(row), *out_b = p.out_b.start(row);
  const u32 pitch = p.thread_groups.size.value * WIDTH;
  await_prior_kernel();
  if (coord.row >= p.rows.count || (p.mask && !*p.mask.start(row))) return;

  Real lse;
  u32 start = coord.rank * WIDTH;
  do {  // at least once, since rows with no columns still have an lse
    Vector<T, WIDTH> a[LOADS], b[LOADS];
    UNROLL
    for (int v = 0; v < LOADS; v++) {
      const u32 column = start + v * pitch;
      a[v] = load_if<T, WIDTH>(column < p.columns, out_a + p.out_a.skip<T, WIDTH>(column));
      b[v] = load_if<T, WIDTH>(column < p.columns, out_b + p.out_b.skip<T, WIDTH>(column));
    }
    const Real lse_a = p.convention.read(load<LSE_A, 1>(p.lse_a.start(row)));
    const Real lse_b = p.convention.read(load<LSE_B, 1>(p.lse_b.start(row)));
    UNROLL
    for (int v = 0; v < LOADS; v++) {
      MergedState<Real, WIDTH> state;
      state.log2_base = p.convention.log2_base;
      Real values[2][WIDTH];
      a[v].widen_to(values[0]), b[v].widen_to(values[1]);
      state.absorb({lse_a, lse_b}, values);
      lse = state.finish();
      const u32 column = start + v * pitch;
      if (column < p.columns) store<T>(p.out.at<T, WIDTH>(row, column), state.values);
    }
    start += LOADS * pitch;
  } while (start < p.columns);
  __syncwarp();
  if (coord.rank == 0) *reinterpret_cast<Real*>(p.lse.start(row)) = lse;
}

struct StackParams {
  Rows rows;
  ThreadGroups thread_groups;
  Strided outs, lses, out, lse;  // the first two point at state 0
  Strided offsets;               // each row's first state and the one past its last; all states if null
  i64 states, outs_stride, lses_stride;  // the strides are in bytes, from one state to the next
  Convention convention;
  u32 columns;
  int wide_offsets;
  // A thread group is 2^split_bits splits of 2^lane_bits threads. The splits cover the same columns, and take
  // the states round-robin.
  int split_bits, lane_bits;

  DEVICE i64 bound(const Row& row, int side) const {
    const char* address = offsets.at<int>(row, side);
    return wide_offsets ? *reinterpret_cast<const i64*>(address) : *reinterpret_cast<const int*>(address);
  }
};

using State = MergedState<Real, WIDTH>;

// Absorbs `count` states, which lie `apart` states from each other.
DEVICE void absorb_run(State& state, const StackParams& p, const char* out, const char* lse, i64 count,
                       int apart, bool has_columns) {
  const i64 out_step = p.outs_stride * apart, lse_step = p.lses_stride * apart;
  for (; count > 0; count -= LOADS) {
    const int present = min(count, i64(LOADS));
    Vector<T, WIDTH> outs[LOADS];
    Vector<LSE_A, 1> lses[LOADS];
    UNROLL
    for (int s = 0; s < LOADS; s++, out += out_step, lse += lse_step) {
      outs[s] = load_if<T, WIDTH>(s < present && has_columns, out);
      lses[s] = load_if<LSE_A, 1>(s < present, lse);
    }
    UNROLL
    for (int s = 0; s < LOADS; s++) {
      Real values[WIDTH];
      outs[s].widen_to(values);
      const Real logit = p.convention.read(lses[s]);
      if (s < present && logit != -INF) state.absorb(logit, values);  // spares it a test for each column
    }
  }
}

// Merges in the state of the thread `distance` lanes away.
DEVICE void absorb_neighbour(State& state, int distance) {
  const auto theirs = [=](Real mine) { return __shfl_xor_sync(ALL_LANES, mine, distance); };
  const Real max_lse = theirs(state.max_lse), sum = theirs(state.sum);
  Real values[WIDTH];
  UNROLL
  for (int i = 0; i < WIDTH; i++) values[i] = theirs(state.values[i]);

  // Going through its rounded lse would cost accuracy, so the sum is merged as one more column.
  MergedState<Real, 1> sums{{state.sum}, state.max_lse, 0, state.log2_base};
  sums.absorb(max_lse, {sum});
  state.absorb(max_lse, values);
  state.sum = isnan(sum) ? sum : sums.values[0];
}

extern "C" __global__ void merge_stack(const __grid_constant__ StackParams p) {
  const ThreadCoord coord = p.thread_groups.coord();
  const Row row = p.rows.locate(coord.row);
  const u32 splits = 1 << p.split_bits, lanes = 1 << p.lane_bits;
  const u32 split = coord.rank >> p.lane_bits,
            column = (coord.tile * lanes + coord.rank - split * lanes) * WIDTH;
  await_prior_kernel();
  if (coord.row >= p.rows.count) return;

  const i64 begin = p.offsets ? p.bound(row, 0) : 0, end = p.offsets ? p.bound(row, 1) : p.states;
  State state;
  state.log2_base = p.convention.log2_base;
  if (0 <= begin && begin <= end && end <= p.states) {
    const i64 first = begin + split, count = (end - first + splits - 1) >> p.split_bits;
    absorb_run(state, p, p.outs.at<T, WIDTH>(row, column) + first * p.outs_stride,
               p.lses.start(row) + first * p.lses_stride, count, splits, column < p.columns);
  } else {
    state.sum = NOT_A_NUMBER;
  }
  for (int distance = lanes; distance < p.thread_groups.size.value; distance *= 2)
    absorb_neighbour(state, distance);

  const Real lse = state.finish();
  if (split == 0 && column < p.columns) store<T>(p.out.at<T, WIDTH>(row, column), state.values);
  if (split == 0 && column == 0) *reinterpret_cast<Real*>(p.lse.start(row)) = lse;
}
