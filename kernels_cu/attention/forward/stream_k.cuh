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
  bool whole;        // no other block has any of their keys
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

// The costs of a batch in 32 equal runs of sequences.
struct RunCosts {
  COST costs[32];

  static DEVICE int length(const Batch& batch) {
    return 32 * ceil_div(SequenceScan::entries(batch), 32 * 32);
  }
};

// One warp of each block runs this.
class StreamKScheduler {
  static constexpr int TILE_COST = 3, START_COST = 1;  // of a key tile, and of turning to other queries

  BatchCursor<COST> cursor;
  COST total, index, end;
  Divisor block_groups;  // that get a range

 public:
  // One warp would take long to read a large batch, so the whole block first prices it in runs. Returns
  // `runs`, or null if the batch is small or its offsets are out of order.
  static DEVICE const RunCosts* price_runs(const AttentionParams& p, const Batch& batch,
                                           const StreamK& stream_k, RunCosts& runs) {
    if (batch.count <= 256) return nullptr;
    auto prefetch = [&](const Indices& array) {
      for (int i = 8 * threadIdx.x; array && i < batch.count; i += 8 * blockDim.x) array.prefetch(i);
    };
    prefetch(batch.q_offsets), prefetch(batch.kv_offsets ? batch.kv_offsets : batch.kv_lens);
    const int length = RunCosts::length(batch);
    bool in_order = true;
    NO_UNROLL
    for (int run = warp_id(); run < 32; run += blockDim.x / 32) {
      SequenceScan scan = SequenceScan::after(batch, run * length);
      COST cost = 0;
      NO_UNROLL
      for (int read = 0; read < length && !scan.done(batch); read += 32)
        cost += Cost{p, stream_k}(scan.next(batch));
      cost = across_warp(cost, [](COST a, COST b) { return a + b; });
      if (lane_id() == 0) runs.costs[run] = cost;
      in_order &= scan.is_as_guessed(batch);
    }
    return __syncthreads_and(in_order) ? &runs : nullptr;
  }

  DEVICE void find(const AttentionParams& p, const Batch& batch, const StreamK& stream_k,
                   const RunCosts* runs) {
    BatchCursor<COST> ahead = {};
    cursor = ahead;
    NO_UNROLL
    for (int reads = 0; !(runs && reads) && ahead.read_more(batch, Cost{p, stream_k}); reads++) {
      if (reads == 0) cursor = ahead;
    }
    COST run_end = 0;  // of this lane's run
    if (runs) {
      run_end = warp_scan(runs->costs[lane_id()], [](COST a, COST b) { return a + b; });
      ahead.passed = __shfl_sync(ALL_LANES, run_end, 31);
    }
    const bool equal = ahead.passed == cursor.size_of_first(batch) * i64(batch.count);
    block_groups = equal ? stream_k.even_block_groups : stream_k.all_block_groups;
    // At least one tile's cost per group, so that no range falls between two tiles.
    total = max(ahead.passed, COST(TILE_COST * block_groups.value));
    index = begin(min(block_group(stream_k), block_groups.value)),
    end = begin(min(block_group(stream_k) + 1, block_groups.value));
    if (const int earlier = runs ? __popc(__ballot_sync(ALL_LANES, run_end <= index)) : 0) {
      cursor.skip_to(SequenceScan::after(batch, earlier * RunCosts::length(batch)),
                     __shfl_sync(ALL_LANES, run_end, earlier - 1));
    }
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
      if (lane_id() == 0) segment = {work, to - from == tiles, first, first + TILE_COST * (tiles - 1)};
      return;
    }
    if (lane_id() == 0) segment = {};
  }

  // Which blocks split the segment's keys. Their first block group is no earlier than the last one of the
  // queries before, so with two slots per group no two partial states get the same slot.
  DEVICE Split split(const StreamK& stream_k, const Segment& segment) const {
    if (segment.whole) return {0, 1};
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
