// The operands of products whose right side is stored as float8. They are float16, to which float8 widens in
// one instruction.
#include "common/mma.cuh"

struct Float8Operands {
  using Operand = Block;

  // One warp makes a row of a 16-bit tile fit to be the left side of A B^T, and returns what the products
  // must be multiplied by. The row is scaled by a power of two into float16's range, and its columns are put
  // in the order in which ldmatrix deals out bytes: four neighbours to a thread.
  template <int ROWS, int COLUMNS, class T>
  static DEVICE float prepare_left(Tile<ROWS, COLUMNS, T>& tile, int row) {
    constexpr int PANELS = Tile<ROWS, COLUMNS, T>::PANELS;
    const int lane = lane_id();
    float pairs[PANELS][2];
    int largest = 0;
    UNROLL
    for (int i = 0; i < PANELS; i++) {
      tile.template read<2>(row, PANEL * i + lane / 8 * 16 + lane % 4 * 4 + lane / 4 % 2 * 2)
          .widen_to(pairs[i]);
      largest = max(largest, __float_as_int(fmaxf(fabsf(pairs[i][0]), fabsf(pairs[i][1]))));
    }
    float inverse;
    const float scale = scale_for_float16(__int_as_float(warp_max(largest)), inverse);
    __syncwarp();
    UNROLL
    for (int i = 0; i < PANELS; i++) {
      reinterpret_cast<u32*>(tile.bytes + i * tile.PANEL_BYTES + swizzled(row, lane / 4))[lane % 4] =
          narrow_pair<f16>(pairs[i][0] * scale, pairs[i][1] * scale);
    }
    return inverse;
  }

  // In A B a thread gets two neighbouring columns of B, which reorder_columns() makes up for.
  template <Role ROLE, class AnyTile>
  static DEVICE Block load(const AnyTile& tile, u32 row, u32 step) {
    return ROLE == Role::LEFT ? load_block<ROLE>(tile, row, step) : load_right<ROLE>(tile, row, step);
  }

  template <Role ROLE, class AnyTile>
  static DEVICE Block load_right(const AnyTile& tile, u32 row, u32 step) {
    const u32 lane = threadIdx.x % 32;
    Block block;
    u32 *q = block.quarters, bytes[2];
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
    for (int i = 0; i < 2; i++) {
      constexpr bool ACROSS = ROLE == Role::RIGHT;
      const uint2 pairs = widen_float8_word(ACROSS ? __byte_perm(bytes[i], 0, 0x3120) : bytes[i]);
      q[ACROSS ? i : 2 * i] = pairs.x, q[ACROSS ? i + 2 : 2 * i + 1] = pairs.y;
    }
    return block;
  }

  // A B leaves the even ones of each 16 columns in the first eight places, and the odd ones in the last.
  template <int COLUMNS>
  static DEVICE void reorder_columns(Accumulator<COLUMNS>& x) {
    const int quad_lane = lane_id() % 4;
    UNROLL
    for (int i = 0; i < COLUMNS / 8; i++) {
      float reordered[4];
      UNROLL
      for (int j = 0; j < 4; j++) {
        auto get = [&](int k) {
          return __shfl_sync(ALL_LANES, x.at(i % 2, i / 2 * 4 + j % 2 * 2 + k), j / 2 * 2 + quad_lane / 2, 4);
        };
        const float first = get(0), second = get(1);
        reordered[j] = quad_lane % 2 ? second : first;
      }
      UNROLL
      for (int j = 0; j < 4; j++) x.at(i % 2, i / 2 * 4 + j) = reordered[j];
    }
  }
};
