// Asynchronous matrix products of a warpgroup: four warps with 16 rows each.
#include "common/mma.cuh"

// How wgmma finds an operand in shared memory.
struct Descriptor {
  u32 low;

  template <class AnyTile>
  DEVICE explicit Descriptor(const AnyTile& tile, int first_row = 0)
      : low((tile.address(first_row) & 0x3ffff) >> 4 | AnyTile::PANEL_BYTES >> 4 << 16) {}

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
// `right` is a descriptor. `left` is a Block or a descriptor, which for wgmma_add is that of left^T.
WGMMA_FUNCTIONS

// Stops the compiler from moving uses of an accumulator across this point.
template <int COLUMNS>
DEVICE void pin(Accumulator<COLUMNS>& x) {
  UNROLL
  for (int i = 0; i < COLUMNS / 2; i++) asm volatile("" : "+f"(x.values[i])::"memory");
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

// Starts result = left right^T, for the 64 rows of `left` from `first_row`.
template <int M, int N, int K>
DEVICE void issue_transposed(Accumulator<N>& result, const Tile<M, K>& left, const Tile<N, K>& right,
                             int first_row = 0) {
  const Descriptor a(left, first_row), b(right);
  begin_product();
  UNROLL
  for (int step = 0; step < K / 16; step++) {
    wgmma_transposed(result, a.plus(column_bytes<Tile<M, K>>(step)), b.plus(column_bytes<Tile<N, K>>(step)),
                     step > 0);
  }
  commit_product();
}

template <int N, int K>
DEVICE void issue_transposed(Accumulator<N>& result, const LeftOperand<K>& left, const Tile<N, K>& right) {
  const Descriptor b(right);
  begin_product();
  UNROLL
  for (int step = 0; step < K / 16; step++) {
    wgmma_transposed(result, left.blocks[step], b.plus(column_bytes<Tile<N, K>>(step)), step > 0);
  }
  commit_product();
}

// Starts sum += left right.
template <int N, int K>
DEVICE void issue_add(Accumulator<N>& sum, const LeftOperand<K>& left, const Tile<K, N>& right) {
  const Descriptor b(right);
  pin(sum);
  begin_product();
  UNROLL
  for (int step = 0; step < K / 16; step++) wgmma_add(sum, left.blocks[step], b.plus(step * 16 * 128));
  commit_product();
}

// Starts result = left^T right, for the 64 columns in one panel of `left`.
template <int M, int N, int K>
DEVICE void issue_left_transposed(Accumulator<N>& result, const Tile<K, M>& left, int panel,
                                  const Tile<K, N>& right) {
  const Descriptor a(left), b(right);
  begin_product();
  UNROLL
  for (int step = 0; step < K / 16; step++) {
    wgmma_add(result, a.plus(panel * left.PANEL_BYTES + step * 16 * 128), b.plus(step * 16 * 128), step > 0);
  }
  commit_product();
}

// A warpgroup that only loads gives up registers, and those that multiply take them.
template <int COUNT>
DEVICE void shrink_registers_to() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}
template <int COUNT>
DEVICE void grow_registers_to() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}
