// A warp's rows of the bias and the mask, copied to shared memory one tile ahead of their use.
#include "attention/shared/score.cuh"

struct StagedEntries {
#if BIASED
  Tile<16, KEYS, Bias> bias;
#endif
#if MASK
  Tile<16, KEYS, u8> mask;
#endif

  DEVICE void request(const AttentionParams& p, const Work& work, int first_row, int tile) {
    const Row row(p, work, first_row + lane_id() % 16);
    const int query = work.token + row.token, first = tile * KEYS, columns = p.batch.capacity - first;
    __syncwarp();  // every lane has read the tile before
#if BIASED
    gather_rows<16, true>(bias, 0, columns, 1, p.bias.at<const Bias>(work.sequence, row.head, query) + first);
#endif
#if MASK
    gather_rows<16, true>(mask, 0, columns, 1, p.mask.at<const u8>(work.sequence, row.head, query) + first);
#endif
  }

  DEVICE const StagedEntries& wait() const {
    await_copies();
    __syncwarp();
    return *this;
  }

  // For a thread's i-th column.
  DEVICE Entry operator()(const AttentionParams&, const Work&, const Row&, int, int half, int i) const {
    const u32 group = threadIdx.x % 32 / 4, quad_lane = threadIdx.x % 4;
    const int row = 8 * half, column = i / 2 * 8;
    Entry entry = {0, true};
#if BIASED
    entry.bias = widen(bias.read<2>(group, 2 * quad_lane, {row, column})[i % 2]);
#endif
#if MASK
    entry.visible =
        reinterpret_cast<const Tile<16, KEYS / 2>&>(mask).read<1>(group, quad_lane, {row, column / 2})[0] &
        0xff << i % 2 * 8;
#endif
    return entry;
  }
};
