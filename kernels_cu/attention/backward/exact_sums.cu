// Rounds exact sums, of each of which several copies were added to.
#include "attention/backward/exact_sums.cuh"

using Real = REAL;
using Sum = ExactSum<Real>;
static_assert(sizeof(Sum) == 8 * WORDS);

struct RoundParams {
  const void* sums;  // [copies][count]
  void* totals;
  i64 count;
  int copies;
};

extern "C" __global__ void __launch_bounds__(128) round_exact_sums(const __grid_constant__ RoundParams p) {
  const i64 index = i64(blockIdx.x) * 128 + threadIdx.x;
  await_prior_kernel();
  if (index >= p.count) return;
  auto word = [&](int i) {
    i64 all = 0;
    for (int copy = 0; copy < p.copies; copy++)
      all += static_cast<const i64*>(p.sums)[(copy * p.count + index) * WORDS + i];
    return all;
  };
  double total = 0;
  NO_UNROLL
  for (int i = Sum::LIMBS - 1; i >= 0; i--) total += ldexp(double(word(i)), Sum::LOWEST_BIT + 32 * i);
  static_cast<Real*>(p.totals)[index] = word(Sum::LIMBS) ? NOT_A_NUMBER : total;
}
