// Turns a warp's 16 rows from the accumulator's layout into whole 16-byte chunks, a panel at a time.
#include "common/mma.cuh"

using Staging = Tile<16, PANEL>;

// Calls `store(i, column, chunk)` for a lane's chunks, which are in the rows 4 * i + lane / 8. The last
// panel's may lie past N.
template <int N, class Store>
DEVICE void store_in_chunks(const LeftOperand<N>& values, Staging& staging, Store store) {
  int chunk = threadIdx.x;
  // Hides `chunk` from the compiler, which would otherwise keep the addresses in registers through the
  // caller's main loop. Narrower accumulators leave enough registers for that.
  if (N >= 128) asm volatile("" : "+r"(chunk));
  chunk &= 7;
  UNROLL
  for (int first = 0; first < N; first += PANEL) {
    UNROLL
    for (int step = 0; step < 4 && first + 16 * step < N; step++) {
      store_block(staging, step, values.blocks[first / 16 + step]);
    }
    __syncwarp();
    uint4 chunks[4];
    UNROLL
    for (int i = 0; i < 4; i++) {
      chunks[i] = reinterpret_cast<const uint4&>(staging.bytes[swizzled(4 * i + lane_id() / 8, chunk)]);
    }
    __syncwarp();
    UNROLL
    for (int i = 0; i < 4; i++) store(i, first + chunk * CHUNK, chunks[i]);
  }
}
