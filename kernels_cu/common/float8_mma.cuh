// The operands of 16-bit products whose right side is stored as float8, and widened in registers.
#include "common/mma.cuh"

template <class T>
struct Float8Operands {
  using Operand = Block;
  using WeightType = f16;  // float8 widens to it in one instruction

  // In A B^T a thread sums over four neighbouring columns, as they come from ldmatrix. In A B it gets two
  // neighbouring columns of B, which `settle` makes up for.
  template <Role ROLE, class AnyTile>
  static DEVICE Block load(const AnyTile& tile, u32 row, u32 step) {
    const u32 lane = threadIdx.x % 32;
    Block block;
    u32 *q = block.quarters, bytes[2];
    if constexpr (ROLE == Role::LEFT) {
      UNROLL
      for (int half = 0; half < 2; half++) {
        const auto four = tile.template read<4>(row + 8 * half + lane / 4, 16 * step + lane % 4 * 4);
        q[half] = reinterpret_cast<const u32*>(&four)[0],
        q[half + 2] = reinterpret_cast<const u32*>(&four)[1];
      }
      return block;
    }
    const u32 address = tile.address(row, step / 8) + (swizzled(lane % 16, 0) ^ step % 8 * 16);
#define LOAD(TRANSPOSE)                                                                \
  asm volatile("ldmatrix.sync.aligned.m8n8.x2" TRANSPOSE ".shared.b16 {%0, %1}, [%2];" \
               : "=r"(bytes[0]), "=r"(bytes[1])                                        \
               : "r"(address)                                                          \
               : "memory")
    if constexpr (ROLE == Role::RIGHT) LOAD(".trans");
    if constexpr (ROLE != Role::RIGHT) LOAD("");
#undef LOAD
    UNROLL
    for (int i = 0; i < 4; i++) {
      if constexpr (ROLE == Role::RIGHT) {
        q[i] = widen_float8_pair(__byte_perm(bytes[i % 2], 0, 0x3120) >> i / 2 * 16);
      } else {
        q[i] = widen_float8_pair(bytes[i / 2] >> i % 2 * 16);
        if (SAME<T, bf16>) q[i] = narrow_pair<bf16>(widen(f16{u16(q[i])}), widen(f16{u16(q[i] >> 16)}));
      }
    }
    return block;
  }

  template <int COLUMNS>
  static DEVICE Block from(Accumulator<COLUMNS>& x, int step) {
    return narrow_block<f16>(x, step);
  }

  // A B leaves the even ones of each 16 columns in the first eight places, and the odd ones in the last.
  template <int COLUMNS>
  static DEVICE void settle(Accumulator<COLUMNS>& x) {
    const int member = lane_id() % 4;
    UNROLL
    for (int i = 0; i < COLUMNS / 8; i++) {
      float settled[4];
      UNROLL
      for (int j = 0; j < 4; j++) {
        auto get = [&](int k) {
          return __shfl_sync(ALL_LANES, x.at(i % 2, i / 2 * 4 + j % 2 * 2 + k), j / 2 * 2 + member / 2, 4);
        };
        const float first = get(0), second = get(1);
        settled[j] = member % 2 ? second : first;
      }
      UNROLL
      for (int j = 0; j < 4; j++) x.at(i % 2, i / 2 * 4 + j) = settled[j];
    }
  }
};
