// Sums the last axis of a SOURCE array into a TARGET array, one thread to a sum and so in a fixed order.
// With one term that converts, and with none it clears.
#include "common/rows.cuh"

struct SumParams {
  Rows rows;
  Teams teams;
  Strided source, target;
  int terms;
};

extern "C" __global__ void sum_terms(const __grid_constant__ SumParams p) {
  const u32 number = p.teams.seat().row;
  await_prior_kernel();
  if (number >= p.rows.count) return;
  const Row row = p.rows.locate(number);
  SumType<SOURCE> sum = 0;
  for (int i = 0; i < p.terms; i++) sum += widen(load<SOURCE, 1>(p.source.at<SOURCE>(row, i))[0]);
  store<TARGET, 1>(p.target.at<TARGET>(row), {SumType<TARGET>(sum)});
}
