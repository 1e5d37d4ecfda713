// What the options do to the score of one query and one key, forward and backward alike.
//
// A score is left unscaled, because the softmax folds `p.softmax_scale` into its exponent for free. That
// factor is the call's scale, or its soft cap. If something must be added to the true scores, PRESCALE is
// set: scores are then multiplied by `p.prescale` first, and `p.softmax_scale` is 1.
#include "attention/shared/params.cuh"

[[maybe_unused]] constexpr bool HAS_BIAS = BIASED, HAS_TERMS = ALIBI || HAS_BIAS || MASK;
using Bias = BIAS;

// With a cap, the tanh of the scaled product q.k. Its 11-bit form is good enough for 16-bit results only.
DEVICE Real capped(const AttentionParams& p, Real product) {
  if (!SOFTCAP) return product;
  if (sizeof(T) > 2) return tanh(product * p.cap_input);
  float x = product * p.cap_input;
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE Real prescaled(const AttentionParams& p, Real capped) {
  return PRESCALE ? capped * p.prescale : capped;
}

// What the bias and the mask hold for a query and a key.
struct Entry {
  Real bias;
  bool visible;

  // Both must exist. `query` counts from its sequence's first.
  static DEVICE Entry read(const AttentionParams& p, int sequence, int head, int query, int key) {
    return {HAS_BIAS ? Real(widen(p.bias.at<const Bias>(sequence, head, query)[key * p.bias.strides[3]])) : 0,
            !MASK || p.mask.at<const u8>(sequence, head, query)[key * p.mask.strides[3]]};
  }
};

DEVICE Real alibi_slope(const AttentionParams& p, int sequence, int head) {
  return ALIBI ? p.alibi_slopes.at<Real>(sequence, head) : 0;
}

// Prescales a score, adds ALiBi and the bias, and applies the mask. `distance` is from the key to the query's
// position. The FMAs are explicit because the compiler would otherwise fuse differently from kernel to
// kernel, and the results would differ in their last bits.
DEVICE Real with_terms(const AttentionParams& p, Real capped, Real slope, int distance, Entry entry) {
  const Real term = ALIBI ? fma(-slope, Real(abs(distance)), entry.bias) : entry.bias;
  const Real x = ALIBI || HAS_BIAS ? fma(capped, Real(p.prescale), term) : prescaled(p, capped);
  return entry.visible ? x : -INF;
}
