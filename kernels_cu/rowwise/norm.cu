// RMS normalisation. A row waits in registers for its sum of squares, so it is read only once.
//
// Macros: ELEMENT; WEIGHT, the weights' type; WIDTH, the elements in a vector; VECTORS per thread.
#include "rowwise/rows.cuh"

using T = ELEMENT;
using Real = SumType<T>;

struct NormParams {
  Rows rows;
  ThreadGroups thread_groups;  // one for each row: a whole block, or a power of two inside a warp
  Strided x, weight, out;
  double eps, inverse_columns;
  u32 columns;
};

DEVICE Real sum_of_squares(const Vector<T, WIDTH>& vector) {
  Real sum = 0;
  UNROLL
  for (int i = 0; i < WIDTH; i++) sum += widen(vector.items[i]) * widen(vector.items[i]);
  return sum;
}

extern "C" __global__ void __launch_bounds__(512, 1) rms_norm(const __grid_constant__ NormParams p) {
  __shared__ Real warp_sums[1][32];
  const ThreadCoord coord = p.thread_groups.coord();
  const Row row = p.rows.locate(coord.row);
  const u32 pitch = p.thread_groups.size.value * WIDTH, start = coord.rank * WIDTH;
  const u32 beyond = start + VECTORS * pitch;  // what the largest block cannot hold is read twice
  const char *x = p.x.start(row), *weight = p.weight.start(row);
  char* out = p.out.start(row);
  await_prior_kernel();
  if (coord.row >= p.rows.count) return;

  const auto read = [&](u32 column) {
    return load_if<T, WIDTH>(column < p.columns, x + p.x.skip<T, WIDTH>(column));
  };
  const auto read_weights = [&](u32 column) {
    return load<WEIGHT, WIDTH>(weight + p.weight.skip<WEIGHT, WIDTH>(column < p.columns ? column : 0));
  };
  Vector<T, WIDTH> held[VECTORS];
  Vector<WEIGHT, WIDTH> weights[VECTORS];
  UNROLL
  for (int v = 0; v < VECTORS; v++) held[v] = read(start + v * pitch);
  UNROLL
  for (int v = 0; v < VECTORS; v++) weights[v] = read_weights(start + v * pitch);
  Real sum[1] = {};
  UNROLL
  for (int v = 0; v < VECTORS; v++) sum[0] += sum_of_squares(held[v]);
  for (u32 column = beyond; column < p.columns; column += pitch) sum[0] += sum_of_squares(read(column));
  sum_over_group(sum, p.thread_groups.size.value, warp_sums);
  const Real scale = rsqrt(sum[0] * Real(p.inverse_columns) + Real(p.eps));

  const auto write = [&](u32 column, const Vector<T, WIDTH>& vector, const Vector<WEIGHT, WIDTH>& weights) {
    Real values[WIDTH];
    weights.widen_to(values);
    UNROLL
    for (int i = 0; i < WIDTH; i++) values[i] *= widen(vector.items[i]) * scale;
    if (column < p.columns) store<T>(out + p.out.skip<T, WIDTH>(column), values);
  };
  UNROLL
  for (int v = 0; v < VECTORS; v++) write(start + v * pitch, held[v], weights[v]);
  for (u32 column = beyond; column < p.columns; column += pitch)
    write(column, read(column), read_weights(column));
}
