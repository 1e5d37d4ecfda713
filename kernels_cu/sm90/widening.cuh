// Turns float8 tiles into float16 ones in shared memory, since wgmma cannot mix the two.
#include "common/mma.cuh"

// Where a tile's values land before they are widened: in its last panels.
template <class Item, int ROWS, int COLUMNS, class Wide>
DEVICE Tile<ROWS, COLUMNS, Item>& landing_place(Tile<ROWS, COLUMNS, Wide>& tile) {
  using Landed = Tile<ROWS, COLUMNS, Item>;
  return *reinterpret_cast<Landed*>(tile.bytes + sizeof(tile) - sizeof(Landed));
}

// One warp takes the rows from BEGIN to END. It reads some whole before it writes them.
template <int BEGIN, int END, int ROWS, int COLUMNS>
DEVICE void widen_in_place(Tile<ROWS, COLUMNS>& tile) {
  constexpr int PANELS = Tile<ROWS, COLUMNS>::PANELS, GROUPS = PANELS > 2 ? 1 : 2;  // of 8 rows
  static_assert(BEGIN % 16 == 0 && END % 16 == 0);
  const int row = lane_id() % 8, chunk = lane_id() / 8;
  const auto& landed = reinterpret_cast<const Tile<ROWS, (COLUMNS + 3) / 4, u32>&>(landing_place<e4m3>(tile));
  Vector<u32, 4> values[GROUPS][PANELS];
  auto read = [&](int first, int group, int panel) {
    values[group][panel] = landed.template read<4>(row, 4 * chunk, {first + 8 * group, panel * PANEL / 4});
  };
#pragma unroll 2
  for (int first = BEGIN; first < END; first += 8 * GROUPS) {
    UNROLL
    for (int i = 0; i < GROUPS * PANELS; i++) read(first, i / PANELS, i % PANELS);
    __syncwarp();
    UNROLL
    for (int i = 0; i < 2 * GROUPS * PANELS; i++) {
      const int group = i / 2 / PANELS, panel = i / 2 % PANELS;
      const uint2 low = widen_float8_word(values[group][panel][i % 2 * 2]),
                  high = widen_float8_word(values[group][panel][i % 2 * 2 + 1]);
      store_chunk(tile.address(first + 8 * group, panel) + swizzled(row, 2 * chunk + i % 2),
                  {low.x, low.y, high.x, high.y});
    }
  }
}

// Scales a warp's 16 rows of bfloat16 by powers of two into float16's range, and converts them. `factors`
// are what the products of a thread's two rows must then be multiplied by.
template <int ROWS, int COLUMNS, class Item>
DEVICE void convert_to_float16(Tile<ROWS, COLUMNS, Item>& tile, int first_row, float (&factors)[2]) {
  auto low = [](u32 pair) { return __uint_as_float(pair << 16); };
  auto high = [](u32 pair) { return __uint_as_float(pair & 0xffff0000); };
  float largest[2] = {}, scales[2];
#pragma unroll 4
  for (int step = 0; step < COLUMNS / 16; step++) {
    const Block block = load_block<Role::LEFT>(tile, first_row, step);
    UNROLL
    for (int i = 0; i < 4; i++)
      largest[i % 2] =
          fmax(largest[i % 2], fmax(fabs(low(block.quarters[i])), fabs(high(block.quarters[i]))));
  }
  UNROLL
  for (int half = 0; half < 2; half++) {
    for (int lanes = 1; lanes < 4; lanes *= 2)
      largest[half] = fmax(largest[half], __shfl_xor_sync(ALL_LANES, largest[half], lanes));
    scales[half] = scale_for_float16(largest[half], factors[half]);
  }
#pragma unroll 4
  for (int step = 0; step < COLUMNS / 16; step++) {
    Block block = load_block<Role::LEFT>(tile, first_row, step);
    UNROLL
    for (int i = 0; i < 4; i++) {
      u32& pair = block.quarters[i];
      pair = narrow_pair<f16>(low(pair) * scales[i % 2], high(pair) * scales[i % 2]);
    }
    __syncwarp();
    char* const rows = tile.bytes + step / 4 * tile.PANEL_BYTES + first_row * 128;
    store_block(*reinterpret_cast<Tile<16, PANEL>*>(rows), step % 4, block);
  }
}
