// The passes around a sparse backward kernel whose sums are in fixed point. They use its tile scheduler.
//
// No weight exceeds 1, so a key's dV is at most the sum over its queries of |dO|. Its dK / scale is at most
// the sum of |q| (|dO| |v| + |delta|). Here |dO| is the L1 norm, and the others are maximum norms.
#include "attention/backward/tile_scheduler.cuh"
#include "common/reduce.cuh"

constexpr int WARPS = 8;

template <class Visit>
DEVICE void for_each_work(const BackwardParams& g, Visit visit) {
  __shared__ KeyWork work;
  KeyTileScheduler scheduler;
  await_prior_kernel();
  while (true) {
    if (warp_id() == 0) scheduler.next(g, work);
    __syncthreads();
    if (uniform(work.keys) == 0) return;
    visit(work);
    __syncthreads();
  }
}

// The splits take a sequence's rows of k round-robin, and each warp takes one row at a time.
template <class Visit>
DEVICE void for_own_keys(const BackwardParams& g, const KeyWork& work, Visit visit) {
  NO_UNROLL
  for (int key = work.out_head % g.schedule.splits * WARPS + warp_id(); key < work.keys;
       key += g.schedule.splits * WARPS)
    visit(work.k_row + key, g.fixed.order.index(work.sequence, work.kv_head, work.k_row + key));
}

// Calls `visit(column)` for this lane's columns, counting from its first.
template <int COLUMNS, class Visit>
DEVICE void for_own_columns(int count, Visit visit) {
  UNROLL
  for (int column = 0; column < COLUMNS; column += 32) {
    if (column + lane_id() < count) visit(column);
  }
}

template <int COLUMNS, class Combine>
DEVICE Real norm_of(const Strided& array, const T* row, int columns, Combine combine) {
  Real norm = 0;
  for_own_columns<COLUMNS>(columns, [&](int column) {
    norm = combine(norm, fabs(widen(row[(column + lane_id()) * array.strides[3]])));
  });
  return across_warp(norm, combine);
}

DEVICE Real larger(Real a, Real b) { return fmax(a, b); }
DEVICE Real added(Real a, Real b) { return a + b; }
DEVICE Bounds operator+(const Bounds& a, const Bounds& b) {
  return {a.d_k_per_value + b.d_k_per_value, a.d_k + b.d_k, a.d_v + b.d_v};
}

DEVICE Bounds across_block(const Bounds& own) {
  __shared__ double warp_sums[3][32];
  double sums[3] = {own.d_k_per_value, own.d_k, own.d_v};
  sum_over_group(sums, 32 * WARPS, warp_sums);
  return {sums[0], sums[1], sums[2]};
}

DEVICE Bounds* bounds_of(const BackwardParams& g, const KeyWork& work, int head_split) {
  return g.fixed.bounds + (i64(work.sequence + 1) * g.schedule.kv_heads * g.schedule.splits + head_split);
}

extern "C" __global__ void __launch_bounds__(32 * WARPS)
    bound_sums(const __grid_constant__ BackwardParams g) {
  const AttentionParams& p = g.attention;
  for_each_work(g, [&](const KeyWork& work) {
    Bounds own = {};
    NO_UNROLL
    for (int n = 0; n < work.steps; n++) {
      const Step step = work.step(g, n);
      NO_UNROLL
      for (int row = warp_id(); row < min(TILE_ROWS, work.q_len - step.query); row += WARPS) {
        auto start = [&](const Strided& x) {
          return x.at<T>(work.sequence, work.q_begin + step.query + row, step.head);
        };
        const i64 index = work.row_index(g, step) + row;
        const Real shift = *g.rows.shift(index), delta = fabs(*g.rows.delta(index));
        const double q = norm_of<DIM>(p.q, start(p.q), p.key_columns(), larger);
        const double d_out = norm_of<VALUE_DIM>(g.d_out, start(g.d_out), p.value_columns(), added);
        // A row that is skipped adds either nothing or NaN, and a NaN must reach only that row's own keys.
        if (lane_id() > 0 || !(fabs(shift) + d_out < INF)) continue;
        own.d_v += d_out;
        if (q + delta < INF) own.d_k_per_value += q * d_out, own.d_k += q * delta;
      }
    }
    const Bounds total = across_block(own);
    if (threadIdx.x == 0) *bounds_of(g, work, work.out_head) = total;
  });
}

// The largest power of two that keeps `bound` under 2^62, which leaves a bit for rounding.
DEVICE Real scale_for(double bound) {
  constexpr int LIMIT = SAME<Real, double> ? 1022 : 126;
  int exponent;
  frexp(bound, &exponent);
  return ldexp(Real(1), min(max(62 - exponent, -LIMIT), LIMIT));
}

extern "C" __global__ void __launch_bounds__(32 * WARPS)
    start_sums(const __grid_constant__ BackwardParams g) {
  const AttentionParams& p = g.attention;
  for_each_work(g, [&](const KeyWork& work) {
    Bounds own = {};
    NO_UNROLL
    for (int split = threadIdx.x; split < g.schedule.splits; split += 32 * WARPS)
      own = own + *bounds_of(g, work, work.kv_head * g.schedule.splits + split);
    const Bounds bounds = across_block(own);
    for_own_keys(g, work, [&](int row, i64 index) {
      const T* values = p.v.at<T>(work.sequence, row, work.kv_head);
      const double v = work.live.holds(row - work.row_of(0))
                           ? norm_of<VALUE_DIM>(p.v, values, p.value_columns(), larger)
                           : 0;
      const double d_k = bounds.d_k_per_value * v + bounds.d_k;
      const Real scale = work.bad ? NOT_A_NUMBER : scale_for(lane_id() == D_K ? d_k : bounds.d_v);
      if (lane_id() <= D_V) g.fixed.scale(index, WhichGradient(lane_id())) = scale;
      const FixedRow sums(g.fixed, index, D_K, lane_id());  // those of dV follow
      for_own_columns<DIM + VALUE_DIM>(DIM + VALUE_DIM, [&](int column) { sums.clear(column); });
    });
  });
}

template <int COLUMNS>
DEVICE void finish(const FixedSums& fixed, i64 index, WhichGradient which, Real factor, T* row, int columns) {
  const FixedRow sums(fixed, index, which, lane_id());
  const Real inverse_scale = 1 / fixed.scale(index, which);
  Real totals[ceil_div(COLUMNS, 32)];
  for_own_columns<COLUMNS>(COLUMNS, [&](int column) { totals[column / 32] = sums.total(column); });
  for_own_columns<COLUMNS>(columns, [&](int column) {
    row[column + lane_id()] = narrow<T>(totals[column / 32] * inverse_scale * factor);
  });
}

extern "C" __global__ void __launch_bounds__(32 * WARPS)
    finish_sums(const __grid_constant__ BackwardParams g) {
  const AttentionParams& p = g.attention;
  for_each_work(g, [&](const KeyWork& work) {
    for_own_keys(g, work, [&](int row, i64 index) {
      auto start = [&](const Strided& array) { return array.at<T>(work.sequence, row, work.kv_head); };
      finish<DIM>(g.fixed, index, D_K, g.scale, start(g.d_k), p.key_columns());
      finish<VALUE_DIM>(g.fixed, index, D_V, 1, start(g.d_v), p.value_columns());
    });
  });
}
