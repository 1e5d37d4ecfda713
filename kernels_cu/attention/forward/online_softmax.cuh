// The online softmax of a warp's 16 rows.
#include "attention/shared/score_units.cuh"
#include "common/mma.cuh"

// Weights and their sums are 2 to this power too large, so that small ones stay in float8's range.
constexpr int WEIGHT_EXPONENT = EIGHT_BITS ? 6 : 0;

// What the sums over earlier keys must be multiplied by when the row max rises.
struct Rescale {
  Real factors[2];
  bool needed;  // by any row of the warp

  template <int N>
  DEVICE void apply(Accumulator<N, Real>& sums) const {
    if (__builtin_expect(!needed, true)) return;
    UNROLL
    for (int half = 0; half < 2; half++) {
      UNROLL
      for (int i = 0; i < sums.PER_ROW; i++) sums.at(half, i) *= factors[half];
    }
  }
};

// The sum of a row's weights, which are relative to `row_max`.
struct alignas(2 * sizeof(Real)) RowStats {
  Real row_max, sum;
};

// Reduces over the four lanes that hold one row.
template <class Combine>
DEVICE Real across_row(Real x, Combine combine) {
  x = combine(x, __shfl_xor_sync(ALL_LANES, x, 1));
  return combine(x, __shfl_xor_sync(ALL_LANES, x, 2));
}

class OnlineSoftmax {
  // Conditional rescaling: `row_max` is updated only once the true maximum is this many powers of two ahead
  // of it. Most tiles then need no rescaling, while a score that dominates its row still gets the exact
  // weight 1. In float8 no weight may pass 448, which is 2^8.807.
  static constexpr Real RESCALE_THRESHOLD = EIGHT_BITS ? 8.8f - WEIGHT_EXPONENT : 5;
  // Past this exponent, the rounding of row_max * scale would show in the weights, so `row_max` is subtracted
  // before scaling. In float32 and float64 the rounding would always show.
  static constexpr Real LARGE = 1024;
  static constexpr bool ALWAYS_SUBTRACTS = sizeof(T) > 2;
  // Finite, so that a row with nothing visible yet never forms inf - inf.
  static constexpr Real LOWEST = SAME<Real, double> ? -1.7976931348623157e308 : -3.4028234663852886e38;

  Real row_max[2] = {LOWEST, LOWEST}, sum[2] = {};
  // What the maxima of the warp's rows are like. If a row's limit() is negative, max_if_positive() is not
  // enough to compare with it. A LARGE maximum must also be subtracted first.
  enum MaxKind { ORDINARY, WITH_NEGATIVE_LIMIT, WITH_LARGE } max_kind = WITH_LARGE;

 public:
  // Turns scores into weights. A row's weights depend on that row alone, whichever branch the warp takes.
  template <int N>
  DEVICE Rescale absorb(const AttentionParams& p, Accumulator<N, Real>& s, ScoreUnits units = {}) {
    Real tile_max[2] = {units.score(max_if_positive(s, 0), 0), units.score(max_if_positive(s, 1), 1)};
    Real shift[2] = {row_max[0] * p.softmax_scale_log2, row_max[1] * p.softmax_scale_log2};
    auto rises = [&] { return (tile_max[0] > limit(p, 0)) | (tile_max[1] > limit(p, 1)); };
    Rescale rescale = {{1, 1}, bool(__any_sync(ALL_LANES, (max_kind != ORDINARY) | rises()))};
    if (__builtin_expect(rescale.needed, false)) {
      if (__any_sync(ALL_LANES, max_kind != ORDINARY)) {
        if (!QUANTISED)
          tile_max[0] = units.score(exact_max(s, 0), 0), tile_max[1] = units.score(exact_max(s, 1), 1);
        rescale.needed = __any_sync(ALL_LANES, (max_kind == WITH_LARGE) | rises());
      }
      if (rescale.needed) update_row_max(p, s, units, tile_max, rescale, shift);
    }
    exponentiate(p, s, units, shift);
    return rescale;
  }

  // Starts afresh with `s`, to the same bits as a new softmax would absorb it.
  template <int N>
  DEVICE void restart(const AttentionParams& p, Accumulator<N, Real>& s, ScoreUnits units = {}) {
    *this = OnlineSoftmax();
    Rescale unused;
    Real shift[2];
    auto highest = [&](int half) {
      return units.score(QUANTISED ? max_if_positive(s, half) : exact_max(s, half), half);
    };
    update_row_max(p, s, units, {highest(0), highest(1)}, unused, shift);
    sum[0] = sum[1] = 0;  // the compiler cannot tell that rescaling leaves them so
    exponentiate(p, s, units, shift);
  }

  // Stops the compiler from putting off the sums past this point.
  DEVICE void pin_sums() {
    asm volatile(""
                 : "+f"(reinterpret_cast<float&>(sum[0])), "+f"(reinterpret_cast<float&>(sum[1]))::"memory");
  }

  DEVICE RowStats stats(int half) const {
    return {row_max[half], across_row(sum[half], [](Real a, Real b) { return a + b; })};
  }

 protected:
  // For stats() alone: no more can be absorbed after this.
  DEVICE void set_stats(int half, RowStats stats) {
    row_max[half] = stats.row_max, sum[half] = lane_id() % 4 ? 0 : stats.sum;
  }

 private:
  template <int N>
  DEVICE void exponentiate(const AttentionParams& p, Accumulator<N, Real>& s, ScoreUnits units,
                           const Real (&shift)[2]) {
    Real slopes[2], offsets[2];
    UNROLL
    for (int half = 0; half < 2; half++) {
      slopes[half] = p.softmax_scale_log2, offsets[half] = -shift[half];
      if (EIGHT_BITS)
        slopes[half] = fma(slopes[half], Real(units.factors[half]), Real(units.TINY)),
        offsets[half] += WEIGHT_EXPONENT;
      if (QUANTISED) offsets[half] -= ROUNDER * slopes[half];
    }
    UNROLL
    for (int i = 0; i < N / 2; i++) {
      const int half = i / 2 % 2;
      const Real x = units.as_real(s.values[i]);
      s.values[i] = pow2(ALWAYS_SUBTRACTS ? (x - row_max[half]) * p.softmax_scale_log2
                                          : fma(x, slopes[half], offsets[half]));
      sum[half] += s.values[i];
    }
  }

  DEVICE Real limit(const AttentionParams& p, int half) const {
    return fma(RESCALE_THRESHOLD, Real(p.inverse_scale_log2), row_max[half]);
  }

  // The highest of a thread's scores in a row, or if all are negative, any of them. That is the maximum of
  // their bits as integers, which Hopper takes three at a time. For integer products it is exact.
  template <int N>
  static DEVICE Real max_if_positive(Accumulator<N, Real>& s, int half) {
    auto bits = [&](int i) { return __float_as_int(s.at(half, i)); };
    int maxima[2] = {bits(0), bits(1)};  // two chains hide the instruction's latency
    UNROLL
    for (int i = 2; i < s.PER_ROW; i += 2) {
      maxima[i / 2 % 2] = max(maxima[i / 2 % 2], max(bits(i), bits(i + 1)));
    }
    return SAME<Real, double> ? exact_max(s, half) : __int_as_float(max(maxima[0], maxima[1]));
  }

  template <int N>
  static DEVICE Real exact_max(Accumulator<N, Real>& s, int half) {
    Real maxima[2] = {s.at(half, 0), s.at(half, 1)};
    UNROLL
    for (int i = 2; i < s.PER_ROW; i++) maxima[i % 2] = fmax(maxima[i % 2], s.at(half, i));
    return fmax(maxima[0], maxima[1]);
  }

  template <int N>
  DEVICE void update_row_max(const AttentionParams& p, Accumulator<N, Real>& s, ScoreUnits& units,
                             const Real (&own_max)[2], Rescale& rescale, Real (&shift)[2]) {
    UNROLL
    for (int half = 0; half < 2; half++) {
      const Real tile_max = across_row(own_max[half], [](Real a, Real b) { return fmax(a, b); });
      const Real next = tile_max > limit(p, half) ? tile_max : row_max[half];
      rescale.factors[half] = pow2((row_max[half] - next) * p.softmax_scale_log2);
      sum[half] *= rescale.factors[half];
      row_max[half] = next, shift[half] = next * p.softmax_scale_log2;
    }
    const bool large =
        !ALWAYS_SUBTRACTS && __any_sync(ALL_LANES, fmax(fabs(shift[0]), fabs(shift[1])) > LARGE);
    const bool negative = !QUANTISED && __any_sync(ALL_LANES, fmin(limit(p, 0), limit(p, 1)) < 0);
    max_kind = large ? WITH_LARGE : negative ? WITH_NEGATIVE_LIMIT : ORDINARY;
    if (large) subtract_large(p, s, units, shift);
  }

  template <int N>
  DEVICE void subtract_large(const AttentionParams& p, Accumulator<N, Real>& s, ScoreUnits& units,
                             Real (&shift)[2]) const {
    UNROLL
    for (int half = 0; half < 2; half++) {
      const bool large = QUANTISED || fabs(shift[half]) > LARGE;
      const Real subtracted = large ? row_max[half] : 0;
      UNROLL
      for (int i = 0; i < s.PER_ROW; i++)
        s.at(half, i) = units.from_score(p, units.score(s.at(half, i), half) - subtracted);
      if (EIGHT_BITS) units.factors[half] = units.rebased_factor(p, half);
      shift[half] = large ? 0 : shift[half];
    }
  }
};
