// A warp's rows of the bias and the mask, copied to shared memory one tile ahead of their use.
#include "attention/shared/score.cuh"

struct StagedEntries {
#if BIASED
  Tile<16, KEYS, Bias> bias_tile;
#endif
#if MASK
  Tile<16, KEYS, u8> mask_tile;
#endif

  DEVICE void request(const AttentionParams& p, const Work& work, int first_row, TileCursor at) {
    if (!HAS_BIAS && at.is_full()) return;
    const Row row(p, work, first_row + lane_id() % 16);
    const int query = work.token + row.token, first = at.tile * KEYS, columns = p.batch.capacity - first;
    __syncwarp();  // every lane has read the tile before
#if BIASED
    gather_rows<16, true>(bias_tile, 0, columns, 1,
                          p.bias.at<const Bias>(work.sequence, row.head, query) + first);
#endif
#if MASK
    if (at.is_full()) return;
    gather_rows<16, true>(mask_tile, 0, columns, 1,
                          p.mask.at<const u8>(work.sequence, row.head, query) + first);
#endif
  }

  DEVICE const StagedEntries& wait() const {
    await_copies();
    __syncwarp();
    return *this;
  }

  // As those of DirectEntries.
  DEVICE Real bias(const AttentionParams&, const Work&, Pair, int half, int i) const {
#if BIASED
    return widen(bias_tile.read<2>(threadIdx.x % 32 / 4, threadIdx.x % 4 * 2, {8 * half, i / 2 * 8})[i % 2]);
#else
    return 0;
#endif
  }

  DEVICE bool mask(const AttentionParams&, const Work&, Pair, int half, int i) const {
#if MASK
    const auto& pairs = reinterpret_cast<const Tile<16, KEYS / 2>&>(mask_tile);
    return pairs.read<1>(threadIdx.x % 32 / 4, threadIdx.x % 4, {8 * half, i / 2 * 4})[0] & 0xff << i % 2 * 8;
#else
    return true;
#endif
  }
};
