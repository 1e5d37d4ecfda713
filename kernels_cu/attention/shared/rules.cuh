// What the options do to the score of one query and one key, forward and backward alike.
//
// A score is left unscaled, because the softmax folds `p.softmax_scale` into its exponent for free. That
// factor is the call's scale, or its soft cap. If a bias or a function needs the true scores, PRESCALE is
// set: scores are then multiplied by `p.prescale` first, and `p.softmax_scale` is 1.
#include "attention/mods/operations.cuh"
#include "attention/shared/params.cuh"

// MASK is read for each pair. KEY_MASK takes its place if all queries and heads share the mask, as for
// padding.
[[maybe_unused]] constexpr bool HAS_BIAS = BIASED, HAS_MASK = MASK || KEY_MASK || MASK_MOD;
using Bias = BIAS;

// The user's functions and ALiBi, as cuda/attention/functions.py writes them:
//   Real distance_term(p, pair)            with DISTANCE_TERM, a part of score_mod that is constant on
//   diagonals Real score_mod(p, score, pair, term)   NaN for a bad index Visibility mask_mod(p, pair)
//   MASK_MOD_READS says what the indices of its arrays depend on
enum { READS_NOTHING, READS_BY_SIDE, READS_BY_PAIR };
MOD_FUNCTIONS

// With a cap, the tanh of the scaled product q.k. Its 11-bit form is good enough for 16-bit results only.
// The cap is not a score function, because here the softmax takes over its second multiplication.
DEVICE Real capped(const AttentionParams& p, Real product) {
  if (!SOFTCAP) return product;
  return sizeof(T) > 2 ? tanh(product * p.cap_input) : fast_tanh(product * p.cap_input);
}

// For these three, the query and the key must exist.
DEVICE Real read_bias(const AttentionParams& p, Pair at) {
  return HAS_BIAS ? widen(p.bias.at<const Bias>(at.sequence, at.head, at.query)[at.key * p.bias.strides[3]])
                  : 0;
}
DEVICE bool read_mask(const AttentionParams& p, Pair at) {
  return !MASK || p.mask.at<const u8>(at.sequence, at.head, at.query)[at.key * p.mask.strides[3]];
}
DEVICE bool read_key_mask(const AttentionParams& p, int sequence, int key) {
  return !KEY_MASK || p.mask.at<const u8>(sequence, 0, 0)[key * p.mask.strides[3]];
}

// The score that a score function gets. The roundings are explicit because the compiler would otherwise fuse
// differently from kernel to kernel, and the results would differ in their last bits.
DEVICE Real biased(const AttentionParams& p, Real capped, Real bias) {
  if (HAS_BIAS) return fma(capped, Real(p.prescale), bias);
  return PRESCALE ? multiply_rounded(capped, Real(p.prescale)) : capped;
}

DEVICE Real modified(const AttentionParams& p, Real capped, Real bias, Pair at, Real term) {
  const Real score = score_mod(p, biased(p, capped, bias), at, term);
  return SCORE_MOD && HAS_BIAS && bias == -INF ? -INF : score;
}
