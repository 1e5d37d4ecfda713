// Transposes float8 tiles of V in shared memory, since eight-bit wgmma sums only along rows.
//
// Of each 16 keys, a lane's scores are those of 2t, 2t + 1, 2t + 8 and 2t + 9, where t = lane % 4. The left
// operand wants 4t to 4t + 3 from it. So V^T gets its keys in the order of the scores, and no weight moves.
#include "common/mma.cuh"

// One of two warps transposes the even or the odd runs of 16 columns, as `part` says, 32 rows at a time.
// Its reads queue behind those of wgmma, so it keeps AHEAD of them in flight.
template <int AHEAD, int ROWS, int COLUMNS>
DEVICE void transpose(Tile<COLUMNS, ROWS, e4m3>& to, const Tile<ROWS, COLUMNS, e4m3>& from, u32 part) {
  constexpr int STEPS = ROWS / 32, BLOCKS = STEPS * ceil_div(COLUMNS, 32);
  u32 lane = threadIdx.x;
  asm volatile("" : "+r"(lane));  // or else the addresses would stay in registers through the caller's loop
  lane %= 32;
  // ldmatrix gives a lane an even and an odd column. Half the lanes store the odd one first, so that the
  // eight rows of a matrix fall in different banks.
  const u32 first = lane < 16 ? 0x6420 : 0x7531, second = first ^ 0x1111;
  const u32 source = from.address() + swizzled(lane, part);
  const u32 target = to.address(16 * part) + swizzled(lane % 8 * 2 + (lane / 8 ^ lane / 4) % 2, lane / 16);
  u32 pairs[AHEAD][4];
  UNROLL
  for (int i = -AHEAD; i < BLOCKS; i++) {
    u32* q = pairs[(i + AHEAD) % AHEAD];
    if (const int step = i % STEPS, column = i / STEPS * 32; i >= 0 && (column + 16 < COLUMNS || part == 0)) {
      asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                       (target ^ step % 4 * 32) + step / 4 * to.PANEL_BYTES + column * 128),
                   "r"(__byte_perm(q[0], q[1], first)), "r"(__byte_perm(q[0], q[1], second)),
                   "r"(__byte_perm(q[2], q[3], first)), "r"(__byte_perm(q[2], q[3], second))
                   : "memory");
    }
    if (const int step = (i + AHEAD) % STEPS, column = (i + AHEAD) / STEPS * 32; i + AHEAD < BLOCKS) {
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(q[0]), "=r"(q[1]), "=r"(q[2]), "=r"(q[3])
                   : "r"((source ^ column % 128) + column / 128 * from.PANEL_BYTES + step * 32 * 128)
                   : "memory");
    }
  }
}
