// Decode: few queries against many keys, at the speed of memory.
//
// The key tiles of the whole batch are laid end to end and cut into equal shares, whatever the lengths. Each share
// goes to a team of blocks that read neighbouring KV heads of the same keys. Where a cut falls inside a sequence,
// each piece leaves a partial state, and the block that finishes last merges them in a fixed order.
#include "attention/partial_states.cuh"
#include "attention/stream_sm80.cuh"

struct DecodeParams {
  AttentionParams attention;
  Divisor team_size;
  int teams, team_units;  // team_units: the units of one token tile, over team_size
  Partials partials;
};

union Shared {
  StreamTiles tiles;
  State<TILE_ROWS> warp_states[KEY_WARPS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

constexpr int START_COST = 1;  // of turning to other queries, in key tiles

DEVICE int key_tiles(const AttentionParams& p, const Sequence& sequence) {
  Work work;
  work.cover(live_keys(p, sequence));
  return work.last_tile - work.first_tile + 1;
}

// Team t has the indices from begin(t) up to begin(t + 1), and at least one.
struct Shares {
  u64 total;
  u32 teams;

  DEVICE i64 begin(u32 team) const { return team * total / teams; }
  DEVICE int team_of(u64 index) const { return ((index + 1) * teams - 1) / total; }
};

// Leaves each warp's state where the others can merge it.
DEVICE void share_state(const AttentionParams& p, Stream& stream, bool bad, State<TILE_ROWS>& state) {
  UNROLL for (int slab = 0; slab < SLABS; slab++) {
    const RowTotals totals = stream.softmax[slab].totals(p);
    Accumulator<VALUE_DIM>& sums = stream.sums[slab];
    UNROLL for (int half = 0; half < 2; half++) {
      StateRow& row = state.rows[stream.first_row + 16 * slab + sums.row(half)];
      const float factor = totals.inverse_sum[half];
      if (lane_id() % 4 == 0) row.lse = bad ? NOT_A_NUMBER : totals.lse[half];
      UNROLL for (int i = 0; i < sums.PER_ROW; i += 2) {
        *reinterpret_cast<float2*>(&row.out[sums.first_column() + sums.column_step(i)]) =
            make_float2(sums.at(half, i) * factor, sums.at(half, i + 1) * factor);
      }
    }
  }
}

DEVICE void attend(const DecodeParams& params, const Work& work, const Split& split, Shared& shared) {
  const AttentionParams& p = params.attention;
  Stream stream(p, work, shared.tiles);
  split.open(params.partials);  // while the first keys are on their way
  stream.run();

  const bool bad = __syncthreads_or(stream.met_bad_page) || work.bad;
  share_state(p, stream, bad, shared.warp_states[warp_id() % KEY_WARPS]);
  __syncthreads();
  split.finish(p, work, params.partials, shared.warp_states);
  __syncthreads();
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    decode(const __grid_constant__ DecodeParams params) {
  const AttentionParams& p = params.attention;
  const int team_size = params.team_size.value;
  const int team = params.team_size.quotient(blockIdx.x), member = blockIdx.x - team * team_size;
  auto cost = [&](const Sequence& s) {
    return i64(token_tiles(p, s) * params.team_units) * (key_tiles(p, s) + START_COST);
  };
  await_prior_kernel();

  // Every warp works out the same schedule, so none waits for another.
  BatchCursor<i64> cursor;
  cursor.read_more(p.batch, cost);
  BatchCursor<i64> to_the_end = cursor;
  while (to_the_end.read_more(p.batch, cost)) continue;
  const Shares shares{u64(to_the_end.passed), u32(min(to_the_end.passed, i64(params.teams)))};
  if (team >= shares.teams) return;

  const i64 share_end = shares.begin(team + 1);
  for (i64 index = shares.begin(team); index < share_end;) {
    Sequence sequence;
    i64 first;
    cursor.seek(p.batch, cost, index, sequence, first);
    const int tiles = key_tiles(p, sequence);
    const int team_unit = u64(index - first) / u32(tiles + START_COST);
    first += i64(team_unit) * (tiles + START_COST);

    if (index < first + tiles) {
      Work work;
      const int unit = team_unit * team_size + member, token_tile = p.packing.units.quotient(unit);
      describe_rows(work, p, sequence, token_tile, unit - token_tile * p.packing.units.value);
      work.cover(work.live);
      work.last_tile = work.first_tile + (min(share_end, first + tiles) - 1 - first);
      work.first_tile += index - first;
      const int first_team = index == first ? team : shares.team_of(first);
      const int last_team = first + tiles <= share_end ? team : shares.team_of(first + tiles - 1);
      attend(params, work, {team - first_team, last_team - first_team + 1, team_size}, shared_memory<Shared>());
    }
    index = first + tiles + START_COST;
  }
}
