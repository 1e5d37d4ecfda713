// The gradients of a merge. With weights w = softmax(lses) and dot[i] = d_out . outs[i], state i gets
//   d_outs[i] = w[i] d_out  and  d_lses[i] = w[i] (dot[i] - sum_j w[j] dot[j] + d_lse).
// The merged state is not read, since its rounding would show in the difference.
//
// Macros: ELEMENT; WIDTH, the elements in a vector; VECTORS per thread and state; PAIR, or else a stack.
#include "rowwise/rows.cuh"

using T = ELEMENT;
using Real = SumType<T>;

// One row of one state. A gradient that is not wanted is null.
struct State {
  const char *out, *lse;
  char *d_out, *d_lse;
  i64 step;  // along `out`

  DEVICE Real logit() const { return *reinterpret_cast<const Real*>(lse); }
  DEVICE Real& d_logit() const { return *reinterpret_cast<Real*>(d_lse); }
};

struct MergeBackwardParams {
  Rows rows;
  ThreadGroups thread_groups;              // one for each row of the result, inside a warp
  Strided out_a, lse_a, d_out_a, d_lse_a;  // of the first state
  Strided out_b, lse_b, d_out_b, d_lse_b;  // of a pair's second
  Strided d_out, d_lse;                    // null stands for zeros
  Strided offsets;                         // as in merge.cu
  i64 states, strides[4];                  // in bytes, from each of a stack's states to the next
  u32 columns;
  int wide_offsets;

  DEVICE State state(const Row& row, i64 i) const {
    if (PAIR && i)
      return {out_b.start(row), lse_b.start(row), d_out_b.start(row), d_lse_b.start(row), out_b.step};
    return {out_a.start(row) + i * strides[0], lse_a.start(row) + i * strides[1],
            d_out_a.start(row) + i * strides[2], d_lse_a.start(row) + i * strides[3], out_a.step};
  }

  DEVICE i64 bound(const Row& row, int side) const {
    const char* address = offsets.at<int>(row, side);
    return wide_offsets ? *reinterpret_cast<const i64*>(address) : *reinterpret_cast<const int*>(address);
  }
};

// Writes this thread's columns of two states' `d_out`, and adds its part of their dot products.
DEVICE void distribute_d_out(const MergeBackwardParams& p, const char* d_out, u32 rank,
                             const State (&states)[2], const Real (&weights)[2], Real (&dots)[2]) {
  const u32 pitch = p.thread_groups.size.value * WIDTH;
  for (u32 start = rank * WIDTH; start < p.columns; start += VECTORS * pitch) {
    Vector<T, WIDTH> incoming[VECTORS], outs[VECTORS][2];
    UNROLL
    for (int v = 0; v < VECTORS; v++) {
      const u32 column = start + v * pitch;
      const bool wanted = d_out && column < p.columns;
      incoming[v] = load_if<T, WIDTH>(wanted, d_out + p.d_out.skip<T, WIDTH>(column));
      UNROLL
      for (int s = 0; s < 2; s++) {
        const i64 skip = column * (WIDTH > 1 ? i64(sizeof(T)) : states[s].step);
        outs[v][s] = load_if<T, WIDTH>(wanted && weights[s] != 0, states[s].out + skip);
      }
    }
    UNROLL
    for (int v = 0; v < VECTORS; v++) {
      const u32 column = start + v * pitch;
      UNROLL
      for (int s = 0; s < 2; s++) {
        Real values[WIDTH];
        UNROLL
        for (int i = 0; i < WIDTH; i++) {
          dots[s] += widen(incoming[v][i]) * widen(outs[v][s][i]);
          values[i] = weights[s] == 0 ? 0 : widen(incoming[v][i]) * weights[s];
        }
        if (states[s].d_out && column < p.columns) store<T>(states[s].d_out + column * sizeof(T), values);
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(256, 2)
    merge_backward(const __grid_constant__ MergeBackwardParams p) {
  const ThreadCoord coord = p.thread_groups.coord();
  const Row row = p.rows.locate(coord.row);
  const int size = p.thread_groups.size.value;
  await_prior_kernel();
  if (coord.row >= p.rows.count) return;

  const bool cut = !PAIR && p.offsets;
  const i64 begin = cut ? p.bound(row, 0) : 0, last = PAIR ? 2 : cut ? p.bound(row, 1) : p.states;
  const i64 count = PAIR || (0 <= begin && begin <= last && last <= p.states) ? last - begin : 0;
  const auto state = [&](i64 i) { return p.state(row, begin + i); };
  const Real d_lse = p.d_lse ? *reinterpret_cast<const Real*>(p.d_lse.start(row)) : 0;

  // The thread of rank i % size handles the scalars of state i.
  Real max_lse = -INF, sum = 0;
  const auto relative_weight = [&](Real logit) {
    return logit == -INF ? 0 : pow2((logit - max_lse) * Real(LOG2_E));
  };
  NO_UNROLL
  for (i64 i = coord.rank; i < count; i += size) max_lse = max(max_lse, state(i).logit());
  max_lse = over_lanes(max_lse, size, [](Real a, Real b) { return max(a, b); });
  NO_UNROLL
  for (i64 i = coord.rank; i < count; i += size) sum += relative_weight(state(i).logit());
  sum = sum_over_lanes(sum, size);
  const Real inverse = sum == 0 ? 0 : reciprocal(sum);

  // The thread groups of a warp may have different counts, but must meet at each shuffle.
  Real mean = 0;
  for (i64 i = 0; PAIR ? i < 2 : __any_sync(ALL_LANES, i < count); i += 2) {
    State states[2] = {};
    Real weights[2] = {}, dots[2] = {};
    UNROLL
    for (int s = 0; s < 2; s++) {
      if (i + s < count) states[s] = state(i + s), weights[s] = relative_weight(states[s].logit()) * inverse;
    }
    if (i < count) distribute_d_out(p, p.d_out.start(row), coord.rank, states, weights, dots);
    UNROLL
    for (int s = 0; s < 2; s++) {
      const Real dot = sum_over_lanes(dots[s], size);
      if (weights[s] != 0) mean += weights[s] * dot;
      if (states[s].d_lse && ((i + s) & (size - 1)) == coord.rank) states[s].d_logit() = dot;
    }
  }
  NO_UNROLL
  for (i64 i = coord.rank; i < count; i += size) {
    const State mine = state(i);
    const Real weight = relative_weight(mine.logit()) * inverse;
    if (mine.d_lse) mine.d_logit() = weight == 0 ? 0 : weight * (mine.d_logit() - mean + d_lse);
  }
}
