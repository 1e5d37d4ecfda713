// Tiles in shared memory, and asynchronous copies of rows into them.
#include "common/numeric.cuh"

extern __shared__ __align__(1024) char dynamic_shared[];

template <class Layout>
DEVICE Layout& shared_memory() {
  return *reinterpret_cast<Layout*>(dynamic_shared);
}

DEVICE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

[[maybe_unused]] constexpr int PANEL = 64, CHUNK = 8;  // 16-bit columns: 128 and 16 bytes

// The corner of a block in a tile. Its row is a multiple of 8, and its column of a power of two no less than
// its width.
struct Corner {
  int row, column;
};

// Stored as panels 128 bytes wide. A row's chunks are permuted by the row number, which keeps a column of
// chunks out of any one bank. This is the layout that TMA and wgmma call the 128-byte swizzle.
template <int ROWS, int COLUMNS, class Element = u16>
struct alignas(1024) Tile {
  using Item = Element;
  static constexpr bool SWIZZLED = true;
  static constexpr int WIDTH = COLUMNS, PANELS = (COLUMNS * sizeof(Item) + 127) / 128,
                       PANEL_BYTES = ROWS * 128;
  char bytes[PANELS * PANEL_BYTES];

  DEVICE u32 address(int row = 0, int panel = 0) const {
    return shared_address(bytes) + panel * PANEL_BYTES + row * 128;
  }

  // Reads N items from a column that is a multiple of N, in the block at `corner`. Offsets that are known at
  // compile time belong in `corner`, where they cost no instruction.
  template <int N>
  DEVICE Vector<Item, N> read(u32 row, u32 column, Corner corner = {}) const {
    constexpr int PIECE = N * sizeof(Item) > 16 ? 16 / sizeof(Item) : N;
    Vector<Item, N> items;
    UNROLL
    for (int i = 0; i < N; i += PIECE) {
      const u32 at = (column + i) * sizeof(Item), skip = corner.column * sizeof(Item);
      const char* block = bytes + skip / 128 * PANEL_BYTES + corner.row * 128;
      const char* piece =
          block + (at / 128 * PANEL_BYTES + row * 128 + (at % 128 ^ row % 8 * 16) ^ skip % 128);
      reinterpret_cast<Vector<Item, PIECE>&>(items.items[i]) =
          *reinterpret_cast<const Vector<Item, PIECE>*>(piece);
    }
    return items;
  }
};

// Stands in for a tile that is too large for shared memory: the rows are read from global memory.
template <int ROWS, int COLUMNS, class Element>
struct alignas(1024) GlobalTile {
  using Item = Element;
  static constexpr bool SWIZZLED = false;
  static constexpr int WIDTH = COLUMNS;
  struct alignas(16) {
    const Item* start;
    i64 stride;
    int columns;
  } rows[ROWS];

  template <int N>
  DEVICE Vector<Item, N> read(u32 row, u32 column, Corner corner = {}) const {
    row += corner.row, column += corner.column;
    Vector<Item, N> items = {};
    UNROLL
    for (int i = 0; i < N; i++) {
      if (column + i < rows[row].columns) items.items[i] = rows[row].start[(column + i) * rows[row].stride];
    }
    return items;
  }
};

// The bytes from the start of a panel to one of a row's eight chunks.
DEVICE u32 swizzled(int row, int chunk) { return row * 128 + (chunk ^ (row & 7)) * 16; }

DEVICE void store_chunk(u32 to, uint4 chunk) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(chunk.x), "r"(chunk.y), "r"(chunk.z),
               "r"(chunk.w)
               : "memory");
}

// A kernel that reads its keys once sets EVICT_FIRST, so that they do not push its partial states out of L2.
#ifndef EVICT_FIRST
#define EVICT_FIRST 0
#endif

#if EVICT_FIRST
#define WITH_POLICY(OPERATION, OPERANDS)                                                   \
  "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;" OPERATION \
  ".L2::cache_hint" OPERANDS ", policy; }"
#else
#define WITH_POLICY(OPERATION, OPERANDS) OPERATION OPERANDS ";"
#endif

#if ARCH >= 80
// Copies 16 bytes, or writes zeros and reads nothing.
DEVICE void copy_async(u32 to, const void* from, bool zeros) {
  asm volatile("{ .reg .pred zeros; setp.ne.b32 zeros, %2, 0;" WITH_POLICY(
                   "cp.async.cg.shared.global", ".L2::128B [%0], [%1], 16, zeros") "}" ::"r"(to),
               "l"(from), "r"(int(zeros))
               : "memory");
}

// Reads only the first `count` of the 16 bytes, and writes zeros after them.
DEVICE void copy_first_bytes(u32 to, const void* from, int count) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(count)
               : "memory");
}

// Waits for this thread's copies.
DEVICE void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// The same, except for the copies between the last two calls of end_group.
DEVICE void end_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }
DEVICE void await_all_but_last_group() { asm volatile("cp.async.wait_group 1;" ::: "memory"); }
#else  // copies pass through registers, and are done at once
DEVICE void copy_async(u32 to, const void* from, bool zeros) {
  store_chunk(to, zeros ? uint4{} : __ldcg(static_cast<const uint4*>(from)));
}
DEVICE void await_copies() {}
DEVICE void end_group() {}
DEVICE void await_all_but_last_group() {}
#endif

// As copy_async, for 4, 8 or 16 bytes.
template <int BYTES>
DEVICE void copy_piece(u32 to, const void* from, bool zeros) {
  if constexpr (BYTES == 16) {
    copy_async(to, from, zeros);
  } else if constexpr (ARCH >= 80) {
    asm volatile(
        "{ .reg .pred zeros; setp.ne.b32 zeros, %2, 0;"
        "  cp.async.ca.shared.global.L2::128B [%0], [%1], %3, zeros; }" ::"r"(to),
        "l"(from), "r"(int(zeros)), "n"(BYTES)
        : "memory");
  } else {
    using Piece = Vector<u32, BYTES / 4>;
    *static_cast<Piece*>(__cvta_shared_to_generic(to)) = zeros ? Piece{} : *static_cast<const Piece*>(from);
  }
}

template <int BYTES>
DEVICE void copy_in_pieces(u32 to, const char* from, int bytes_left) {
  UNROLL
  for (int i = 0; i < 16; i += BYTES) copy_piece<BYTES>(to + i, from + i, i >= bytes_left);
}

// For rows that are misaligned, strided, or not a whole number of chunks. Most are still whole words, and
// those are copied asynchronously.
//
// The whole warp takes one branch. Where it diverged, NVRTC 13.0's assembler let one branch overwrite the
// uniform register from which another had yet to read `stride`.
template <class Item>
__device__ __noinline__ void copy_elements(u32 to, const Item* row, int column, int columns, i64 stride) {
  const int bytes_left = row ? (columns - column) * int(sizeof(Item)) : 0;
  const u32 misfit = u32(reinterpret_cast<u64>(row)) | columns * sizeof(Item) | (stride != 1);
  const char* const from = reinterpret_cast<const char*>(row + column);
  if (__all_sync(ALL_LANES, misfit % 8 == 0)) return copy_in_pieces<8>(to, from, bytes_left);
  if (__all_sync(ALL_LANES, misfit % 4 == 0)) return copy_in_pieces<4>(to, from, bytes_left);
  Vector<Item, 16 / sizeof(Item)> chunk = {};
  UNROLL
  for (int i = 0; i < 16 / sizeof(Item); i++) {
    if (row && column + i < columns) chunk.items[i] = row[(column + i) * stride];
  }
  store_chunk(to, reinterpret_cast<const uint4&>(chunk));
}

template <class Item>
DEVICE Item* from_lane(Item* pointer, int lane) {
  return reinterpret_cast<Item*>(__shfl_sync(ALL_LANES, reinterpret_cast<u64>(pointer), lane));
}

// One warp fills COUNT rows of a tile from `first_row`, a multiple of 8. Lane i knows where the i-th of them
// starts. Null rows, and columns from `columns` on, become zeros.
template <int COUNT, bool ALIGNED, class AnyTile>
DEVICE void gather_rows(AnyTile& tile, int first_row, int columns, i64 stride, const void* own_row) {
  using Item = typename AnyTile::Item;
  if constexpr (!AnyTile::SWIZZLED) {
    if (lane_id() < COUNT)
      tile.rows[first_row + lane_id()] = {static_cast<const Item*>(own_row), stride, own_row ? columns : 0};
  } else {
    const int chunk = lane_id() % 8, row_in_step = lane_id() / 8;
    const u32 absent = __ballot_sync(ALL_LANES, !own_row) >> row_in_step;
    UNROLL
    for (int step = 0; step < COUNT; step += 4) {
      const Item* row = from_lane(static_cast<const Item*>(own_row), step + row_in_step);
      UNROLL
      for (int panel = 0; panel < AnyTile::PANELS; panel++) {
        const int column = (panel * 8 + chunk) * int(16 / sizeof(Item));
        const u32 to =
            tile.address(first_row + step / 8 * 8, panel) + swizzled(step % 8 + row_in_step, chunk);
        if constexpr (ALIGNED) {
          copy_async(to, row + column, absent & 1 << step || column >= columns);
        } else {
          copy_elements(to, row, column, columns, stride);
        }
      }
    }
  }
}

// The same for consecutive rows, with no shuffles to wait for. The tile's row 0 is `row` strides from
// `origin`. Rows before `begin` or from `end` on, which must not be less, become zeros.
template <int COUNT, bool ALIGNED, class AnyTile, class Item>
DEVICE void copy_rows(AnyTile& tile, int first_row, int columns, const i64 (&strides)[4], const Item* origin,
                      int row, int begin, int end) {
  constexpr bool DIRECT = ALIGNED && AnyTile::SWIZZLED;
  const int chunk = lane_id() % 8, own = DIRECT ? lane_id() / 8 : lane_id() % COUNT;
  row += first_row + own;
  const Item* from = origin + row * strides[1];
  if constexpr (DIRECT) {
    UNROLL
    for (int step = 0; step < COUNT; step += 4, from += 4 * strides[1]) {
      const bool absent = u32(row - begin + step) >= u32(end - begin);
      UNROLL
      for (int panel = 0; panel < AnyTile::PANELS; panel++) {
        const int column = (panel * 8 + chunk) * int(16 / sizeof(Item));
        const u32 to = tile.address(first_row + step / 8 * 8, panel) + swizzled(step % 8 + own, chunk);
        copy_async(to, from + column, absent || column >= columns);
      }
    }
  } else {
    gather_rows<COUNT, ALIGNED>(tile, first_row, columns, strides[3],
                                row >= begin && row < end ? from : nullptr);
  }
}
