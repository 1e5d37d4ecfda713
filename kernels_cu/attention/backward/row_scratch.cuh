// What a backward pass keeps for each query row.
#include "common/numeric.cuh"

using T = ELEMENT;
using Real = SumType<T>;
constexpr int SUM_DIM = (DIM + 31) / 32 * 32;

// The mma.sync kernels add to eight columns of four alternate rows at once. So their sums are interleaved, to
// put those values side by side.
DEVICE u64 interleaved_offset(u64 row, u32 column, int columns) {
  return row / 8 * 8 * columns + (column / 8 * 64 + u32(row) % 2 * 32 + u32(row) % 8 / 2 * 8 + column % 8);
}

// Of arrays with the axes (sequence, head, row).
struct RowOrder {
  i64 sequence_rows;  // 0 if the rows are packed
  int head_rows;

  DEVICE i64 index(int sequence, int head, int row) const {
    return sequence * sequence_rows + i64(head) * head_rows + row;
  }
};

// What scores.cuh needs to know of a query. RowScratch says what each term is.
struct RowTerm {
  Real shift, remainder, delta;

  static DEVICE RowTerm of(Real lse, Real lse_remainder, Real delta, Real shift_per_lse) {
    return {lse == -INF ? INF : lse * shift_per_lse, lse_remainder * Real(-LOG2_E), lse == -INF ? 0 : delta};
  }
};

struct RowScratch {
  void* shifts;      // the lse as scores.cuh wants it; +inf if the row has no key
  void* remainders;  // if REMAINDER: the lse's rounding error, times -log2(e)
  void* deltas;      // FlashAttention's D: rowsum(dO * O) - d_lse
  void* sums;       // the dQ accumulator: SUM_DIM columns of dQ / scale, by sum_column() or interleaved_sum()
  int* semaphores;  // for deterministic sums: at a query tile's first row, the key tile that adds next
  RowOrder order;

  DEVICE Real* shift(i64 index) const { return static_cast<Real*>(shifts) + index; }
  DEVICE Real* remainder(i64 index) const { return static_cast<Real*>(remainders) + index; }
  DEVICE Real* delta(i64 index) const { return static_cast<Real*>(deltas) + index; }
  DEVICE Real* sum_row(i64 index) const { return static_cast<Real*>(sums) + index * SUM_DIM; }
  DEVICE Real* interleaved_sum(i64 index, int column) const {
    return sum_row(0) + interleaved_offset(index, column, SUM_DIM);
  }
};

// Where a row of sums keeps a column. Runs of eight move with the row's index, so that a copy of some rows in
// shared memory is free of bank conflicts.
DEVICE int sum_column(int index, int column) { return column ^ (index & 3) * 8; }
