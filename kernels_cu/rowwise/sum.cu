// Sums the last axis of a SOURCE array into a TARGET array, one thread to a sum and so in a fixed order. With
// one term this converts the type, and with none it clears the target. With ADDS, a sum starts from what the
// target holds.
//
// A row's tiles are splits of its sums, which take the terms round-robin. A thread's rank in its group is its
// column.
#include "rowwise/rows.cuh"

struct SumParams {
  Rows rows;
  ThreadGroups thread_groups;
  Strided source, target;
  i64 source_column, target_column;  // strides in bytes
  i64 terms;
};

constexpr int LOADS = 8;  // that a thread has in flight

extern "C" __global__ void sum_terms(const __grid_constant__ SumParams p) {
  const ThreadCoord coord = p.thread_groups.coord();
  await_prior_kernel();
  if (coord.row >= p.rows.count) return;
  const Row row = p.rows.locate(coord.row);
  const i64 splits = p.thread_groups.per_row.value;
  const char* source = p.source.at<SOURCE>(row, coord.tile) + coord.rank * p.source_column;
  char* target = p.target.at<TARGET>(row, coord.tile) + coord.rank * p.target_column;
  SumType<SOURCE> sum = 0;
  if constexpr (ADDS) sum = widen(load<TARGET, 1>(target)[0]);
  for (i64 term = coord.tile; term < p.terms;) {
    Vector<SOURCE, 1> terms[LOADS];
    UNROLL
    for (int i = 0; i < LOADS; i++, term += splits, source += splits * p.source.step) {
      terms[i] = load_if<SOURCE, 1>(term < p.terms, source);
    }
    UNROLL
    for (int i = 0; i < LOADS; i++) sum += widen(terms[i][0]);
  }
  store<TARGET, 1>(target, {SumType<TARGET>(sum)});
}
