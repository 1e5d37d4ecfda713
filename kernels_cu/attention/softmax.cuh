// The running softmax of a warp's 16 rows.
#include "attention/params.cuh"
#include "common/mma.cuh"

// What the sums over earlier keys must be multiplied by.
struct Shrink {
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

// The sum of a row's weights, which are relative to the score `top`.
struct alignas(2 * sizeof(Real)) RowTotal {
  Real top, sum;
};

// The four lanes that hold one row.
template <class Combine>
DEVICE Real across_row(Real x, Combine combine) {
  x = combine(x, __shfl_xor_sync(ALL_LANES, x, 1));
  return combine(x, __shfl_xor_sync(ALL_LANES, x, 2));
}

class Softmax {
  // Weights are relative to `top`, which follows a row's maximum only once that is this many powers of two
  // ahead. Most tiles then need no rescaling, while a score that dominates its row still gets the exact
  // weight 1.
  static constexpr Real SLACK = 5;
  // Past this exponent, rounding top * unit would show in the weights, so `top` is subtracted first. In
  // float32 and float64 it would always show.
  static constexpr Real LARGE = 1024;
  static constexpr bool ALWAYS_SUBTRACTS = sizeof(T) > 2;
  // Finite, so that a row with nothing visible yet never forms inf - inf.
  static constexpr Real LOWEST = SAME<Real, double> ? -1.7976931348623157e308 : -3.4028234663852886e38;

  Real top[2] = {LOWEST, LOWEST}, sum[2] = {};
  // What the tops of the warp's rows are like. Each kind needs more care than the one before.
  enum Tops { ORDINARY, WITH_NEGATIVE_LIMIT, WITH_LARGE } tops = WITH_LARGE;

 public:
  // Turns scores into weights. A row's weights depend on that row alone, whichever branch the warp takes.
  template <int N>
  DEVICE Shrink absorb(const AttentionParams& p, Accumulator<N, Real>& s) {
    Real peak[2] = {positive_peak(s, 0), positive_peak(s, 1)};
    Real shift[2] = {top[0] * p.log2_unit, top[1] * p.log2_unit};
    auto rises = [&] { return (peak[0] > limit(p, 0)) | (peak[1] > limit(p, 1)); };
    Shrink shrink = {{1, 1}, bool(__any_sync(ALL_LANES, (tops != ORDINARY) | rises()))};
    if (__builtin_expect(shrink.needed, false)) {
      if (__any_sync(ALL_LANES, tops != ORDINARY)) {
        peak[0] = exact_peak(s, 0), peak[1] = exact_peak(s, 1);
        shrink.needed = __any_sync(ALL_LANES, (tops == WITH_LARGE) | rises());
      }
      if (shrink.needed) raise_tops(p, s, peak, shrink, shift);
    }
    exponentiate(p, s, shift);
    return shrink;
  }

  // Starts afresh with `s`, to the same bits as a new softmax would absorb it.
  template <int N>
  DEVICE void restart(const AttentionParams& p, Accumulator<N, Real>& s) {
    *this = Softmax();
    Shrink unused;
    Real shift[2];
    raise_tops(p, s, {exact_peak(s, 0), exact_peak(s, 1)}, unused, shift);
    sum[0] = sum[1] = 0;  // the compiler cannot tell that shrinking leaves them so
    exponentiate(p, s, shift);
  }

  // Stops the compiler from putting off the sums past this point.
  DEVICE void pin_sums() {
    asm volatile(""
                 : "+f"(reinterpret_cast<float&>(sum[0])), "+f"(reinterpret_cast<float&>(sum[1]))::"memory");
  }

  DEVICE RowTotal total(int half) const {
    return {top[half], across_row(sum[half], [](Real a, Real b) { return a + b; })};
  }

 private:
  template <int N>
  DEVICE void exponentiate(const AttentionParams& p, Accumulator<N, Real>& s, const Real (&shift)[2]) {
    UNROLL
    for (int i = 0; i < N / 2; i++) {
      const int half = i / 2 % 2;
      const Real x = s.values[i];
      s.values[i] =
          pow2(ALWAYS_SUBTRACTS ? (x - top[half]) * p.log2_unit : fma(x, Real(p.log2_unit), -shift[half]));
      sum[half] += s.values[i];
    }
  }

  DEVICE Real limit(const AttentionParams& p, int half) const {
    return fma(SLACK, Real(p.inverse_log2_unit), top[half]);
  }

  // The highest of a thread's scores in a row, or if all are negative, any of them. That is the maximum of
  // their bits as integers, which Hopper takes three at a time.
  template <int N>
  static DEVICE Real positive_peak(Accumulator<N, Real>& s, int half) {
    auto bits = [&](int i) { return __float_as_int(s.at(half, i)); };
    int peaks[2] = {bits(0), bits(1)};  // two chains hide the instruction's latency
    UNROLL
    for (int i = 2; i < s.PER_ROW; i += 2) {
      peaks[i / 2 % 2] = max(peaks[i / 2 % 2], max(bits(i), bits(i + 1)));
    }
    return SAME<Real, double> ? exact_peak(s, half) : __int_as_float(max(peaks[0], peaks[1]));
  }

  template <int N>
  static DEVICE Real exact_peak(Accumulator<N, Real>& s, int half) {
    Real peaks[2] = {s.at(half, 0), s.at(half, 1)};
    UNROLL
    for (int i = 2; i < s.PER_ROW; i++) peaks[i % 2] = fmax(peaks[i % 2], s.at(half, i));
    return fmax(peaks[0], peaks[1]);
  }

  template <int N>
  DEVICE void raise_tops(const AttentionParams& p, Accumulator<N, Real>& s, const Real (&own_peak)[2],
                         Shrink& shrink, Real (&shift)[2]) {
    UNROLL
    for (int half = 0; half < 2; half++) {
      const Real peak = across_row(own_peak[half], [](Real a, Real b) { return fmax(a, b); });
      const Real next = peak > limit(p, half) ? peak : top[half];
      shrink.factors[half] = pow2((top[half] - next) * p.log2_unit);
      sum[half] *= shrink.factors[half];
      top[half] = next, shift[half] = next * p.log2_unit;
    }
    const bool large =
        !ALWAYS_SUBTRACTS && __any_sync(ALL_LANES, fmax(fabs(shift[0]), fabs(shift[1])) > LARGE);
    const bool negative = __any_sync(ALL_LANES, fmin(limit(p, 0), limit(p, 1)) < 0);
    tops = large ? WITH_LARGE : negative ? WITH_NEGATIVE_LIMIT : ORDINARY;
    if (large) subtract_large(s, shift);
  }

  template <int N>
  DEVICE void subtract_large(Accumulator<N, Real>& s, Real (&shift)[2]) const {
    UNROLL
    for (int half = 0; half < 2; half++) {
      const bool large = fabs(shift[half]) > LARGE;
      const Real subtracted = large ? top[half] : 0;
      UNROLL
      for (int i = 0; i < s.PER_ROW; i++) s.at(half, i) -= subtracted;
      shift[half] = large ? 0 : shift[half];
    }
  }
};
