// The running softmax of a warp's 16 rows.
#include "attention/params.cuh"
#include "common/mma.cuh"

// What the sums over earlier keys must be multiplied by.
struct Shrink {
  float factors[2];
  bool needed;  // by any row of the warp

  template <int N>
  DEVICE void apply(Accumulator<N>& sums) const {
    if (!needed) return;
    UNROLL for (int half = 0; half < 2; half++) {
      UNROLL for (int i = 0; i < sums.PER_ROW; i++) sums.at(half, i) *= factors[half];
    }
  }
};

struct RowTotals {
  float inverse_sum[2], lse[2];
};

// The four lanes that hold one row.
template <class Combine>
DEVICE float across_row(float x, Combine combine) {
  x = combine(x, __shfl_xor_sync(ALL_LANES, x, 1));
  return combine(x, __shfl_xor_sync(ALL_LANES, x, 2));
}

class Softmax {
  // Weights are relative to `top`, which follows a row's maximum only once that is this many powers of two ahead.
  // Most tiles then need no rescaling, while a score that dominates its row still gets the exact weight 1.
  static constexpr float SLACK = 2;
  // Past this exponent, rounding top * unit would show in the weights, so `top` is subtracted first.
  static constexpr float LARGE = 1024;
  // Finite, so that a row with nothing visible yet never forms inf - inf.
  static constexpr float LOWEST = -3.4028234664e38f;

  float top[2] = {LOWEST, LOWEST}, sum[2] = {};

 public:
  // Turns scores into weights.
  template <int N>
  DEVICE Shrink absorb(const AttentionParams& p, Accumulator<N>& s) {
    float peak[2], shift[2];
    bool rises[2], unusual = false;
    UNROLL for (int half = 0; half < 2; half++) {
      peak[half] = across_row(own_maximum(s, half), [](float a, float b) { return fmaxf(a, b); });
      shift[half] = top[half] * p.log2_unit;
      rises[half] = (peak[half] - top[half]) * p.log2_unit > SLACK;
      unusual |= rises[half] || fabsf(shift[half]) > LARGE;
    }
    Shrink shrink = {{1, 1}, bool(__any_sync(ALL_LANES, unusual))};
    if (shrink.needed) {
      UNROLL for (int half = 0; half < 2; half++) {
        const float next = rises[half] ? peak[half] : top[half];
        shrink.factors[half] = pow2((top[half] - next) * p.log2_unit);
        sum[half] *= shrink.factors[half];
        top[half] = next, shift[half] = next * p.log2_unit;
      }
      if (__any_sync(ALL_LANES, fmaxf(fabsf(shift[0]), fabsf(shift[1])) > LARGE)) subtract_large(s, shift);
    }
    UNROLL for (int i = 0; i < N / 2; i++) {
      const int half = i / 2 % 2;
      s.values[i] = pow2(fmaf(s.values[i], p.log2_unit, -shift[half]));
      sum[half] += s.values[i];
    }
    return shrink;
  }

  DEVICE RowTotals totals(const AttentionParams& p) const {
    RowTotals totals;
    UNROLL for (int half = 0; half < 2; half++) {
      const float total = across_row(sum[half], [](float a, float b) { return a + b; });
      totals.inverse_sum[half] = total == 0 ? 0 : reciprocal(total);
      totals.lse[half] = fmaf(top[half], p.unit, __logf(total));
    }
    return totals;
  }

 private:
  template <int N>
  static DEVICE float own_maximum(Accumulator<N>& s, int half) {
    float even = s.at(half, 0), odd = s.at(half, 1);  // two chains hide the instruction's latency
    UNROLL for (int i = 2; i < s.PER_ROW; i += 2) even = fmaxf(even, s.at(half, i)), odd = fmaxf(odd, s.at(half, i + 1));
    return fmaxf(even, odd);
  }

  template <int N>
  DEVICE void subtract_large(Accumulator<N>& s, float (&shift)[2]) const {
    UNROLL for (int half = 0; half < 2; half++) {
      const bool large = fabsf(shift[half]) > LARGE;
      const float subtracted = large ? top[half] : 0;
      UNROLL for (int i = 0; i < s.PER_ROW; i++) s.at(half, i) -= subtracted;
      shift[half] = large ? 0 : shift[half];
    }
  }
};
