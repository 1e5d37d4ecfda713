// The one merge of attention states: for the merge functions, split keys and attention sinks.
#include "common/numeric.cuh"

// N columns of a row's state, over the union of the key sets absorbed so far.
template <class Real, int N>
struct MergedState {
  Real values[N] = {};  // weighted, not yet divided by `sum`
  Real max_lse = -INF, sum = 0;
  Real log2_base = LOG2_E;  // 1 if the log-sum-exps are in base 2

  // A state whose lse is -inf is empty, whatever its values hold. A NaN lse spreads to the result.
  template <int COUNT, class Values>
  DEVICE void absorb(const Real (&lses)[COUNT], const Values (&others)[COUNT]) {
    Real next = max_lse;
    UNROLL
    for (int i = 0; i < COUNT; i++) next = max(next, lses[i]);
    const Real rescale = next == max_lse ? 1 : pow2((max_lse - next) * log2_base);
    UNROLL
    for (int c = 0; c < N; c++) values[c] *= rescale;
    sum *= rescale, max_lse = next;
    UNROLL
    for (int i = 0; i < COUNT; i++) {
      const Real weight = pow2((lses[i] - max_lse) * log2_base);
      if (lses[i] == -INF) continue;
      UNROLL
      for (int c = 0; c < N; c++) values[c] += others[i][c] * weight;
      sum += weight;
    }
  }

  DEVICE void absorb(Real lse, const Real (&other)[N]) { absorb<1, const Real*>({lse}, {other}); }

  // Leaves the output in `values` and returns the log-sum-exp: 0 and -inf if every state was empty.
  DEVICE Real finish() {
    const Real inverse = sum == 0 ? 0 : reciprocal(sum);
    UNROLL
    for (int i = 0; i < N; i++) values[i] *= inverse;
    return max_lse + log2(sum) * reciprocal(log2_base);
  }
};
