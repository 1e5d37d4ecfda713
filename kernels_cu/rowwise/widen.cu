// Converts float8 rows to the 16-bit type TARGET, which holds each value exactly. A thread takes WIDTH
// columns.
#include "rowwise/rows.cuh"

struct WidenParams {
  Rows rows;
  ThreadGroups thread_groups;
  Strided source, target;
};

extern "C" __global__ void widen_rows(const __grid_constant__ WidenParams p) {
  const ThreadCoord coord = p.thread_groups.coord();
  await_prior_kernel();
  if (coord.row >= p.rows.count) return;
  const Row row = p.rows.locate(coord.row);
  float values[WIDTH];
  load<e4m3, WIDTH>(p.source.at<e4m3, WIDTH>(row, WIDTH * coord.rank)).widen_to(values);
  store<TARGET, WIDTH>(p.target.at<TARGET, WIDTH>(row, WIDTH * coord.rank), values);
}
