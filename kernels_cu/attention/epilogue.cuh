// Writes finished rows: the sink, NaN for bad indices, the output and the log-sum-exp.
#include "attention/softmax.cuh"
#include "attention/work.cuh"
#include "common/state.cuh"

// A sink is one more key, with no value. Returns what the row's output must be multiplied by.
DEVICE float join_sink(const AttentionParams& p, const Row& row, float& lse) {
  if (!p.sinks) return 1;
  MergedState<float, 1> state;
  state.absorb(lse, {1});
  state.absorb(p.sinks(0, row.head), {0});
  lse = state.finish();
  return state.values[0];
}

template <int N>
DEVICE void store_columns(const AttentionParams& p, T* row, int column, const Vector<T, N>& values) {
  if constexpr (VECTORS) {
    if (column < p.value_dim) *reinterpret_cast<Vector<T, N>*>(row + column) = values;
  } else {
    UNROLL for (int i = 0; i < N; i++) {
      if (column + i < p.value_dim) row[(column + i) * p.out.strides[3]] = values.items[i];
    }
  }
}

// Lane i of a row's four gets everyone's x[i], which turns four scattered pairs into 16 consecutive bytes.
DEVICE void transpose_across_row(u32 (&x)[4]) {
  UNROLL for (int bit = 1; bit < 4; bit *= 2) {
    const bool upper = lane_id() & bit;
    UNROLL for (int i = 0; i < 4; i++) {
      if (i & bit) continue;
      const u32 received = __shfl_xor_sync(ALL_LANES, upper ? x[i] : x[i + bit], bit);
      x[i] = upper ? received : x[i], x[i + bit] = upper ? x[i + bit] : received;
    }
  }
}

// Stores a warp's 16 rows of a tile, from `first_row`.
DEVICE void store_rows(const AttentionParams& p, const Work& work, int first_row, Accumulator<VALUE_DIM>& sums,
                       const RowTotals& totals) {
  const bool bad = work.bad >> (LISTS > 1 ? first_row / SPARSE_BLOCK : 0) & 1;
  UNROLL for (int half = 0; half < 2; half++) {
    const Row row(p, work, first_row + sums.row(half));
    float lse = totals.lse[half];
    float factor = totals.inverse_sum[half] * join_sink(p, row, lse);
    if (bad) lse = factor = NOT_A_NUMBER;
    if (p.lse && row.exists && lane_id() % 4 == 0) *row.in<float>(p.lse, work) = lse;

    T* out = row.in<T>(p.out, work);
    UNROLL for (int first = 0; first < VALUE_DIM; first += 4 * CHUNK) {
      alignas(16) u32 pairs[4] = {};
      UNROLL for (int i = 0; i < 4 && first + i * CHUNK < VALUE_DIM; i++) {
        const int at = first / 4 + 2 * i;
        pairs[i] = narrow_pair<T>(sums.at(half, at) * factor, sums.at(half, at + 1) * factor);
      }
      transpose_across_row(pairs);
      if (row.exists) store_columns(p, out, first + lane_id() % 4 * CHUNK, reinterpret_cast<Vector<T, CHUNK>&>(pairs));
    }
  }
}
