// The parts of the functions that need no score, for a warp's 16 rows and N columns at once. A kernel works
// them out while its product is in flight, which also hides their loads.
#include "attention/shared/rules.cuh"
#include "common/mma.cuh"

// A bit for each of a thread's columns.
template <int N>
using ColumnBits = Choose<(N > 128), u64, u32>;

// The thread's pairs at which the mask function uses a bad index. `pair_at(half, i)` gives each pair.
template <int N>
struct BadPairs {
  ColumnBits<N> bits[2] = {};
  bool any = false;  // in the warp

  template <class PairAt>
  DEVICE void find(const AttentionParams& p, PairAt pair_at) {
    if (MASK_MOD_READS == READS_NOTHING) return;
    // Where each index follows from one side, it is enough that some lane tries each row and each column.
    constexpr bool SAMPLES = MASK_MOD_READS == READS_BY_SIDE;
    UNROLL
    for (int n = 0; n < (SAMPLES ? max(ceil_div(N, 32), 2) : N / 2); n++) {
      const Visibility own =
          mask_mod(p, pair_at(n % 2, SAMPLES ? min(lane_id() / 4 + 8 * n, N / 4 - 1) : n / 2));
      // The second term is never true, but keeps the loads, which bring the tile's entries into L1 early.
      any |= own.bad | (SAMPLES && own.visible & (p.dim < 0));
    }
    any = __any_sync(ALL_LANES, any);
    NO_UNROLL
    for (int i = 0; i < N / 4 && any; i++) {
      UNROLL
      for (int half = 0; half < 2; half++)
        bits[half] |= ColumnBits<N>(mask_mod(p, pair_at(half, i)).bad) << i;
    }
  }
};

// The score function's distance term, such as ALiBi's penalty or an entry of a table of relative positions.
// With DIAGONALS, the rows and the columns are consecutive positions of one head. Each diagonal's term is
// then computed by one lane, which takes a tenth of the work.
template <int N, bool DIAGONALS>
class DistanceTerms {
  static constexpr bool SHARED = DIAGONALS && DISTANCE_TERM;
  static constexpr int BLOCKS = N / 8 + 1;  // diagonals of 8 x 8 blocks
  Real windows[ceil_div(BLOCKS, 3)];        // the warp's 32 values in each serve three of those
  Real terms[2 * BLOCKS];

 public:
  // `pair_at(column)` is the pair in the warp's last row. The column may be past the tile.
  template <class PairAt>
  DEVICE void evaluate(const AttentionParams& p, PairAt pair_at) {
    UNROLL
    for (int n = 0; 3 * n < BLOCKS && SHARED; n++) windows[n] = distance_term(p, pair_at(24 * n + lane_id()));
  }

  // Comes between evaluate() and at().
  DEVICE void distribute() {
    const int first = 7 + Accumulator<N>::first_column() - Accumulator<N>::row(0);
    UNROLL
    for (int i = 0; i < 2 * BLOCKS && SHARED; i++)
      terms[i] = __shfl_sync(ALL_LANES, windows[i / 6], first + i / 2 % 3 * 8 + i % 2);
  }

  DEVICE Real at(const AttentionParams& p, Pair pair, int half, int i) const {
    return SHARED ? terms[i + 2 - 2 * half] : distance_term(p, pair);
  }
};
