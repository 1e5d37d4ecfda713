// Sums the last axis of a SOURCE array into a TARGET array, one thread to a sum and so in a fixed order.
// With one term that converts, and with none it clears. With ADDS, a sum starts from what the target holds.
//
// A row's tiles are the parts of its sums, which take turns at the terms. A team's members are its columns.
#include "common/rows.cuh"

struct SumParams {
  Rows rows;
  Teams teams;
  Strided source, target;
  i64 source_column, target_column;  // strides in bytes
  i64 terms;
};

constexpr int LOADS = 8;  // that a thread has in flight

extern "C" __global__ void sum_terms(const __grid_constant__ SumParams p) {
  const Seat seat = p.teams.seat();
  await_prior_kernel();
  if (seat.row >= p.rows.count) return;
  const Row row = p.rows.locate(seat.row);
  const i64 parts = p.teams.per_row.value;
  const char* source = p.source.at<SOURCE>(row, seat.tile) + seat.member * p.source_column;
  char* target = p.target.at<TARGET>(row, seat.tile) + seat.member * p.target_column;
  SumType<SOURCE> sum = 0;
  if constexpr (ADDS) sum = widen(load<TARGET, 1>(target)[0]);
  for (i64 term = seat.tile; term < p.terms;) {
    Vector<SOURCE, 1> terms[LOADS];
    UNROLL
    for (int i = 0; i < LOADS; i++, term += parts, source += parts * p.source.step) {
      terms[i] = load_if<SOURCE, 1>(term < p.terms, source);
    }
    UNROLL
    for (int i = 0; i < LOADS; i++) sum += widen(terms[i][0]);
  }
  store<TARGET, 1>(target, {SumType<TARGET>(sum)});
}
