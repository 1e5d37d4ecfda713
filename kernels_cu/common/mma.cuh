// Products of 16 x 16 blocks of 16-bit values, by one warp.
#include "common/float8.cuh"
#include "common/shared.cuh"

// A warp's 16 rows of a product, as both mma.sync and wgmma leave them. A thread holds two rows, lane / 4 and
// eight further down, and of every eight columns the two from 2 * (lane % 4).
template <int COLUMNS, class Real = float>
struct Accumulator {
  static constexpr int PER_ROW = COLUMNS / 4;
  Real values[COLUMNS / 2];

  // The i-th value of the thread's row `half`, which lies in column first_column() + column_step(i).
  DEVICE Real& at(int half, int i) { return values[i / 2 * 4 + half * 2 + i % 2]; }
  static DEVICE int row(int half) { return lane_id() / 4 + 8 * half; }
  static DEVICE int first_column() { return lane_id() % 4 * 2; }
  static DEVICE constexpr int column_step(int i) { return i / 2 * 8 + i % 2; }

  DEVICE void clear() {
    UNROLL
    for (int i = 0; i < COLUMNS / 2; i++) values[i] = 0;
  }
};

// An MMA operand in a warp's registers: 16 x 16 values of 16 bits, as four 8 x 8 quarters.
struct Block {
  u32 quarters[4];
};

// An accumulator's layout is the left operand's, so no value changes threads. A block of float8 is 32 columns
// wide, in the order that sm90/transposing.cuh describes.
template <class T, int COLUMNS>
DEVICE Block narrow_block(const Accumulator<COLUMNS>& x, int step) {
  Block block;
  UNROLL
  for (int i = 0; i < 4; i++) {
    if constexpr (SAME<T, e4m3>) {
      const float* own = x.values + 16 * step + i / 2 * 8 + i % 2 * 2;
      block.quarters[i] = e4m3_quad(own[0], own[1], own[4], own[5]);
    } else {
      block.quarters[i] = narrow_pair<T>(x.values[8 * step + 2 * i], x.values[8 * step + 2 * i + 1]);
    }
  }
  return block;
}

// 16 rows of a product's left operand, in registers.
template <int COLUMNS, class Item = u16>
struct LeftOperand {
  static constexpr int STEPS = ceil_div<int>(COLUMNS * sizeof(Item), 32);
  Block blocks[STEPS];

  template <class T>
  DEVICE void narrow_from(const Accumulator<COLUMNS>& x) {
    UNROLL
    for (int step = 0; step < STEPS; step++) blocks[step] = narrow_block<T>(x, step);
  }
};

// Split like this, and not by a shift, the high half costs no instruction.
DEVICE uint2 widen_float8_word(u32 word) {
  u16 low, high;
  asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(word));
  return {widen_float8_pair(low), widen_float8_pair(high)};
}

// Which operand a block is: A in A B, A in A^T B, B in A B, or B in A B^T.
enum class Role { LEFT, LEFT_TRANSPOSED, RIGHT, RIGHT_TRANSPOSED };

// The block of `tile` at `row`, a multiple of 8, and at column 16 * step.
template <Role ROLE, class AnyTile>
DEVICE Block load_block(const AnyTile& tile, int row, u32 step) {
  const int lane = lane_id();
  const u32 own = ROLE == Role::LEFT_TRANSPOSED || ROLE == Role::RIGHT_TRANSPOSED
                      ? swizzled(lane / 16 * 8 + lane % 8, lane / 8 % 2)
                      : swizzled(lane % 16, lane / 16);
  const u32 address = tile.address(row, step / 4) + (own ^ step % 4 * 32);
  Block block;
  u32* q = block.quarters;
  if constexpr (ROLE == Role::RIGHT || ROLE == Role::LEFT_TRANSPOSED) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(q[0]), "=r"(q[1]), "=r"(q[2]), "=r"(q[3])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(q[0]), "=r"(q[1]), "=r"(q[2]), "=r"(q[3])
                 : "r"(address)
                 : "memory");
  }
  return block;
}

// Some rows of a tile, kept in a warp's registers to be a left operand.
template <int ROWS, int COLUMNS>
struct RegisterTile {
  static constexpr int WIDTH = COLUMNS;
  Block blocks[ROWS / 16][COLUMNS / 16];

  template <class AnyTile>
  DEVICE RegisterTile(const AnyTile& tile, int first_row) {
    UNROLL
    for (int i = 0; i < ROWS / 16; i++) {
      UNROLL
      for (int step = 0; step < COLUMNS / 16; step++)
        blocks[i][step] = load_block<Role::LEFT>(tile, first_row + 16 * i, step);
    }
  }
};

template <Role ROLE, int ROWS, int COLUMNS>
DEVICE Block load_block(const RegisterTile<ROWS, COLUMNS>& tile, int row, u32 step) {
  static_assert(ROLE == Role::LEFT);
  return tile.blocks[row / 16][step];
}

// Puts a block in the first 16 rows of `tile`, at column 16 * step of its first panel.
template <class AnyTile>
DEVICE void store_block(AnyTile& tile, int step, const Block& block) {
  const int lane = lane_id();
  const u32* q = block.quarters;
#if ARCH >= 90
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                   tile.address() + (swizzled(lane % 16, lane / 16) ^ step * 32)),
               "r"(q[0]), "r"(q[1]), "r"(q[2]), "r"(q[3])
               : "memory");
#else
  UNROLL
  for (int i = 0; i < 4; i++) {
    const u32 address = tile.address() + swizzled(lane / 4 + i % 2 * 8, 2 * step + i / 2) + lane % 4 * 4;
    asm volatile("st.shared.b32 [%0], %1;" ::"r"(address), "r"(q[i]) : "memory");
  }
#endif
}

// Adds left x right to the 16 columns of `sum` from 16 * step.
template <class T, int COLUMNS>
DEVICE void multiply_add(Accumulator<COLUMNS>& sum, int step, const Block& left, const Block& right) {
#define MMA(TYPE)                                                            \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  UNROLL
  for (int half = 0; half < 2; half++) {
    float* d = sum.values + step * 8 + half * 4;
    const u32 *a = left.quarters, *b = right.quarters + half * 2;
    if constexpr (ARCH >= 80 && SAME<T, f16>) MMA("f16");
    if constexpr (ARCH >= 80 && SAME<T, bf16>) MMA("bf16");
    if constexpr (ARCH < 80) {
      static_assert(SAME<T, f16>);
      UNROLL
      for (int k = 0; k < 2; k++) {
        asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, "
            "%3};"
            : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
            : "r"(a[2 * k]), "r"(a[2 * k + 1]), "r"(b[k]));
      }
    }
  }
#undef MMA
}

// How products.cuh gets the operands of a 16-bit product.
template <class T>
struct HalfOperands {
  using Operand = Block;

  template <Role ROLE, class AnyTile>
  static DEVICE Block load(const AnyTile& tile, u32 row, u32 step) {
    return load_block<ROLE>(tile, row, step);
  }

  template <int COLUMNS>
  static DEVICE void reorder_columns(Accumulator<COLUMNS>&) {}
};
