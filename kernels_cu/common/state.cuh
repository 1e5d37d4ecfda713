// The one merge of attention states: for the merge functions, split keys and attention sinks.
#include "common/numeric.cuh"

// N columns of a row's state, over the union of the key sets absorbed so far.
template <class Real, int N>
struct MergedState {
  Real values[N] = {};  // weighted, not yet divided by `sum`
  Real peak = -INF, sum = 0;
  Real log2_base = LOG2_E;  // 1 if the log-sum-exps are in base 2

  // A state whose lse is -inf is empty, whatever its values hold. A NaN lse spreads to the result.
  DEVICE void absorb(Real lse, const Real (&other)[N]) {
    const bool empty = lse == -INF, higher = lse > peak;
    const Real ratio = empty ? 0 : pow2(-abs(lse - peak) * log2_base);
    const Real shrink = higher ? ratio : 1, weight = higher ? 1 : ratio;
    UNROLL for (int i = 0; i < N; i++) values[i] = empty ? values[i] : values[i] * shrink + other[i] * weight;
    sum = sum * shrink + weight;
    peak = higher ? lse : peak;
  }

  // Leaves the output in `values` and returns the log-sum-exp: 0 and -inf if every state was empty.
  DEVICE Real finish() {
    const Real inverse = sum == 0 ? 0 : reciprocal(sum);
    UNROLL for (int i = 0; i < N; i++) values[i] *= inverse;
    return peak + log2(sum) * reciprocal(log2_base);
  }
};
