// The forward tile scheduler: assigns the work tiles of a prefill to persistent blocks.
#include "attention/forward/split_keys.cuh"
#include "attention/shared/keys.cuh"
#include "common/counter.cuh"

struct Schedule {
  u64* counter;              // the next tile to fetch; if null, blocks take tiles round-robin
  int max_tiles;             // no batch of this shape has more
  int cached_keys;           // how many keys' K and V stay in L2 together
  SplitStates split_states;  // with SPLIT_KEYS, where "tile" stands for a piece of one
  int slots;                 // in those states
};

// One warp of each block runs this.
class TileScheduler {
  BatchCursor<int> cursor;
  int checked_sequence = -1;  // whose pages were last found to exist
  Range unchecked;            // the keys whose pages check_pages() looks at

 public:
  int index = -1;  // of the tile last fetched
  Choose<SPLIT_KEYS, KeySplitter, WholeTiles> splitter;

  static DEVICE bool equal_sequences(const AttentionParams& p) {
    return SOURCE != PAGED && !SPLIT_KEYS && !p.batch.q_offsets && !p.batch.kv_lens && !p.batch.kv_starts;
  }

  // Takes the next `count` tiles, of which the first is this block's.
  DEVICE void fetch_next(const Schedule& schedule, int count = 1) {
    if (index < 0 || !schedule.counter || splitter.takes_one_round()) {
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

  // Describes the tile last fetched, or sets `work.tokens` to 0. Every lane writes the same values to `work`,
  // which is in shared memory, so the warp synchronises between the reads of a field and its next write.
  DEVICE bool describe(const AttentionParams& p, const Schedule& schedule, Work& work) {
    Sequence sequence = {};  // if left undefined, these would keep their registers through the main loop
    int token_tile = 0, pack = 0;
    const int tiles = locate(p, schedule, sequence, token_tile, pack);
    if (index >= tiles) {
      // Every tile is followed by one fetch, so this was the launch's last.
      if (schedule.counter && index == gridDim.x + tiles - 1 && lane_id() == 0)
        Counter{schedule.counter}.close();
      work.tokens = 0;
      return false;
    }
    describe_rows(work, p, sequence, token_tile, pack);
    __syncwarp();
    if (SOURCE == PAGED)
      unchecked = splitter.share_of({work.kv_begin + work.live.begin, work.kv_begin + work.live.end});
    if constexpr (SOURCE == SPARSE) {
      read_lists(work, p);
    } else {
      const Range seen = work.seen_by_any(p, 0, TILE_ROWS);
      __syncwarp();
      work.cover(seen);
      if (SPLIT_KEYS) keep_own_tiles(work);
    }
    __syncwarp();
    if (TILE_MAP) skip_hidden_tiles(p, work, pack);
    work.find_unmasked_keys(p);
    return true;
  }

  // Sets `work.bad` if any page of the sequence does not exist. No loader follows such a page, so a kernel
  // may start on the tile first: a long table takes a while to read.
  DEVICE void check_pages(const AttentionParams& p, Work& work) {
    if (SOURCE != PAGED || work.sequence == checked_sequence) return;
    if (!pages_exist(p.batch, work.sequence, unchecked)) {
      work.bad = 1;
    } else if (splitter.current().splits == 1) {
      checked_sequence = work.sequence;
    }
  }

 private:
  DEVICE void keep_own_tiles(Work& work) const {
    __syncwarp();
    const Range own = splitter.share_of({work.first_tile, work.last_tile + 1});
    __syncwarp();
    if (own.begin >= own.end) return work.cover({0, 0});
    work.first_tile = own.begin, work.last_tile = own.end - 1;
  }

  // If every tile is hidden, one of them stays, as in Work::cover().
  static DEVICE void skip_hidden_tiles(const AttentionParams& p, Work& work, int pack) {
    const int query_tile = p.packing.tokens.quotient(work.q_row), end = work.last_tile + 1;
    const TileLine line = {work.live.end ? p.tile_map.line(work.sequence, pack, query_tile) : nullptr};
    const int first = min(line.first_shown(work.first_tile, end), end - 1);
    const TileCursor last = line.last_before(end, first);
    __syncwarp();
    work.line = line, work.first_tile = first, work.last_tile = max(last.tile, first);
    work.pending = last.pending, work.full = last.full;
    __syncwarp();
  }

  // Finds tile `index`. Returns a number above `index` if that tile exists, and otherwise the number of
  // tiles.
  DEVICE int locate(const AttentionParams& p, const Schedule& schedule, Sequence& sequence, int& token_tile,
                    int& pack) {
    const Batch& batch = p.batch;
    const Divisor& packs = p.packing.packs;
    if (equal_sequences(p)) {
      if (index >= schedule.max_tiles) return schedule.max_tiles;
      // Equal sequences are ordered all together, which leaves only short tiles for the end.
      sequence = {0, 0, batch.q_rows, 0, batch.capacity, false};
      order(p, schedule, index, batch.count * packs.value, sequence, token_tile, pack);
      sequence.index = packs.quotient(pack), pack -= sequence.index * packs.value;
      return schedule.max_tiles;
    }
    int first = 0;
    auto size = [&](const Sequence& s) { return token_tiles(p, s) * packs.value * splitter.splits(p, s); };
    if (cursor.seek(batch, size, index, sequence, first))
      order(p, schedule, splitter.take(p, sequence, first, index - first), packs.value, sequence, token_tile,
            pack);
    return cursor.passed;
  }

  // Longest tiles first: the last queries see the most keys. This order holds within sections of head packs
  // whose keys fit L2 together. A section that is not full comes first, because only a full one balances the
  // end of the launch.
  static DEVICE void order(const AttentionParams& p, const Schedule& schedule, u32 rank, u32 packs,
                           const Sequence& sequence, int& token_tile, int& pack) {
    const u32 tiles = token_tiles(p, sequence);
    const u32 kv_heads = max(u32(schedule.cached_keys) / max(sequence.kv_len, 1), 1);
    u32 section = min(u64(kv_heads) * p.packing.packs_per_kv_head.value, u64(packs));
    u32 first_pack = packs % section;
    if (rank < first_pack * tiles) {
      section = first_pack, first_pack = 0;
    } else {
      first_pack += (rank - first_pack * tiles) / (section * tiles) * section;
      rank -= first_pack * tiles;
    }
    token_tile = tiles - 1 - rank / section, pack = first_pack + rank % section;
  }
};
