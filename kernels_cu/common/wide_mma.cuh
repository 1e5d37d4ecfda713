// Products of 16 x 16 blocks in float32 and float64, on tensor cores and to the type's own accuracy.
#include "common/mma.cuh"

// A thread has rows lane / 4 and eight further down, and four of the 16 places that are summed over. Which
// four does not matter, so long as both operands agree.
template <class Real>
struct WideBlock {
  Real at[2][4];
};

// TF32 keeps 11 bits of a float32, so each value is split in two.
struct SplitBlock {
  u32 high[2][4], low[2][4];

  SplitBlock() = default;
  DEVICE SplitBlock(const WideBlock<float>& block) {
    UNROLL
    for (int i = 0; i < 8; i++) {
      const float x = block.at[i / 4][i % 4];
      high[i / 4][i % 4] = (__float_as_uint(x) + 0x1000) & 0xffffe000;
      low[i / 4][i % 4] = __float_as_uint(x - __uint_as_float(high[i / 4][i % 4]));
    }
  }
};

#define MMA_16_8_8(TYPES, SUM, OPERAND)                                                                \
  asm("mma.sync.aligned.m16n8k8.row.col." TYPES                                                        \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                               \
      : SUM(d[0]), SUM(d[1]), SUM(d[2]), SUM(d[3])                                                     \
      : OPERAND(a[0][k]), OPERAND(a[1][k]), OPERAND(a[0][k + 1]), OPERAND(a[1][k + 1]), OPERAND(b[k]), \
        OPERAND(b[k + 1]))

DEVICE void add_product(float* d, const u32 (&a)[2][4], const u32 (&b)[4]) {
  UNROLL
  for (int k = 0; k < 4; k += 2) MMA_16_8_8("f32.tf32.tf32.f32", "+f", "r");
}

DEVICE void add_product(double* d, const double (&a)[2][4], const double (&b)[4]) {
#if ARCH >= 90
  UNROLL
  for (int k = 0; k < 4; k += 2) MMA_16_8_8("f64.f64.f64.f64", "+d", "d");
#else
  UNROLL
  for (int i = 0; i < 8; i++) {
    asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
        : "+d"(d[i % 2 * 2]), "+d"(d[i % 2 * 2 + 1])
        : "d"(a[i % 2][i / 2]), "d"(b[i / 2]));
  }
#endif
}
#undef MMA_16_8_8

// Adds left x right to the 16 columns of `sum` from 16 * step. Tensor cores round their sums towards zero,
// which would add up over a long row, so each block is summed apart, small terms first.
template <class T, int COLUMNS>
DEVICE void multiply_add(Accumulator<COLUMNS>& sum, int step, const SplitBlock& left,
                         const SplitBlock& right) {
  UNROLL
  for (int half = 0; half < 2; half++) {
    float part[4] = {};
    add_product(part, left.low, right.high[half]);
    add_product(part, left.high, right.low[half]);
    add_product(part, left.high, right.high[half]);
    UNROLL
    for (int i = 0; i < 4; i++) sum.values[step * 8 + half * 4 + i] += part[i];
  }
}

template <class T, int COLUMNS>
DEVICE void multiply_add(Accumulator<COLUMNS, double>& sum, int step, const WideBlock<double>& left,
                         const WideBlock<double>& right) {
  UNROLL
  for (int half = 0; half < 2; half++) add_product(sum.values + step * 8 + half * 4, left.at, right.at[half]);
}

// The operands of float32 and float64 products, from tiles of any type.
template <class Real>
struct WideOperands {
  using Operand = Choose<SAME<Real, float>, SplitBlock, WideBlock<Real>>;

  template <Role ROLE, class AnyTile>
  static DEVICE Operand load(const AnyTile& tile, u32 row, u32 step) {
    const u32 group = threadIdx.x % 32 / 4, quad_lane = threadIdx.x % 4, column = 16 * step;
    WideBlock<Real> block;
    UNROLL
    for (u32 i = 0; i < 8; i++) {
      const u32 half = i / 4, k = i % 4;
      [[maybe_unused]] const Corner rows = {int(row + 8 * half), int(column)};
      Real& x = block.at[half][k];
      if constexpr (ROLE == Role::RIGHT) {  // summed over in the order of an accumulator's columns
        x = widen(tile.template read<1>(2 * quad_lane + k % 2, group,
                                        {int(row + k / 2 * 8), int(column + 8 * half)})[0]);
      } else if constexpr (SAME<Real, double>) {
        x = widen(tile.template read<2>(group, 4 * quad_lane + k / 2 * 2, rows)[k % 2]);
      } else if constexpr (!AnyTile::SWIZZLED || !SAME<typename AnyTile::Item, float>) {
        x = widen(tile.template read<1>(group, 4 * k + quad_lane, rows)[0]);
      } else if (i % 4 == 0) {  // ldmatrix gives the same order, four values at a time
        const Block words = load_block<Role::LEFT>(tile, row, 2 * step + i / 4);
        UNROLL
        for (int j = 0; j < 4; j++) block.at[j % 2][i / 2 + j / 2] = __uint_as_float(words.quarters[j]);
      }
    }
    return block;
  }

  template <int COLUMNS>
  static DEVICE Operand from(Accumulator<COLUMNS, Real>& x, int step) {
    WideBlock<Real> block;
    UNROLL
    for (int i = 0; i < 8; i++) block.at[i / 4][i % 4] = x.at(i / 4, 4 * step + i % 4);
    return block;
  }

  template <int COLUMNS>
  static DEVICE void reorder_columns(Accumulator<COLUMNS, Real>&) {}
};
