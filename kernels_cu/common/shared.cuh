// Tiles of 16-bit values in shared memory, and asynchronous copies of rows into them.
#include "common/base.cuh"

extern __shared__ __align__(1024) char dynamic_shared[];

template <class Layout>
DEVICE Layout& shared_memory() {
  return *reinterpret_cast<Layout*>(dynamic_shared);
}

DEVICE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

constexpr int PANEL = 64, CHUNK = 8;  // columns: 128 and 16 bytes

// Stored as panels of 64 columns. A row's chunks are permuted by the row number, which keeps a column of
// chunks out of any one bank. This is the layout that TMA and wgmma call the 128-byte swizzle.
template <int ROWS, int COLUMNS>
struct alignas(1024) Tile {
  static constexpr int PANELS = (COLUMNS + PANEL - 1) / PANEL, PANEL_BYTES = ROWS * 128;
  char bytes[PANELS * PANEL_BYTES];

  DEVICE u32 address(int row = 0, int panel = 0) const {
    return shared_address(bytes) + panel * PANEL_BYTES + row * 128;
  }
};

// The bytes from the start of a panel to one of a row's eight chunks.
DEVICE u32 swizzled(int row, int chunk) { return row * 128 + (chunk ^ (row & 7)) * 16; }

// Copies 16 bytes, or writes zeros and reads nothing.
DEVICE void copy_async(u32 to, const void* from, bool zeros) {
  asm volatile(
      "{ .reg .pred zeros; setp.ne.b32 zeros, %2, 0;"
      "  cp.async.cg.shared.global.L2::128B [%0], [%1], 16, zeros; }" ::"r"(to),
      "l"(from), "r"(int(zeros))
      : "memory");
}

// Waits for this thread's copies.
DEVICE void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// The same, except for the copies between the last two calls of end_group.
DEVICE void end_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }
DEVICE void await_all_but_last_group() { asm volatile("cp.async.wait_group 1;" ::: "memory"); }

// For rows that are misaligned, strided, or not a whole number of chunks.
[[maybe_unused]] static __device__ __noinline__ void copy_elements(u32 to, const u16* row, int column,
                                                                   int columns, i64 stride) {
  u32 pairs[4] = {};
  UNROLL
  for (int i = 0; i < CHUNK; i++) {
    if (row && column + i < columns) pairs[i / 2] |= u32(row[(column + i) * stride]) << i % 2 * 16;
  }
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(pairs[0]), "r"(pairs[1]),
               "r"(pairs[2]), "r"(pairs[3])
               : "memory");
}

template <class Item>
DEVICE Item* from_lane(Item* pointer, int lane) {
  return reinterpret_cast<Item*>(__shfl_sync(ALL_LANES, reinterpret_cast<u64>(pointer), lane));
}

// One warp fills COUNT rows of a tile from `first_row`, a multiple of 8. Lane i knows where the i-th of them
// starts. Null rows, and columns from `columns` on, become zeros.
template <int COUNT, bool ALIGNED, class AnyTile>
DEVICE void gather_rows(AnyTile& tile, int first_row, int columns, i64 stride, const void* own_row) {
  const int chunk = lane_id() % 8, row_in_step = lane_id() / 8;
  const u32 absent = __ballot_sync(ALL_LANES, !own_row) >> row_in_step;
  UNROLL
  for (int step = 0; step < COUNT; step += 4) {
    const u16* row = from_lane(static_cast<const u16*>(own_row), step + row_in_step);
    UNROLL
    for (int panel = 0; panel < AnyTile::PANELS; panel++) {
      const int column = panel * PANEL + chunk * CHUNK;
      const u32 to = tile.address(first_row + step / 8 * 8, panel) + swizzled(step % 8 + row_in_step, chunk);
      if constexpr (ALIGNED) {
        copy_async(to, row + column, absent & 1 << step || column >= columns);
      } else {
        copy_elements(to, row, column, columns, stride);
      }
    }
  }
}
