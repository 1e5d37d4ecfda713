// Writes finished rows: the sink, NaN for bad indices, the output and the log-sum-exp.
#include "attention/softmax.cuh"
#include "attention/work.cuh"
#include "common/state.cuh"

// What a row's weighted sums must be multiplied by, sinks aside.
DEVICE float inverse(RowTotal total) { return total.sum == 0 ? 0 : reciprocal(total.sum); }

// The same with the sink, which is one more key with no value. Also stores the row's lse, if `stores`.
DEVICE float finish_row(const AttentionParams& p, const Work& work, const Row& row, RowTotal total,
                        bool stores) {
  float lse = fmaf(total.top, p.unit, __logf(total.sum)), factor = inverse(total);
  if (p.sinks && work.sequence >= 0) {
    MergedState<float, 1> state;
    state.absorb(lse, {factor});
    state.absorb(p.sinks(0, row.head), {0});
    lse = state.finish(), factor = state.values[0];
  }
  if (p.lse && row.exists && stores) *row.in<float>(p.lse, work) = lse;
  return factor;
}

template <int N>
DEVICE void store_columns(const AttentionParams& p, T* row, int column, const Vector<T, N>& values) {
  if constexpr (VECTORS) {
    using Bits = Choose<N == 8, uint4, Choose<N == 4, uint2, u32>>;
    // The intrinsic says that this is global memory, which a shuffled pointer no longer shows.
    if (column < p.value_columns())
      __stwb(reinterpret_cast<Bits*>(row + column), reinterpret_cast<const Bits&>(values));
  } else {
    UNROLL
    for (int i = 0; i < N; i++) {
      if (column + i < p.value_dim) row[(column + i) * p.out.strides[3]] = values.items[i];
    }
  }
}

using Sums = Accumulator<VALUE_DIM>;

// Where a warp turns a panel of its rows from the accumulator's layout into whole 16-byte chunks.
using Staging = Tile<16, PANEL>;

// Finishes a warp's 16 rows of a tile. All that branches is done on construction, before the sums are needed,
// so that the compiler can weave the stores into other work. Without room for staging, they are slower.
template <bool STAGED>
class Epilogue {
  float factors[2];
  T* rows[2];  // if staged, the first is row lane % 16 and the other unused; null if they do not exist

 public:
  DEVICE Epilogue(const AttentionParams& p, const Work& work, int first_row, const Softmax& softmax) {
    RowTotal totals[2] = {softmax.total(0), softmax.total(1)};
    const bool bad = work.bad >> (LISTS > 1 ? first_row / SPARSE_BLOCK : 0) & 1;
    UNROLL
    for (int half = 0; half < 2; half++) {
      if (bad) totals[half].sum = NOT_A_NUMBER;
      factors[half] = inverse(totals[half]);
      const Row row(p, work, first_row + (STAGED ? lane_id() % 16 : Sums::row(half)));
      T* const address = row.in<T>(p.out, work);
      rows[half] = row.exists ? address : nullptr;
    }
    if (!p.lse && !p.sinks) return;
    UNROLL
    for (int half = 0; half < 2; half++) {
      const Row row(p, work, first_row + Sums::row(half));
      factors[half] = finish_row(p, work, row, totals[half], lane_id() % 4 == 0);
    }
  }

  DEVICE void store(const AttentionParams& p, Sums& sums, Staging* staging) const {
    UNROLL
    for (int half = 0; half < 2; half++) {
      UNROLL
      for (int i = 0; i < sums.PER_ROW; i++) sums.at(half, i) *= factors[half];
    }
    LeftOperand<VALUE_DIM> values;
    values.narrow_from<T>(sums);
    if constexpr (STAGED) {
      store_staged(p, values, *staging);
    } else {
      store_directly(p, values);
    }
  }

 private:
  DEVICE void store_staged(const AttentionParams& p, const LeftOperand<VALUE_DIM>& values,
                           Staging& staging) const {
    const int chunk = lane_id() % 8;
    T* targets[4];
    UNROLL
    for (int i = 0; i < 4; i++) targets[i] = from_lane(rows[0], 4 * i + lane_id() / 8);

    UNROLL
    for (int first = 0; first < VALUE_DIM; first += PANEL) {
      UNROLL
      for (int step = 0; step < 4 && first + 16 * step < VALUE_DIM; step++) {
        store_block(staging, step, values.blocks[first / 16 + step]);
      }
      __syncwarp();
      uint4 chunks[4];
      UNROLL
      for (int i = 0; i < 4; i++) {
        chunks[i] = reinterpret_cast<const uint4&>(staging.bytes[swizzled(4 * i + lane_id() / 8, chunk)]);
      }
      __syncwarp();
      UNROLL
      for (int i = 0; i < 4; i++) {
        const auto& values = reinterpret_cast<const Vector<T, CHUNK>&>(chunks[i]);
        if (targets[i]) store_columns(p, targets[i], first + chunk * CHUNK, values);
      }
    }
  }

  DEVICE void store_directly(const AttentionParams& p, const LeftOperand<VALUE_DIM>& values) const {
    UNROLL
    for (int half = 0; half < 2; half++) {
      if (!rows[half]) continue;
      UNROLL
      for (int i = 0; i < VALUE_DIM / 8; i++) {
        const u32 pair = values.blocks[i / 2].quarters[i % 2 * 2 + half];
        store_columns(p, rows[half], 8 * i + Sums::first_column(),
                      reinterpret_cast<const Vector<T, 2>&>(pair));
      }
    }
  }
};
