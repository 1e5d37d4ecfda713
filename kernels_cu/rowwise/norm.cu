// RMS normalisation. A row waits in registers for its sum of squares, so it is read only once.
#include "rowwise/norm.cuh"

struct NormParams {
  Rows rows;
  ThreadGroups thread_groups;  // one for each row: a whole block, or a power of two inside a warp
  Strided x, weight, out;
  Strided residual, total;
  double eps, inverse_columns, offset;
  u32 columns;
};

// The same columns of x and of the residual.
struct Terms {
  Vector<T, WIDTH> x;
  Vector<RESIDUAL, WIDTH> residual;

  // What is normalised: the sum as it is stored, so that a separate norm of it would give the same bits.
  DEVICE Vector<T, WIDTH> total() const {
    Real sums[WIDTH];
    UNROLL
    for (int i = 0; i < WIDTH; i++) sums[i] = widen(x[i]) + widen(residual[i]);
    return HAS_RESIDUAL ? Vector<T, WIDTH>::narrowed(sums) : x;
  }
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
  const char *x = p.x.start(row), *weight = p.weight.start(row), *residual = p.residual.start(row);
  char *out = p.out.start(row), *total = p.total.start(row);
  await_prior_kernel();
  if (coord.row >= p.rows.count) return;

  const auto read = [&](u32 column) {
    Terms terms = {load_if<T, WIDTH>(column < p.columns, x + p.x.skip<T, WIDTH>(column))};
    if constexpr (HAS_RESIDUAL) {
      const char* address = residual + p.residual.skip<RESIDUAL, WIDTH>(column);
      terms.residual = load_if<RESIDUAL, WIDTH>(column < p.columns, address);
    }
    return terms;
  };
  // A thread writes only columns that it has read for the last time, so any output may be any input.
  const auto keep_total = [&](u32 column, const Terms& terms) {
    const Vector<T, WIDTH> vector = terms.total();
    if (HAS_RESIDUAL && column < p.columns) store_vector(total + p.total.skip<T, WIDTH>(column), vector);
    return vector;
  };
  const auto read_weights = [&](u32 column) {
    return load<WEIGHT, WIDTH>(weight + p.weight.skip<WEIGHT, WIDTH>(column < p.columns ? column : 0));
  };
  Terms loaded[VECTORS];
  Vector<T, WIDTH> held[VECTORS];
  Weights weights[VECTORS];
  UNROLL
  for (int v = 0; v < VECTORS; v++) loaded[v] = read(start + v * pitch);
  UNROLL
  for (int v = 0; v < VECTORS; v++) weights[v] = read_weights(start + v * pitch);
  UNROLL
  for (int v = 0; v < VECTORS; v++) held[v] = keep_total(start + v * pitch, loaded[v]);
  Real sum[1] = {};
  UNROLL
  for (int v = 0; v < VECTORS; v++) sum[0] += sum_of_squares(held[v]);
  for (u32 column = beyond; column < p.columns; column += pitch)
    sum[0] += sum_of_squares(read(column).total());
  sum_over_group(sum, p.thread_groups.size.value, warp_sums);
  const Real scale = rsqrt(sum[0] * Real(p.inverse_columns) + Real(p.eps));

  const auto write = [&](u32 column, const Vector<T, WIDTH>& vector, const Weights& weights) {
    Real values[WIDTH];
    UNROLL
    for (int i = 0; i < WIDTH; i++) values[i] = gain(weights[i], p.offset) * (widen(vector[i]) * scale);
    if (column < p.columns) store<T>(out + p.out.skip<T, WIDTH>(column), values);
  };
  UNROLL
  for (int v = 0; v < VECTORS; v++) write(start + v * pitch, held[v], weights[v]);
  for (u32 column = beyond; column < p.columns; column += pitch)
    write(column, keep_total(column, read(column)), read_weights(column));
}
