// A warp's rows of the bias and the mask, copied to shared memory one tile ahead of their use.
#include "attention/shared/score.cuh"

// Both kinds of rows have two methods. For `request`, lane i knows where row i % 16 starts, and the array has
// `columns` from there on. `read` gives a thread's i-th column of its row `half`, or a byte's place in a
// word.

// Rows that are whole aligned chunks. A thread reads two columns at once.
template <class Item>
struct AlignedRows {
  Tile<16, KEYS, Item> tile;

  DEVICE void request(const Item* row, int columns) { gather_rows<16, true>(tile, 0, columns, 1, row); }

  DEVICE auto read(int half, int i) const {
    const u32 row = threadIdx.x % 32 / 4, pair = threadIdx.x % 4;
    if constexpr (sizeof(Item) > 1) {
      return tile.template read<2>(row, 2 * pair, {8 * half, i / 2 * 8})[i % 2];
    } else {
      const auto& pairs = reinterpret_cast<const Tile<16, KEYS / 2>&>(tile);
      return pairs.template read<1>(row, pair, {8 * half, i / 2 * 4})[0] & 0xff << i % 2 * 8;
    }
  }
};

// Rows of any length and address. The aligned chunks that hold a row are copied as they are, so each row
// starts at its own place in its first chunk. The bytes before it share that chunk, so reading them is safe.
template <class Item>
struct ShiftedRows {
  static constexpr int CHUNKS = KEYS * sizeof(Item) / 16, PITCH = 16 * (CHUNKS + 1);
  static constexpr int LANES = CHUNKS < 8 ? CHUNKS : 8;  // that copy one row
  alignas(16) char bytes[16 * PITCH];
  u32 starts[16];

  DEVICE void request(const Item* row, int columns) {
    const u32 shift = reinterpret_cast<u64>(row) % 16;
    const char* const first = reinterpret_cast<const char*>(row) - shift;
    const int end = columns > 0 ? shift + min(columns, KEYS) * sizeof(Item) : 0;
    UNROLL
    for (int step = 0; step < 16; step += 32 / LANES) {
      const int own = step + lane_id() / LANES, own_end = __shfl_sync(ALL_LANES, end, own);
      const char* const from = from_lane(first, own);
      UNROLL
      for (int chunk = 0; chunk < CHUNKS; chunk += LANES) copy(own, chunk + lane_id() % LANES, from, own_end);
    }
    if (lane_id() < 16) copy(lane_id(), CHUNKS, first, end), starts[lane_id()] = lane_id() * PITCH + shift;
  }

  DEVICE Item read(int half, int i) const {
    const Item* row = reinterpret_cast<const Item*>(bytes + starts[Accumulator<8>::row(half)]);
    return (row + Accumulator<8>::first_column())[Accumulator<8>::column_step(i)];
  }

 private:
  DEVICE void copy(int row, int chunk, const char* from, int end) {
    copy_first_bytes(shared_address(bytes) + row * PITCH + 16 * chunk, from + 16 * chunk,
                     min(max(end - 16 * chunk, 0), 16));
  }
};

template <class Item>
using StagedRows = Choose<SHIFTED_ENTRIES, ShiftedRows<Item>, AlignedRows<Item>>;

struct StagedEntries {
#if BIASED
  StagedRows<Bias> bias_rows;
#endif
#if MASK
  StagedRows<u8> mask_rows;
#endif

  DEVICE void request(const AttentionParams& p, const Work& work, int first_row, TileCursor at) {
    if (!HAS_BIAS && at.is_full()) return;
    const Row row(p, work, first_row + lane_id() % 16);
    const int query = work.token + row.token, first = at.tile * KEYS, columns = p.batch.capacity - first;
    __syncwarp();  // every lane has read the tile before
#if BIASED
    bias_rows.request(p.bias.at<const Bias>(work.sequence, row.head, query) + first, columns);
#endif
#if MASK
    if (at.is_full()) return;
    mask_rows.request(p.mask.at<const u8>(work.sequence, row.head, query) + first, columns);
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
    return widen(bias_rows.read(half, i));
#else
    return 0;
#endif
  }

  DEVICE bool mask(const AttentionParams&, const Work&, Pair, int half, int i) const {
#if MASK
    return mask_rows.read(half, i);
#else
    return true;
#endif
  }
};
