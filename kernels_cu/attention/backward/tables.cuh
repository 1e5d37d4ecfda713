// The gradients of tables: the learned arrays that a score function reads, and the bias.
//
// Many pairs of a tile usually read the same entry of a table. Where its indices show which, a warp sums
// their terms in registers before it adds them to memory.
//
// The generated LEARNED_TABLES defines `Tables`, a TableSums of one struct for each read. That has:
//   VARIES                          what the entry that is read depends on, besides the sequence and the head
//   term(p, score, pair, gradient)  what a pair adds to the entry, given the gradient of its final score
//   sum(p, score, pair)             where the entry's gradient is summed; null for a bad index
#include "attention/backward/exact_sums.cuh"
#include "attention/shared/rules.cuh"
#include "common/mma.cuh"
#include "common/reduce.cuh"

enum class Varies { BY_KEY, BY_QUERY, BY_DISTANCE, BY_PAIR };

DEVICE void add_atomically(float* to, float x) {
  asm volatile("red.global.add.f32 [%0], %1;" ::"l"(to), "f"(x));
}
DEVICE void add_atomically(double* to, double x) {
  asm volatile("red.global.add.f64 [%0], %1;" ::"l"(to), "d"(x));
}
DEVICE void add_atomically(ExactSum<Real>* to, Real x) { to->add(x); }

// Sums each of `values` over the eight lanes that hold the same columns. Afterwards a lane's values[n] is the
// total of value 8 n + lane / 4. Each round halves what is left to exchange.
template <int COUNT>
DEVICE void sum_over_rows(Real (&values)[COUNT]) {
  UNROLL
  for (int bit = 1; bit < 8; bit *= 2) {
    const bool odd = lane_id() / 4 & bit;
    UNROLL
    for (int n = 0; n < COUNT / 2 / bit; n++) {
      const Real kept = odd ? values[2 * n + 1] : values[2 * n],
                 sent = odd ? values[2 * n] : values[2 * n + 1];
      values[n] = kept + __shfl_xor_sync(ALL_LANES, sent, 4 * bit);
    }
  }
}

// What a warp's 16 keys and N queries add to one table. `pair_at(half, column)` gives a thread's key `half`
// with the query in that column of the tile.
template <class Table, int N>
class TableSum {
  using Layout = Accumulator<N>;
  // Listed keys are not consecutive, so the diagonals of their tile mean nothing.
  static constexpr Varies VARIES =
      SOURCE == SPARSE && Table::VARIES == Varies::BY_DISTANCE ? Varies::BY_PAIR : Table::VARIES;
  static constexpr int COUNT = VARIES == Varies::BY_QUERY      ? N / 4
                               : VARIES == Varies::BY_DISTANCE ? N / 4 + 4
                                                               : 2;
  Real sums[ceil_div(COUNT, 8) * 8] = {};

 public:
  DEVICE void add(const AttentionParams& p, int half, int i, Real score, Pair at, Real gradient) {
    const Real term = Table::term(p, score, at, gradient);
    if (VARIES == Varies::BY_KEY) sums[half] += term;
    if (VARIES == Varies::BY_QUERY) sums[i] += term;
    if (VARIES == Varies::BY_DISTANCE) sums[i + 2 - 2 * half] += term;  // eight down and eight along
    if (VARIES == Varies::BY_PAIR) {
      auto* const sum = Table::sum(p, score, at);
      if (sum && term != 0) add_atomically(sum, term);
    }
  }

  template <class PairAt>
  DEVICE void finish(const AttentionParams& p, PairAt pair_at) {
    const int row = Layout::row(0);
    if constexpr (VARIES == Varies::BY_KEY) {
      UNROLL
      for (int half = 0; half < 2; half++) {
        const Real total = sum_over_lanes(sums[half], 4);
        add_to_entry(p, pair_at(half, 0), lane_id() % 4 ? 0 : total);
      }
    } else if constexpr (VARIES != Varies::BY_PAIR) {
      if constexpr (VARIES == Varies::BY_DISTANCE) line_up_diagonals();
      sum_over_rows(sums);
      UNROLL
      for (int n = 0; 8 * n < COUNT; n++) {
        const int column = Layout::first_column() + Layout::column_step(8 * n + row);
        add_to_entry(p, pair_at(0, VARIES == Varies::BY_DISTANCE ? column - 16 + row : column), sums[n]);
      }
    }
  }

 private:
  // Moves the sums along their rows, so that a lane's i-th is on the same diagonal in all eight rows: the one
  // that meets the warp's first key in the lane's i-th column, less 16.
  DEVICE void line_up_diagonals() {
    const int row = Layout::row(0), first = Layout::first_column();
    UNROLL
    for (int i = COUNT - 1; i >= 0; i--) sums[i] = first + i % 2 < row ? sums[i] : i >= 2 ? sums[i - 2] : 0;
    UNROLL
    for (int i = 0; i < COUNT; i += 2) {
      const Real even = sums[i], odd = sums[i + 1];
      sums[i] = __shfl_sync(ALL_LANES, row % 2 ? odd : even, (first + row) / 2, 4);
      sums[i + 1] = __shfl_sync(ALL_LANES, row % 2 ? even : odd, (first + 1 + row) / 2, 4);
    }
  }

  // Additions to one address take turns, so a warp whose lanes all have the same entry makes only one.
  static DEVICE void add_to_entry(const AttentionParams& p, Pair at, Real x) {
    auto* const sum = Table::sum(p, 0, at);
    if (__all_sync(ALL_LANES, sum == from_lane(sum, 0))) {
      const Real total = sum_over_lanes(x, 32);
      x = lane_id() ? 0 : total;
    }
    if (sum && x != 0) add_atomically(sum, x);
  }
};

template <int N, class... Each>
struct TableSums : TableSum<Each, N>... {
  template <class... Arguments>
  DEVICE void add(const Arguments&... arguments) {
    (TableSum<Each, N>::add(arguments...), ...);
  }
  template <class... Arguments>
  DEVICE void finish(const Arguments&... arguments) {
    (TableSum<Each, N>::finish(arguments...), ...);
  }
};

LEARNED_TABLES
