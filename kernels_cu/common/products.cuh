// One warp's two matrix products, for every element type and card. A result is M_TILES accumulators of 16
// rows each, the M of mma.sync.
#include "common/float8_mma.cuh"
#include "common/wide_mma.cuh"

// T is the type of the left operand, and Stored that of the right. Beside float8, a 16-bit T is float16.
template <class T, class Stored>
using Operands = Choose<(sizeof(T) > 2), WideOperands<SumType<T>>,
                        Choose<SAME<Stored, e4m3>, Float8Operands, HalfOperands<T>>>;

#ifndef IN_GLOBAL_MEMORY
#define IN_GLOBAL_MEMORY 0
#endif

// Turing's tensor cores take only float16, and that only from shared memory.
template <class T>
constexpr bool ON_TENSOR_CORES = ARCH >= 80 || (SAME<T, f16> && !IN_GLOBAL_MEMORY);

// sums += left right^T, for rows of the tiles from multiples of 16. K_SPLITS warps can split the dimension
// that is summed over: each then takes every K_SPLITS-th run of 16 columns.
template <class T, int K_SPLITS = 1, int M_TILES, int N, class Left, class Right>
DEVICE void multiply_transposed(Accumulator<N, SumType<T>> (&sums)[M_TILES], const Left& left, int left_row,
                                const Right& right, int right_row, u32 split = 0) {
  using Kind = Operands<T, typename Right::Item>;
  constexpr int STEPS = Left::WIDTH / 16, OWN_STEPS = ceil_div(STEPS, K_SPLITS);
  constexpr int UNROLLED = !ON_TENSOR_CORES<T> ? 1 : sizeof(T) > 2 ? 2 : OWN_STEPS <= 18 ? OWN_STEPS : 4;
#pragma unroll UNROLLED
  for (u32 i = 0; i < OWN_STEPS; i++) {
    const u32 step = i * K_SPLITS | split % K_SPLITS;
    if (STEPS % K_SPLITS && step >= STEPS) break;
    if constexpr (ON_TENSOR_CORES<T>) {
      typename Kind::Operand lefts[M_TILES];
      UNROLL
      for (int m = 0; m < M_TILES; m++) {
        lefts[m] = Kind::template load<Role::LEFT>(left, left_row + 16 * m, step);
      }
      UNROLL
      for (int n = 0; n < N / 16; n++) {
        const auto block = Kind::template load<Role::RIGHT_TRANSPOSED>(right, right_row + 16 * n, step);
        UNROLL
        for (int m = 0; m < M_TILES; m++) multiply_add<T>(sums[m], n, lefts[m], block);
      }
    } else {
      NO_UNROLL
      for (u32 column = 16 * step; column < 16 * step + 16; column += 4) {
        UNROLL
        for (int j = 0; j < M_TILES * N / 2; j++) {
          auto& sum = sums[j / (N / 2)];
          const int half = j % 2, own = j % (N / 2) / 2;
          const auto a = left.template read<4>(left_row + j / (N / 2) * 16 + sum.row(half), column);
          const auto b =
              right.template read<4>(right_row + sum.first_column() + sum.column_step(own), column);
          SumType<T> part = 0;
          UNROLL
          for (int k = 0; k < 4; k++) part += widen(a[k]) * widen(b[k]);
          sum.at(half, own) += part;
        }
      }
    }
  }
}

// 16 rows of weights as a left operand. Narrowing them early frees half their registers.
template <class T, int K>
struct Weights {
  static constexpr bool NARROW = sizeof(T) == 2 && ON_TENSOR_CORES<T>;
  Choose<NARROW, LeftOperand<K>, Accumulator<K, SumType<T>>> kept;

  DEVICE void keep(const Accumulator<K, SumType<T>>& x) {
    if constexpr (NARROW) kept.template narrow_from<T>(x);
    if constexpr (!NARROW) kept = x;
  }

  DEVICE auto operand(int step) {
    if constexpr (NARROW) return kept.blocks[step];
    if constexpr (!NARROW) return WideOperands<SumType<T>>::from(kept, step);
  }
};

// sums += weights right, for N columns of the tile from a multiple of N. Call `reorder_columns` after the
// last.
template <class T, int M_TILES, int N, int K, class Right>
DEVICE void multiply_weights(Accumulator<N, SumType<T>> (&sums)[M_TILES], Weights<T, K> (&weights)[M_TILES],
                             const Right& right, int right_row, u32 right_column = 0) {
  using Kind = Operands<T, typename Right::Item>;
  if constexpr (ON_TENSOR_CORES<T>) {
    UNROLL
    for (int step = 0; step < K / 16; step++) {
      typename Kind::Operand lefts[M_TILES];
      UNROLL
      for (int m = 0; m < M_TILES; m++) lefts[m] = weights[m].operand(step);
      UNROLL
      for (int n = 0; n < N / 16; n++) {
        const auto block =
            Kind::template load<Role::RIGHT>(right, right_row + 16 * step, right_column / 16 + n);
        UNROLL
        for (int m = 0; m < M_TILES; m++) {
          multiply_add<T>(sums[m], n, lefts[m], block);
        }
      }
    }
  } else {
    NO_UNROLL
    for (int quad_lane = 0; quad_lane < 4; quad_lane++) {  // of the four lanes that hold a row of weights
      UNROLL
      for (int j = 0; j < M_TILES * K / 4; j++) {
        auto& sum = sums[j / (K / 4)];
        auto weight = [&](int half) {
          return __shfl_sync(ALL_LANES, weights[j / (K / 4)].kept.at(half, j % (K / 4)), quad_lane, 4);
        };
        const SumType<T> own[2] = {weight(0), weight(1)};
        const u32 row = right_row + 2 * quad_lane + sum.column_step(j % (K / 4));
        UNROLL
        for (int i = 0; i < N / 4; i += 2) {
          const auto pair =
              right.template read<2>(row, right_column + sum.first_column() + sum.column_step(i));
          UNROLL
          for (int k = 0; k < 4; k++) sum.at(k / 2, i + k % 2) += own[k / 2] * widen(pair[k % 2]);
        }
      }
    }
  }
}

// Puts the columns of a finished sum in the accumulator's order. Only float8 leaves them otherwise.
template <class T, class Stored, int N>
DEVICE void reorder_columns(Accumulator<N, SumType<T>>& sum) {
  if constexpr (ON_TENSOR_CORES<T>) Operands<T, Stored>::reorder_columns(sum);
}
