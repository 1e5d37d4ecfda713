// The gradients of RMS normalisation. With r = rsqrt(mean(x^2) + eps) and g = d_out * weight,
//   d_x = r g - r^3 mean(g x) x  and  d_weight = the sum over rows of r d_out x.
// Thread group t takes the rows t, t + group_count, ..., which share their weights, and leaves its part of
// that sum in row t of `partial`. So no addition is atomic, and the result is deterministic.
//
// With a residual, x is the total that was normalised. Its own gradient, d_total, is added to d_x, and the
// residual gets the same.
#include "rowwise/norm.cuh"

struct NormBackwardParams {
  Rows rows;
  ThreadGroups thread_groups;  // a whole block, or a power of two inside a warp
  Strided x, weight, d_out;
  Strided d_total, d_x, d_residual, partial;  // may be null
  double eps, inverse_columns, offset;
  u32 columns, group_count, rounds;
};

// The same columns of x and of d_out.
struct Piece {
  Vector<T, WIDTH> x, d_out;
};

// Makes the compiler widen 16-bit elements again after this point, instead of keeping them widened.
template <class Vectors>
DEVICE void keep_packed(Vectors& vectors) {
  UNROLL
  for (int i = 0; i < sizeof(Vectors) / 4; i++) asm volatile("" : "+r"(reinterpret_cast<u32*>(&vectors)[i]));
}

extern "C" __global__ void __launch_bounds__(512, 1)
    rms_norm_backward(const __grid_constant__ NormBackwardParams p) {
  __shared__ Real warp_sums[2][2][32];  // rounds alternate, so that one barrier in each is enough
  const ThreadCoord coord = p.thread_groups.coord();
  const Row first = p.rows.locate(coord.row);
  const u32 pitch = p.thread_groups.size.value * WIDTH, start = coord.rank * WIDTH;
  // What registers cannot hold is read twice, and summed in memory.
  const u32 beyond = start + VECTORS * pitch;
  const char* weight = p.weight.start(first);
  char* partial = p.partial.start(first);
  await_prior_kernel();
  if (coord.row >= min(p.group_count, p.rows.count)) return;

  const auto read = [&](u32 number, u32 column) {
    const Row row = p.rows.locate(number);
    const bool wanted = number < p.rows.count && column < p.columns;
    return Piece{load_if<T, WIDTH>(wanted, p.x.at<T, WIDTH>(row, column)),
                 load_if<T, WIDTH>(wanted, p.d_out.at<T, WIDTH>(row, column))};
  };
  const auto read_d_total = [&](u32 number, u32 column) {
    const bool wanted = p.d_total && number < p.rows.count && column < p.columns;
    const char* address = p.d_total.at<T, WIDTH>(p.rows.locate(number), column);
    return HAS_RESIDUAL ? load_if<T, WIDTH>(wanted, address) : Vector<T, WIDTH>{};
  };
  const auto read_weights = [&](u32 column) {
    return load<WEIGHT, WIDTH>(weight + p.weight.skip<WEIGHT, WIDTH>(column < p.columns ? column : 0));
  };
  Weights weights[VECTORS];
  Piece next[VECTORS];
  Vector<T, WIDTH> d_totals[VECTORS];  // the next round's wait in L2, for want of registers
  Real d_weights[VECTORS][WIDTH] = {};
  UNROLL
  for (int v = 0; v < VECTORS; v++) {
    next[v] = read(coord.row, start + v * pitch), weights[v] = read_weights(start + v * pitch);
    d_totals[v] = read_d_total(coord.row, start + v * pitch);
  }

  for (u32 round = 0, number = coord.row; round < p.rounds; round++, number += p.group_count) {
    Piece held[VECTORS];
    UNROLL
    for (int v = 0; v < VECTORS; v++)
      held[v] = next[v], next[v] = read(number + p.group_count, start + v * pitch);

    UNROLL
    for (int v = 0; v < VECTORS && HAS_RESIDUAL; v++) {
      const u32 later = number + p.group_count, column = start + v * pitch;
      if (p.d_total && later < p.rows.count && column < p.columns)
        prefetch_line(p.d_total.at<T, WIDTH>(p.rows.locate(later), column));
    }

    Real sums[2] = {};
    const auto add = [&](const Piece& piece, const Weights& weights) {
      UNROLL
      for (int i = 0; i < WIDTH; i++) {
        sums[0] += widen(piece.x[i]) * widen(piece.x[i]);
        sums[1] += widen(piece.d_out[i]) * gain(weights[i], p.offset) * widen(piece.x[i]);
      }
    };
    UNROLL
    for (int v = 0; v < VECTORS; v++) add(held[v], weights[v]);
    NO_UNROLL
    for (u32 column = beyond; column < p.columns; column += pitch) {
      add(read(number, column), read_weights(column));
    }
    sum_over_group(sums, p.thread_groups.size.value, warp_sums[round % 2]);
    if constexpr (HAS_RESIDUAL && sizeof(T) == 2 && WIDTH > 1)
      keep_packed(held), keep_packed(weights);  // or it spills
    if (number >= p.rows.count) continue;

    const Real scale = rsqrt(sums[0] * Real(p.inverse_columns) + Real(p.eps));
    const Real projection = sums[1] * Real(p.inverse_columns) * scale;
    const Row row = p.rows.locate(number);
    char *d_x = p.d_x.start(row), *d_residual = p.d_residual.start(row);
    const auto write = [&](u32 column, const Piece& piece, const Vector<T, WIDTH>& d_total,
                           const Weights& weights, Real(&d_weights)[WIDTH]) {
      Real values[WIDTH];
      UNROLL
      for (int i = 0; i < WIDTH; i++) {
        const Real normed = widen(piece.x[i]) * scale, d_out = widen(piece.d_out[i]);
        values[i] = (d_out * gain(weights[i], p.offset) - normed * projection) * scale;
        if constexpr (HAS_RESIDUAL) values[i] += widen(d_total[i]);
        d_weights[i] += d_out * normed;
      }
      if (p.d_x && column < p.columns) store<T>(d_x + column * sizeof(T), values);
      if (HAS_RESIDUAL && p.d_residual && column < p.columns) {
        SumType<RESIDUAL> converted[WIDTH];
        UNROLL
        for (int i = 0; i < WIDTH; i++) converted[i] = values[i];
        store<RESIDUAL>(d_residual + column * sizeof(RESIDUAL), converted);
      }
    };
    UNROLL
    for (int v = 0; v < VECTORS; v++) {
      write(start + v * pitch, held[v], d_totals[v], weights[v], d_weights[v]);
      d_totals[v] = read_d_total(number + p.group_count, start + v * pitch);
    }
    NO_UNROLL
    for (u32 column = beyond; column < p.columns; column += pitch) {
      Real so_far[WIDTH] = {};
      if (p.partial && round) load<Real, WIDTH>(partial + column * sizeof(Real)).widen_to(so_far);
      write(column, read(number, column), read_d_total(number, column), read_weights(column), so_far);
      if (p.partial) store<Real>(partial + column * sizeof(Real), so_far);
    }
  }
  UNROLL
  for (int v = 0; v < VECTORS; v++) {
    const u32 column = start + v * pitch;
    if (p.partial && column < p.columns) store<Real>(partial + column * sizeof(Real), d_weights[v]);
  }
}
