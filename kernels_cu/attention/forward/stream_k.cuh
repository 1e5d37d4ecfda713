// The stream-K split of a decode batch: every block gets an equal amount of work, whatever the lengths.
//
// The key tiles of all the queries are laid end to end, and cut into equal ranges. Each range goes to a block
// group, whose blocks read neighbouring KV heads of the same keys. COST is an integer type wide enough for
// the total cost.
#include "attention/forward/partial_states.cuh"

struct StreamK {
  Divisor all_block_groups, blocks_per_group;
  Divisor even_block_groups;  // nearly as many; needs fewer merges if the sequences are equal
  int packs_per_block;        // the head packs of one token tile, over blocks_per_group
};

// The part of a block's range that lies within one tile of queries.
struct Segment {
  Work work;
  COST first, last;  // the first and last key tile of these queries, on the whole batch's scale of cost
};

// The batch, with its offsets and lengths copied to shared memory if they fit. There they are quick to read,
// and can be compared with the originals later. Every thread of the block calls each method.
struct LengthsCopy {
  static constexpr int ROOM = 1025;
  Batch batch;
  int entries[2][ROOM];  // for the queries, and for the keys

  static DEVICE bool holds(const Batch& source) { return source.count < ROOM && !source.kv_starts; }

  DEVICE void init(const Batch& source) {
    NO_UNROLL
    for (int i = threadIdx.x; i < sizeof(Batch) / 8; i += blockDim.x) {
      reinterpret_cast<u64*>(&batch)[i] = reinterpret_cast<const u64*>(&source)[i];
    }
    __syncthreads();
    if (!holds(source)) return;
    if (threadIdx.x == 0) {
      auto redirect = [](Indices& array, const int* copy) { array = {array ? copy : nullptr, {1}}; };
      redirect(batch.q_offsets, entries[0]);
      redirect(batch.kv_offsets, entries[1]), redirect(batch.kv_lens, entries[1]);
    }
    refresh(source);
  }

  // Copies them again, and returns whether any had changed.
  DEVICE bool refresh(const Batch& source) {
    bool changed = false;
    NO_UNROLL
    for (int i = threadIdx.x; i <= source.count; i += blockDim.x) {
      auto read = [&](const Indices& array, bool exists) {
        return array && exists ? array.request(array.offset(i)) : PendingIndex{};
      };
      const PendingIndex queries = read(source.q_offsets, true);
      const PendingIndex keys =
          source.kv_offsets ? read(source.kv_offsets, true) : read(source.kv_lens, i < source.count);
      changed |= (entries[0][i] != queries.value()) | (entries[1][i] != keys.value());
      entries[0][i] = queries.value(), entries[1][i] = keys.value();
    }
    return __syncthreads_or(changed);
  }
};

// One warp of each block runs this.
class StreamKScheduler {
  static constexpr int TILE_COST = 3, START_COST = 1;  // of a key tile, and of turning to other queries

  BatchCursor<COST> cursor;
  COST total, index, end;
  Divisor block_groups;  // that get a range

 public:
  DEVICE void find(const AttentionParams& p, const Batch& batch, const StreamK& stream_k) {
    BatchCursor<COST> ahead = {};
    cursor = ahead;
    NO_UNROLL
    for (int reads = 0; ahead.read_more(batch, Cost{p, stream_k}); reads++) {
      if (reads == 0) cursor = ahead;
    }
    const bool equal = ahead.passed == cursor.size_of_first(batch) * i64(batch.count);
    block_groups = equal ? stream_k.even_block_groups : stream_k.all_block_groups;
    // At least one tile's cost per group, so that no range falls between two tiles.
    total = max(ahead.passed, COST(TILE_COST * block_groups.value));
    index = begin(min(block_group(stream_k), block_groups.value)),
    end = begin(min(block_group(stream_k) + 1, block_groups.value));
  }

  // Describes the next segment, or sets its `work.tokens` to 0.
  DEVICE void next(const AttentionParams& p, const Batch& batch, const StreamK& stream_k, Segment& segment) {
    Sequence sequence;
    COST first;
    while (index < end && cursor.seek(batch, Cost{p, stream_k}, index, sequence, first)) {
      const int tiles = key_tiles(p, sequence);
      const int cost = TILE_COST * tiles + START_COST;
      const int pack_round = index - first < cost ? 0 : (index - first) / cost;
      first += COST(pack_round) * cost;
      const int from = ceil_div(int(index - first), TILE_COST);
      const int to = min(ceil_div(end - first, COST(TILE_COST)), COST(tiles));
      index = first + cost;
      if (from >= to) continue;

      Work work;
      const int pack = pack_round * stream_k.blocks_per_group.value + rank_in_group(stream_k);
      const int token_tile = p.packing.packs.quotient(pack);
      describe_rows(work, p, sequence, token_tile, pack - token_tile * p.packing.packs.value);
      work.cover(work.live);
      work.last_tile = work.first_tile + to - 1, work.first_tile += from;
      work.find_unmasked_keys(p);
      if (lane_id() == 0) segment = {work, first, first + TILE_COST * (tiles - 1)};
      return;
    }
    if (lane_id() == 0) segment = {};
  }

  // Which blocks split the segment's keys. Their first block group is no earlier than the last one of the
  // queries before, so with two slots per group no two partial states get the same slot.
  DEVICE Split split(const StreamK& stream_k, const Segment& segment) const {
    auto block_group_of = [&](u64 index) { return int(((index + 1) * block_groups.value - 1) / u64(total)); };
    const int first = block_group_of(segment.first), last = block_group_of(segment.last);
    return {block_group(stream_k) - first, last - first + 1,
            2 * (rank_in_group(stream_k) * block_groups.value + first)};
  }

 private:
  static DEVICE int key_tiles(const AttentionParams& p, const Sequence& sequence) {
    Work work;
    work.cover(live_keys(p, sequence));
    return work.last_tile - work.first_tile + 1;
  }

  struct Cost {
    const AttentionParams& p;
    const StreamK& stream_k;

    DEVICE COST operator()(const Sequence& s) const {
      return COST(token_tiles(p, s)) * stream_k.packs_per_block * (TILE_COST * key_tiles(p, s) + START_COST);
    }
  };

  static DEVICE int block_group(const StreamK& stream_k) {
    return stream_k.blocks_per_group.quotient(blockIdx.x);
  }
  static DEVICE int rank_in_group(const StreamK& stream_k) {
    return blockIdx.x - block_group(stream_k) * stream_k.blocks_per_group.value;
  }

  // block_group * total / block_groups, without the wide product.
  DEVICE COST begin(int block_group) const {
    const COST each = SAME<COST, int> ? block_groups.quotient(total) : total / block_groups.value;
    return block_group * each + block_groups.quotient(block_group * int(total - each * block_groups.value));
  }
};
