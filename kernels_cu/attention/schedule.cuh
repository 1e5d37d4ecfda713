// Deals out the tiles of a prefill to persistent blocks.
#include "attention/keys.cuh"
#include "common/counter.cuh"

struct Schedule {
  u64* counter;     // without one, blocks take tiles in rotation
  int max_tiles;    // no batch of this shape has more
  int cached_keys;  // how many keys' K and V stay in L2 together
};

// One warp of each block runs this.
class Scheduler {
  BatchCursor<int> cursor;
  int checked_sequence = -1;  // whose pages were last found to exist

 public:
  int index = -1;  // of the tile drawn

  static DEVICE bool equal_sequences(const AttentionParams& p) {
    return SOURCE != PAGED && !p.batch.q_offsets && !p.batch.kv_lens && !p.batch.kv_starts;
  }

  // Takes the next `count` tiles, of which the first is this block's.
  DEVICE void draw(const Schedule& schedule, int count = 1) {
    if (index < 0 || !schedule.counter) {
      index = index < 0 ? blockIdx.x : index + gridDim.x;
      return;
    }
    if (lane_id() == 0) {
      const Counter counter{schedule.counter};
      if (index < gridDim.x) counter.open(counter.peek(), schedule.max_tiles);
      index = gridDim.x + count * counter.increment();
    }
    index = uniform(index);
  }

  // Describes the tile drawn, or sets `work.tokens` to 0. Every lane writes the same values to `work`, which
  // is in shared memory, so the warp meets between the reads of a field and its next write.
  DEVICE bool describe(const AttentionParams& p, const Schedule& schedule, Work& work) {
    Sequence sequence = {};  // if left undefined, these would keep their registers through the main loop
    int token_tile = 0, unit = 0;
    const int tiles = locate(p, schedule, sequence, token_tile, unit);
    if (index >= tiles) {
      // Every tile is followed by one draw, so this was the launch's last.
      if (schedule.counter && index == gridDim.x + tiles - 1 && lane_id() == 0)
        Counter{schedule.counter}.close();
      work.tokens = 0;
      return false;
    }
    describe_rows(work, p, sequence, token_tile, unit);
    __syncwarp();
    if (SOURCE == PAGED && sequence.index != checked_sequence) {
      if (pages_exist(p, work)) {
        checked_sequence = work.live.end ? sequence.index : checked_sequence;
      } else {
        __syncwarp();
        work.bad = 1, work.live = {0, 0};
        __syncwarp();
      }
    }
    if constexpr (SOURCE == SPARSE) {
      read_lists(work, p);
    } else {
      const Range seen = work.seen_by_any(p, 0, TILE_ROWS);
      __syncwarp();
      work.cover(seen);
    }
    __syncwarp();
    if (SKIPS) skip_hidden_tiles(p, work);
    work.find_clear_keys(p);
    return true;
  }

 private:
  static DEVICE void skip_hidden_tiles(const AttentionParams& p, Work& work) {
    const Strided& words = p.summary.words;
    const int first_group = work.token / SUMMARY_ROWS,
              last_group = (work.token + work.tokens - 1) / SUMMARY_ROWS;
    u32 word = 0;
    for (int head = 0; head < (words.strides[1] ? work.heads : 1); head++) {
      for (int group = first_group; group <= last_group; group++) {
        word |= words.at<const u32>(work.sequence, work.head + head, group)[lane_id()];
      }
    }
    const int shift = p.summary.shift, first_bit = 32 * lane_id();
    const int first = max(work.first_tile, warp_min(word ? first_bit + __ffs(word) - 1 : 1024) << shift);
    const int last = min(work.last_tile, (warp_max(word ? first_bit + 32 - __clz(word) : 0) << shift) - 1);
    const int begin = first <= last ? first : work.first_tile;
    __syncwarp();
    work.shown[SKIPS ? lane_id() : 0] = word, work.shown_shift = shift;
    work.first_tile = begin, work.last_tile = first <= last ? last : begin;
    __syncwarp();
  }

  // Returns the number of tiles in all, or if tile `index` exists, any larger number than that.
  DEVICE int locate(const AttentionParams& p, const Schedule& schedule, Sequence& sequence, int& token_tile,
                    int& unit) {
    const Batch& batch = p.batch;
    const Divisor& units = p.packing.units;
    if (equal_sequences(p)) {
      if (index >= schedule.max_tiles) return schedule.max_tiles;
      // Equal sequences are ordered all together, which leaves only short tiles for the end.
      sequence = {0, 0, batch.q_rows, 0, batch.capacity, false};
      order(p, schedule, index, batch.count * units.value, sequence, token_tile, unit);
      sequence.index = units.quotient(unit), unit -= sequence.index * units.value;
      return schedule.max_tiles;
    }
    int first = 0;
    auto size = [&](const Sequence& s) { return token_tiles(p, s) * units.value; };
    if (cursor.seek(batch, size, index, sequence, first))
      order(p, schedule, index - first, units.value, sequence, token_tile, unit);
    return cursor.passed;
  }

  // Last queries first, since they see the most keys, within sections of units whose keys fit L2. A section
  // that is left short comes first, because only a full one balances the end of the launch.
  static DEVICE void order(const AttentionParams& p, const Schedule& schedule, u32 rank, u32 units,
                           const Sequence& sequence, int& token_tile, int& unit) {
    const u32 tiles = token_tiles(p, sequence);
    const u32 kv_heads = max(u32(schedule.cached_keys) / max(sequence.kv_len, 1), 1);
    u32 section = min(u64(kv_heads) * p.packing.units_per_kv_head.value, u64(units));
    u32 first_unit = units % section;
    if (rank < first_unit * tiles) {
      section = first_unit, first_unit = 0;
    } else {
      first_unit += (rank - first_unit * tiles) / (section * tiles) * section;
      rank -= first_unit * tiles;
    }
    token_tile = tiles - 1 - rank / section, unit = first_unit + rank % section;
  }
};
