// Cuts a decode batch into equal shares, whatever its lengths.
//
// The key tiles of all the queries are laid end to end. Each share of them goes to a team of blocks, which
// read neighbouring KV heads of the same keys. COST is an integer type that can count their cost.
#include "attention/partial_states.cuh"

struct Sharing {
  Divisor all_teams, team_size;
  Divisor even_teams;  // nearly as many, and a count that needs fewer merges if the sequences are equal
  int team_units;      // the units of one token tile, over team_size
};

// The part of a share that lies within one tile of queries.
struct Segment {
  Work work;
  COST first, last;  // of all the key tiles that these queries meet
};

// The batch, with its offsets and lengths copied to shared memory if they fit. There they can be read in no
// time, and compared with the originals later. Every thread of the block calls each method.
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
class Share {
  static constexpr int TILE_COST = 3, START_COST = 1;  // of a key tile, and of turning to other queries

  BatchCursor<COST> cursor;
  COST total, index, end;
  Divisor teams;  // that take a share

 public:
  DEVICE void find(const AttentionParams& p, const Batch& batch, const Sharing& sharing) {
    BatchCursor<COST> ahead = {};
    cursor = ahead;
    NO_UNROLL
    for (int reads = 0; ahead.read_more(batch, Cost{p, sharing}); reads++) {
      if (reads == 0) cursor = ahead;
    }
    const bool equal = ahead.passed == cursor.size_of_first(batch) * i64(batch.count);
    teams = equal ? sharing.even_teams : sharing.all_teams;
    total = max(ahead.passed, COST(TILE_COST * teams.value));  // so that no share falls between two tiles
    index = begin(min(team(sharing), teams.value)), end = begin(min(team(sharing) + 1, teams.value));
  }

  // Describes the next segment, or sets its `work.tokens` to 0.
  DEVICE void next(const AttentionParams& p, const Batch& batch, const Sharing& sharing, Segment& segment) {
    Sequence sequence;
    COST first;
    while (index < end && cursor.seek(batch, Cost{p, sharing}, index, sequence, first)) {
      const int tiles = key_tiles(p, sequence);
      const int cost = TILE_COST * tiles + START_COST;
      const int team_unit = index - first < cost ? 0 : (index - first) / cost;
      first += COST(team_unit) * cost;
      const int from = ceil_div(int(index - first), TILE_COST);
      const int to = min(ceil_div(end - first, COST(TILE_COST)), COST(tiles));
      index = first + cost;
      if (from >= to) continue;

      Work work;
      const int unit = team_unit * sharing.team_size.value + member(sharing);
      const int token_tile = p.packing.units.quotient(unit);
      describe_rows(work, p, sequence, token_tile, unit - token_tile * p.packing.units.value);
      work.cover(work.live);
      work.last_tile = work.first_tile + to - 1, work.first_tile += from;
      work.find_clear_keys(p);
      if (lane_id() == 0) segment = {work, first, first + TILE_COST * (tiles - 1)};
      return;
    }
    if (lane_id() == 0) segment = {};
  }

  // A split starts no earlier than the team in which the one before it ends, so their places never meet.
  DEVICE Split split(const Sharing& sharing, const Segment& segment) const {
    auto team_of = [&](u64 index) { return int(((index + 1) * teams.value - 1) / u64(total)); };
    const int first = team_of(segment.first), last = team_of(segment.last);
    return {team(sharing) - first, last - first + 1, 2 * (member(sharing) * teams.value + first)};
  }

 private:
  static DEVICE int key_tiles(const AttentionParams& p, const Sequence& sequence) {
    Work work;
    work.cover(live_keys(p, sequence));
    return work.last_tile - work.first_tile + 1;
  }

  struct Cost {
    const AttentionParams& p;
    const Sharing& sharing;

    DEVICE COST operator()(const Sequence& s) const {
      return COST(token_tiles(p, s)) * sharing.team_units * (TILE_COST * key_tiles(p, s) + START_COST);
    }
  };

  static DEVICE int team(const Sharing& sharing) { return sharing.team_size.quotient(blockIdx.x); }
  static DEVICE int member(const Sharing& sharing) {
    return blockIdx.x - team(sharing) * sharing.team_size.value;
  }

  // team * total / teams, without the wide product.
  DEVICE COST begin(int team) const {
    const COST each = SAME<COST, int> ? teams.quotient(total) : total / teams.value;
    return team * each + teams.quotient(team * int(total - each * teams.value));
  }
};
