// The running softmax of a warp's 16 rows.
#include "attention/params.cuh"
#include "common/mma.cuh"

// What the sums over earlier keys must be multiplied by.
struct Shrink {
  float factors[2];
  bool needed;  // by any row of the warp

  template <int N>
  DEVICE void apply(Accumulator<N>& sums) const {
    if (__builtin_expect(!needed, true)) return;
    UNROLL
    for (int half = 0; half < 2; half++) {
      UNROLL
      for (int i = 0; i < sums.PER_ROW; i++) sums.at(half, i) *= factors[half];
    }
  }
};

struct RowTotals {
  float inverse_sum[2], lse[2];
};

// The four lanes that hold one row.
template <class Value, class Combine>
DEVICE Value across_row(Value x, Combine combine) {
  x = combine(x, __shfl_xor_sync(ALL_LANES, x, 1));
  return combine(x, __shfl_xor_sync(ALL_LANES, x, 2));
}

class Softmax {
  // Weights are relative to `top`, which follows a row's maximum only once that is this many powers of two
  // ahead. Most tiles then need no rescaling, while a score that dominates its row still gets the exact
  // weight 1.
  static constexpr float SLACK = 5;
  // Past this exponent, rounding top * unit would show in the weights, so `top` is subtracted first.
  static constexpr float LARGE = 1024;
  // Finite, so that a row with nothing visible yet never forms inf - inf.
  static constexpr float LOWEST = -3.4028234664e38f;

  float top[2] = {LOWEST, LOWEST}, sum[2] = {};
  int settled = false;  // no top of this thread is negative or large

 public:
  // Turns scores into weights. A row's weights depend on that row alone, whichever branch the warp takes.
  template <int N>
  DEVICE Shrink absorb(const AttentionParams& p, Accumulator<N>& s) {
    int peak_bits[2];
    float shift[2];
    bool unusual = !settled;
    UNROLL
    for (int half = 0; half < 2; half++) {
      peak_bits[half] = own_peak_bits(s, half);
      unusual |= peak_bits[half] > __float_as_int(limit(p, half));
      shift[half] = top[half] * p.log2_unit;
    }
    Shrink shrink = {{1, 1}, bool(__any_sync(ALL_LANES, unusual))};
    if (__builtin_expect(shrink.needed, false)) raise_tops(p, s, peak_bits, shrink, shift);
    UNROLL
    for (int i = 0; i < N / 2; i++) {
      const int half = i / 2 % 2;
      s.values[i] = pow2(fmaf(s.values[i], p.log2_unit, -shift[half]));
      sum[half] += s.values[i];
    }
    return shrink;
  }

  // Stops the compiler from putting off the sums past this point.
  DEVICE void pin_sums() { asm volatile("" : "+f"(sum[0]), "+f"(sum[1])::"memory"); }

  DEVICE RowTotals totals(const AttentionParams& p) const {
    RowTotals totals;
    UNROLL
    for (int half = 0; half < 2; half++) {
      const float total = across_row(sum[half], [](float a, float b) { return a + b; });
      totals.inverse_sum[half] = total == 0 ? 0 : reciprocal(total);
      totals.lse[half] = fmaf(top[half], p.unit, __logf(total));
    }
    return totals;
  }

 private:
  DEVICE float limit(const AttentionParams& p, int half) const {
    return fmaf(SLACK, p.inverse_log2_unit, top[half]);
  }

  // Hopper takes the maximum of three integers in one instruction. On the bits of floats, that gives their
  // maximum unless all are negative, and then some negative value.
  template <int N>
  static DEVICE int own_peak_bits(Accumulator<N>& s, int half) {
    auto bits = [&](int i) { return __float_as_int(s.at(half, i)); };
    int peaks[2] = {bits(0), bits(1)};  // two chains hide the instruction's latency
    UNROLL
    for (int i = 2; i < s.PER_ROW; i += 2)
      peaks[i / 2 % 2] = max(peaks[i / 2 % 2], max(bits(i), bits(i + 1)));
    return max(peaks[0], peaks[1]);
  }

  template <int N>
  DEVICE void raise_tops(const AttentionParams& p, Accumulator<N>& s, const int (&peak_bits)[2],
                         Shrink& shrink, float (&shift)[2]) {
    float peak[2];
    UNROLL
    for (int half = 0; half < 2; half++) {
      peak[half] = __int_as_float(across_row(peak_bits[half], [](int a, int b) { return max(a, b); }));
    }
    bool rare = false;
    UNROLL
    for (int half = 0; half < 2; half++) {
      rare |= (fmaxf(peak[half], limit(p, half)) < 0) | (fmaxf(peak[half], top[half]) * p.log2_unit > LARGE);
    }
    rare = __any_sync(ALL_LANES, rare);
    if (__builtin_expect(rare, false)) {
      UNROLL
      for (int half = 0; half < 2; half++) {
        UNROLL
        for (int i = 0; i < s.PER_ROW; i++) peak[half] = fmaxf(peak[half], s.at(half, i));
        peak[half] = across_row(peak[half], [](float a, float b) { return fmaxf(a, b); });
      }
      follow(p, peak, shrink, shift);
      subtract_large(s, shift);
    } else {
      follow(p, peak, shrink, shift);
    }
  }

  DEVICE void follow(const AttentionParams& p, const float (&peak)[2], Shrink& shrink, float (&shift)[2]) {
    settled = true;
    UNROLL
    for (int half = 0; half < 2; half++) {
      const float next = peak[half] > limit(p, half) ? peak[half] : top[half];
      shrink.factors[half] = pow2((top[half] - next) * p.log2_unit);
      sum[half] *= shrink.factors[half];
      top[half] = next, shift[half] = next * p.log2_unit;
      settled &= (shift[half] <= LARGE) & (limit(p, half) >= 0);
    }
  }

  template <int N>
  DEVICE void subtract_large(Accumulator<N>& s, float (&shift)[2]) const {
    if (!__any_sync(ALL_LANES, fmaxf(fabsf(shift[0]), fabsf(shift[1])) > LARGE)) return;
    UNROLL
    for (int half = 0; half < 2; half++) {
      const bool large = fabsf(shift[half]) > LARGE;
      const float subtracted = large ? top[half] : 0;
      UNROLL
      for (int i = 0; i < s.PER_ROW; i++) s.at(half, i) -= subtracted;
      shift[half] = large ? 0 : shift[half];
    }
  }
};
