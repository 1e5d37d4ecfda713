// What an accumulator's bits stand for, on their way into the softmax.
//
// A 16-bit product is its score. An eight-bit one lacks a positive factor, which the softmax folds into its
// exponent for free. With QUANTISED it is an integer too, which becomes a float only beside its exponential,
// where the other units are idle: added to the bits of ROUNDER, it gives the bits of their sum.
#include "attention/shared/params.cuh"

constexpr float ROUNDER = 0x1.8p23f;
constexpr u32 ROUNDER_BITS = 0x4b400000;

// What a mask leaves: -inf, or the integer that becomes -inf and is below every product.
DEVICE Real hidden_score() { return QUANTISED ? __uint_as_float(0xff800000 - ROUNDER_BITS) : -INF; }

struct ScoreUnits {
  static constexpr float TINY = 1e-37f;  // added to a factor, since -inf * 0 is NaN
  float factors[2] = {1, 1};             // of the thread's rows

  // With QUANTISED, the product plus ROUNDER.
  static DEVICE Real as_real(Real x) {
    return QUANTISED ? __uint_as_float(__float_as_uint(x) + ROUNDER_BITS) : x;
  }

  DEVICE Real score(Real x, int half) const {
    if (!EIGHT_BITS) return x;
    return __fmul_rn(QUANTISED ? as_real(x) - ROUNDER : x, factors[half]);
  }

  // The other way, for a score that is not far above 0 and whose factor is `rebased_factor`.
  static DEVICE Real from_score(const AttentionParams& p, Real score) {
    if (!QUANTISED) return score;
    const float fixed = fma(float(score * p.softmax_scale_log2), 0x1p14f, ROUNDER);
    return fixed > 0x1p23f ? __uint_as_float(__float_as_uint(fixed) - ROUNDER_BITS) : hidden_score();
  }
  DEVICE float rebased_factor(const AttentionParams& p, int half) const {
    return fma(factors[half], 0.0f, QUANTISED ? 0x1p-14f * float(p.inverse_scale_log2) : 1);  // NaN stays
  }
};
