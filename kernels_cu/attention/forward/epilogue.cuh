// Writes finished rows: the sink, NaN for bad indices, the output and the log-sum-exp.
#include "attention/forward/online_softmax.cuh"
#include "attention/shared/work.cuh"
#include "common/staging.cuh"
#include "common/state.cuh"

// What a row's weighted sums must be multiplied by, sinks and scales aside.
DEVICE Real inverse(RowStats stats) { return stats.sum == 0 ? 0 : reciprocal(stats.sum); }

// The same factor, with sinks and scales. A sink is one more key, with no value. Also stores the row's lse,
// if `stores`.
DEVICE Real finish_row(const AttentionParams& p, const Work& work, const Row& row, RowStats stats,
                       bool stores) {
  // Huge scores would round the sum away, so where they may occur the lse counts from `origin` until it is
  // stored.
  constexpr bool MAY_BE_HUGE = BIASED || SCORE_MOD;
  Real origin = stats.row_max, lse = sizeof(T) == 2 ? __logf(stats.sum) : log(stats.sum);
  if (!MAY_BE_HUGE) lse = fma(stats.row_max, Real(p.softmax_scale), lse);
  Real factor = inverse(stats);
  if (p.sinks && work.sequence >= 0) {
    auto sink = [&] { return p.sinks.at<Real>(work.sequence, row.head); };
    if (MAY_BE_HUGE) origin = fmax(origin, sink()), lse += stats.row_max - origin;
    MergedState<Real, 1> state;
    state.absorb(lse, {factor});
    state.absorb(MAY_BE_HUGE ? sink() - origin : sink(), {0});
    lse = state.finish(), factor = state.values[0];
  }
  if (SCALED && p.v_scales && work.sequence >= 0) factor *= p.v_scales.at<Real>(work.sequence, work.kv_head);
  if (p.lse && row.exists && stores) *row.in<Real>(p.lse, work) = MAY_BE_HUGE ? origin + lse : lse;
  if (MAY_BE_HUGE && p.lse_remainder && row.exists && stores)
    *row.in<Real>(p.lse_remainder, work) = lse == -INF ? 0 : origin - (origin + lse) + lse;
  return SCALED || DROPOUT ? factor * p.value_scale : factor;
}

template <int N>
DEVICE void store_columns(const AttentionParams& p, T* row, int column, const Vector<T, N>& values) {
  if constexpr (VECTORS) {
    constexpr int BYTES = sizeof(values) < PIECE_BYTES ? sizeof(values) : PIECE_BYTES;
    using Bits = Choose<BYTES == 16, uint4, Choose<BYTES == 8, uint2, u32>>;
    UNROLL
    for (int i = 0; i < N; i += sizeof(Bits) / sizeof(T)) {
      // The intrinsic says that this is global memory, which a shuffled pointer no longer shows.
      if (column + i < p.value_columns())
        __stwb(reinterpret_cast<Bits*>(row + column + i), reinterpret_cast<const Bits&>(values.items[i]));
    }
  } else {
    UNROLL
    for (int i = 0; i < N; i++) {
      if (column + i < p.value_dim) row[(column + i) * p.out.strides[3]] = values.items[i];
    }
  }
}

// Finishes a warp's 16 rows of a tile. The constructor does everything that branches, before the sums are
// needed, so that the compiler can interleave the stores with other work. STAGED passes the output through
// shared memory, which is faster.
template <bool STAGED>
class Epilogue {
  Real factors[2];
  T* rows[2];  // if staged, the first is row lane % 16 and the other unused; null if they do not exist

 public:
  Epilogue() = default;
  template <class Softmax>
  DEVICE Epilogue(const AttentionParams& p, const Work& work, int first_row, const Softmax& softmax) {
    RowStats row_stats[2] = {softmax.stats(0), softmax.stats(1)};
    const bool bad = work.bad >> (LISTS > 1 ? first_row / SPARSE_BLOCK : 0) & 1;
    UNROLL
    for (int half = 0; half < 2; half++) {
      if (bad) row_stats[half].sum = NOT_A_NUMBER;
      factors[half] = inverse(row_stats[half]);
      const Row row(p, work, first_row + (STAGED ? lane_id() % 16 : Accumulator<8>::row(half)));
      T* const address = row.in<T>(p.out, work);
      rows[half] = row.exists ? address : nullptr;
    }
    if (!p.lse && !p.sinks && !SCALED && !DROPOUT) return;
    const int half = lane_id() % 2;  // of the four lanes that hold two rows, each finishes one
    const Row row(p, work, first_row + Accumulator<8>::row(half));
    const Real factor = finish_row(p, work, row, half ? row_stats[1] : row_stats[0], lane_id() % 4 < 2);
    factors[0] = __shfl_sync(ALL_LANES, factor, 0, 2), factors[1] = __shfl_sync(ALL_LANES, factor, 1, 2);
  }

  // Where one warp has the softmax and another the sums, the first hands its factors to the second.
  DEVICE Vector<Real, 2> handed_factors() const { return {factors[0], factors[1]}; }
  DEVICE Epilogue(const AttentionParams& p, const Work& work, int first_row, Vector<Real, 2> handed)
      : factors{handed[0], handed[1]} {
    static_assert(STAGED);
    const Row row(p, work, first_row + lane_id() % 16);
    rows[0] = row.exists ? row.in<T>(p.out, work) : nullptr;
  }

  // Only 16-bit values are staged.
  template <int N>
  DEVICE void store(const AttentionParams& p, Accumulator<N, Real>& sums, Staging* staging,
                    int first_column = 0) const {
    UNROLL
    for (int half = 0; half < 2; half++) {
      UNROLL
      for (int i = 0; i < sums.PER_ROW; i++) sums.at(half, i) *= factors[half];
    }
    if constexpr (STAGED) {
      store_staged(p, sums, *staging, first_column);
    } else {
      store_directly(p, sums, first_column);
      __syncwarp();  // or the assembler keeps nothing of the caller's loop in uniform registers
    }
  }

 private:
  template <int N>
  DEVICE void store_staged(const AttentionParams& p, const Accumulator<N>& sums, Staging& staging,
                           int first_column) const {
    LeftOperand<N> values;
    values.template narrow_from<T>(sums);
    T* targets[4];
    UNROLL
    for (int i = 0; i < 4; i++) targets[i] = from_lane(rows[0], 4 * i + lane_id() / 8);
    store_in_chunks(values, staging, [&](int i, int column, const uint4& chunk) {
      if (targets[i])
        store_columns(p, targets[i], first_column + column, reinterpret_cast<const Vector<T, CHUNK>&>(chunk));
    });
  }

  template <int N>
  DEVICE void store_directly(const AttentionParams& p, Accumulator<N, Real>& sums, int first_column) const {
    UNROLL
    for (int half = 0; half < 2; half++) {
      if (!rows[half]) continue;
      UNROLL
      for (int i = 0; i < sums.PER_ROW; i += 2) {
        store_columns(p, rows[half], first_column + sums.first_column() + sums.column_step(i),
                      Vector<T, 2>::narrowed({sums.at(half, i), sums.at(half, i + 1)}));
      }
    }
  }
};
