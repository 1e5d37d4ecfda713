// Asynchronous matrix products of a warpgroup: four warps with 16 rows each.
#include "common/mma.cuh"

// How wgmma finds an operand in shared memory.
struct Descriptor {
  u32 low;

  template <class AnyTile>
  DEVICE explicit Descriptor(const AnyTile& tile, Corner at = {})
      : low((tile.address(at.row, u32(at.column) / PANEL) & 0x3ffff) >> 4 | AnyTile::PANEL_BYTES >> 4 << 16) {
  }

  // The upper half says: 1024 bytes from one group of eight rows to the next, and the 128-byte swizzle.
  DEVICE u64 plus(int bytes) const {
    u64 bits;
    asm("mov.b64 %0, {%1, 0x40000040};" : "=l"(bits) : "r"(low + (bytes >> 4)));
    return bits;
  }
};

// An asm statement must spell out each register, so wgmma.py generates these for the widths in use:
//   wgmma_transposed(sum, left, right, add)   sum = left right^T, plus sum if `add`
//   wgmma_add(sum, left, right, add)          sum = left right, likewise
// `right` is a descriptor. `left` is a Block or a descriptor, which for wgmma_add is that of left^T. In eight
// bits, wgmma_add too takes right^T.
WGMMA_FUNCTIONS

// Stops the compiler from moving uses of an accumulator across this point.
template <int COLUMNS>
DEVICE void pin(Accumulator<COLUMNS>& x) {
  UNROLL
  for (int i = 0; i < COLUMNS / 2; i++) asm volatile("" : "+f"(x.values[i])::"memory");
}

template <int COLUMNS, class Item>
DEVICE void pin(LeftOperand<COLUMNS, Item>& x) {
  UNROLL
  for (int i = 0; i < 4 * x.STEPS; i++) asm volatile("" : "+r"(x.blocks[i / 4].quarters[i % 4])::"memory");
}

DEVICE void begin_product() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_product() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until at most the PENDING latest products are in flight. `result` belongs to an earlier one.
template <int PENDING, int COLUMNS>
DEVICE void await_product(Accumulator<COLUMNS>& result) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
  pin(result);
}

template <class AnyTile>
DEVICE constexpr int column_bytes(int step) {
  return step / 4 * AnyTile::PANEL_BYTES + step % 4 * 32;
}

// Starts result = left right^T, for 64 rows of `left` and N of `right`.
template <int N, int K, int LEFT_ROWS, int RIGHT_ROWS, class Item>
DEVICE void issue_transposed(Accumulator<N>& result, const Tile<LEFT_ROWS, K, Item>& left,
                             const Tile<RIGHT_ROWS, K, Item>& right, int left_row = 0, int right_row = 0) {
  const Descriptor a(left, {left_row}), b(right, {right_row});
  begin_product();
  UNROLL
  for (int step = 0; step < LeftOperand<K, Item>::STEPS; step++) {
    wgmma_transposed(result, a.plus(column_bytes<Tile<LEFT_ROWS, K>>(step)),
                     b.plus(column_bytes<Tile<RIGHT_ROWS, K>>(step)), step > 0);
  }
  commit_product();
}

template <int N, int K, class Item>
DEVICE void issue_transposed(Accumulator<N>& result, const LeftOperand<K, Item>& left,
                             const Tile<N, K, Item>& right) {
  const Descriptor b(right);
  begin_product();
  UNROLL
  for (int step = 0; step < LeftOperand<K, Item>::STEPS; step++) {
    wgmma_transposed(result, left.blocks[step], b.plus(column_bytes<Tile<N, K>>(step)), step > 0);
  }
  commit_product();
}

// Starts sum += left right, for K rows and N columns of `right`.
template <int N, int K, class AnyTile>
DEVICE void issue_add(Accumulator<N>& sum, const LeftOperand<K>& left, const AnyTile& right, Corner at = {}) {
  const Descriptor b(right, at);
  pin(sum);
  begin_product();
  UNROLL
  for (int step = 0; step < K / 16; step++) wgmma_add(sum, left.blocks[step], b.plus(step * 16 * 128));
  commit_product();
}

// The same in float8, given right^T.
template <int N, int K>
DEVICE void issue_add(Accumulator<N>& sum, const LeftOperand<K, e4m3>& left, const Tile<N, K, e4m3>& right) {
  const Descriptor b(right);
  pin(sum);
  begin_product();
  UNROLL
  for (int step = 0; step < K / 32; step++)
    wgmma_add(sum, left.blocks[step], b.plus(column_bytes<Tile<N, K>>(step)));
  commit_product();
}

// Starts result = left^T right, for K rows and 64 columns of `left`, and N columns of `right`.
template <int N, int K, int COLUMNS, class AnyTile>
DEVICE void issue_left_transposed(Accumulator<N>& result, const AnyTile& left, Corner at,
                                  const Tile<K, COLUMNS>& right, int right_column) {
  const Descriptor a(left, at), b(right, {0, right_column});
  begin_product();
  UNROLL
  for (int step = 0; step < K / 16; step++) {
    wgmma_add(result, a.plus(step * 16 * 128), b.plus(step * 16 * 128), step > 0);
  }
  commit_product();
}

// The producer warpgroup gives up registers, and the consumer warpgroups take them.
template <int COUNT>
DEVICE void shrink_registers_to() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}
template <int COUNT>
DEVICE void grow_registers_to() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}
