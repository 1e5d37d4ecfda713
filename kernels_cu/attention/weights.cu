// The weights of attention, from the log-sum-exps that a forward pass has just left: the matrix itself, or
// with SUMS its sums over the queries.
//
// A block keeps one tile of keys, and streams tiles of queries past it. So each sum is made by one block, in
// a fixed order. ROW_WARPS warps split the rows of a tile, and KEY_WARPS its keys. With WGMMA, the four row
// warps are a warpgroup. Warpgroups that start together stay in step, and leave the tensor cores and the
// exponential units idle by turns. So with STAGGERED the second one weighs each tile a round late.
#include "attention/shared/score.cuh"
#include "common/products.cuh"
#if WGMMA
#include "sm90/tma.cuh"
#include "sm90/wgmma.cuh"
#endif

constexpr int ROW_WARPS = TILE_ROWS / 16, WARPS = ROW_WARPS * KEY_WARPS, THREADS = 32 * WARPS;
constexpr int WARP_KEYS = KEYS / KEY_WARPS;
constexpr bool STAGGERED = SUMS && WGMMA && KEY_WARPS == 2;
constexpr int LSE_STAGES = STAGGERED ? 4 : 2;
constexpr bool PREPARES_QUERIES = FLOAT8 && sizeof(T) == 2;
using Factor = Choose<PREPARES_QUERIES, f16, T>;    // the type of the products
using Sum = Choose<sizeof(T) == 2, float, double>;  // a million rows would cost float32 its last bits
using Scores = Accumulator<WARP_KEYS, Real>;

struct WeightsParams {
  AttentionParams attention;
  Strided result;  // (sequence, head, query, key), or with SUMS (sequence, head, split, key)
  Divisor section_size, splits, key_tiles;  // `splits` is a power of two, at most 32
  int streams;                              // a stream is a sequence's pack of heads
  int early_blocks;                         // as many as the card holds at once
};

template <int ROWS, class Item>
using OperandTile = Choose<IN_GLOBAL_MEMORY, GlobalTile<ROWS, DIM, Item>, Tile<ROWS, DIM, Item>>;
using KeyTile = OperandTile<KEYS, Choose<WGMMA, u16, Stored>>;
using QueryTile = OperandTile<TILE_ROWS, Choose<WGMMA, u16, T>>;

struct RowLse {
  Real lse, remainder;
};

union Shared {
  struct {
    KeyTile keys;
    QueryTile queries[2];
    RowLse lses[LSE_STAGES][TILE_ROWS];
    float query_scales[16];
  } in;
  Sum sums[SUMS ? 8 * ROW_WARPS : 1][KEYS + 8];  // the padding spreads the rows over the banks
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// A block's part of the call. Of the tiles of queries, it takes every `splits`-th.
struct Part {
  int sequence, pack, first_key, split;
  bool exists;

  // The first keys meet the most queries, so they go first. This order holds within sections of streams whose
  // queries fit L2 together.
  DEVICE explicit Part(const WeightsParams& params) {
    int rest = blockIdx.x;
    auto next_digit = [&](const Divisor& base) {
      const int quotient = base.quotient(rest), digit = rest - quotient * base.value;
      rest = quotient;
      return digit;
    };
    const int in_section = next_digit(params.section_size);
    split = next_digit(params.splits);
    first_key = next_digit(params.key_tiles) * KEYS;
    rest = rest * params.section_size.value + in_section;
    exists = rest < params.streams;
    pack = next_digit(params.attention.packing.packs), sequence = rest;
  }
};

// One sequence, as SequenceScan would find it. A whole block calls this.
DEVICE Sequence find_sequence(const Batch& batch, int index) {
  if (!batch.q_offsets) return with_keys(batch, index, 0, batch.q_rows);
  const int begin = batch.q_offsets(index), end = batch.q_offsets(index + 1);
  const Sequence sequence = with_keys(batch, index, begin, end - begin);
  bool bad = begin < 0 || end < begin || end > batch.q_rows;
  for (int i = threadIdx.x; i < index; i += THREADS) {
    const int earlier = batch.q_offsets(i);
    bad |= earlier > begin && earlier <= batch.q_rows;
  }
  return __syncthreads_or(bad) ? Sequence{index, 0, 0, 0, 0, true} : sequence;
}

// The queries that see any of `keys`, by their place in the sequence.
DEVICE Range queries_that_see(const AttentionParams& p, const Sequence& sequence, Range keys) {
  const Range live = live_keys(p, sequence);
  keys = {max(keys.begin, live.begin), min(keys.end, live.end)};
  if (keys.end <= keys.begin) return {0, 0};
  const i64 first_position = sequence.kv_len - sequence.q_len;
  const int begin = max(keys.begin - first_position - p.right, 0ll);
  const int end = min(keys.end - first_position + p.left, i64(sequence.q_len));
  return begin < end ? Range{begin, end} : Range{0, 0};
}

DEVICE bool meets(const Work& work, Range queries) {
  return work.token < queries.end && work.token + work.tokens > queries.begin;
}

DEVICE void load_keys(const AttentionParams& p, const Work& work, int first_key, int warp, KeyTile& tile) {
  constexpr int OWN = KEYS / WARPS, STEP = OWN < 32 ? OWN : 32;
  UNROLL
  for (int row = 0; row < OWN; row += STEP) {
    const Slot slot = find_slot(p, work, first_key + warp * OWN + row + lane_id() % STEP);
    gather_rows<STEP, VECTORS>(tile, warp * OWN + row, p.key_columns(), p.k.strides[3], slot.in(p.k, work));
  }
}

// Each of the first warps loads as many rows of queries, and their log-sum-exps. Finding a row takes as
// many instructions for 8 as for 32.
constexpr int LOADED_ROWS = WGMMA ? 32 : TILE_ROWS / WARPS < 8 ? 8 : TILE_ROWS / WARPS;
DEVICE bool loads_rows(int warp) {
  return LOADED_ROWS * WARPS == TILE_ROWS || warp * LOADED_ROWS < TILE_ROWS;
}
DEVICE int loaded_row(int warp) { return warp * LOADED_ROWS + lane_id() % LOADED_ROWS; }

DEVICE void load_queries(const AttentionParams& p, const Work& work, int warp, QueryTile& tile) {
  if (!loads_rows(warp)) return;
  const Row row(p, work, loaded_row(warp));
  gather_rows<LOADED_ROWS, VECTORS>(tile, warp * LOADED_ROWS, p.key_columns(), p.q.strides[3],
                                    row.exists ? row.in<const T>(p.q, work) : nullptr);
}

DEVICE RowLse read_lse(const AttentionParams& p, const Work& work, int warp) {
  if (!loads_rows(warp)) return {};
  const Row row(p, work, loaded_row(warp));
  return {__ldcg(row.in<const Real>(p.lse, work)),
          REMAINDERS ? __ldcg(row.in<const Real>(p.lse_remainder, work)) : 0};
}

// A row with no key gets an lse that makes every weight 0.
DEVICE void publish_lse(RowLse row, int warp, RowLse* rows) {
  if (loads_rows(warp) && lane_id() < LOADED_ROWS)
    rows[loaded_row(warp)] = row.lse == -INF ? RowLse{INF, 0} : row;
}

// Turns a warp's scores into weights. With SUMS, the rows past the last query get 0.
DEVICE void normalize(const AttentionParams& p, int tokens, int first_row, const RowLse* lses, Scores& s) {
  constexpr Real LARGE = 512;  // past this, the rounding of lse * log2(e) would show in the weights
  const RowLse rows[2] = {lses[first_row + s.row(0)], lses[first_row + s.row(1)]};
  const int row_count = SUMS ? tokens * p.packing.heads.value : TILE_ROWS;
  const bool unusual = fmax(fabs(rows[0].lse), fabs(rows[1].lse)) > LARGE || first_row + 16 > row_count;
  Real factor = p.softmax_scale_log2, shifts[2] = {rows[0].lse * Real(LOG2_E), rows[1].lse * Real(LOG2_E)};
  if (sizeof(T) > 2 || __builtin_expect(__any_sync(ALL_LANES, unusual), false)) {
    UNROLL
    for (int i = 0; i < WARP_KEYS / 2; i++) {
      const int half = i / 2 % 2;
      // Rounded as the lse was, so that a huge score that dominates its row gets exactly 1.
      const Real x =
          multiply_rounded(s.values[i], Real(p.softmax_scale)) - rows[half].lse - rows[half].remainder;
      s.values[i] = first_row + s.row(half) >= row_count ? -INF : x > 0 ? 0 : x;  // and none gets more
    }
    factor = LOG2_E, shifts[0] = shifts[1] = 0;
  }
  UNROLL
  for (int i = 0; i < WARP_KEYS / 2; i++) s.values[i] = pow2(fma(s.values[i], factor, -shifts[i / 2 % 2]));
}

DEVICE void store_weights(const WeightsParams& params, const Work& work, int first_row, int first_key,
                          Scores& weights) {
  using Pair = Vector<RESULT, 2>;
  const int key = first_key + weights.first_column(), room = params.attention.batch.capacity - key;
  UNROLL
  for (int half = 0; half < 2; half++) {
    const Row row(params.attention, work, first_row + weights.row(half));
    if (!row.exists) continue;
    RESULT* to = params.result.at<RESULT>(work.sequence, row.head, work.token + row.token) + key;
    const bool aligned = reinterpret_cast<u64>(to) % sizeof(Pair) == 0;
    UNROLL
    for (int i = 0; i < weights.PER_ROW; i += 2) {
      const int column = weights.column_step(i);
      const Pair pair = Pair::narrowed({weights.at(half, i), weights.at(half, i + 1)});
      if (aligned && column + 1 < room) {
        *reinterpret_cast<Pair*>(to + column) = pair;
      } else {
        if (column < room) to[column] = pair[0];
        if (column + 1 < room) to[column + 1] = pair[1];
      }
    }
  }
}

// A bad length or page leaves NaN in its sequence's lse, which must spoil the keys that no row meets too.
// This looks at the head that the thread's sums are for.
DEVICE bool is_spoilt(const AttentionParams& p, const Sequence& sequence, const Work& work) {
  if (sequence.q_len == 0) return sequence.bad;
  const int head = Row(p, work, Scores::row(0)).head;
  auto lse = [&](int row) {
    return __ldcg(p.lse.at<const Real>(work.sequence, sequence.q_begin + row, head));
  };
  return isnan(lse(0)) | isnan(lse(sequence.q_len - 1));
}

// A pack has 1, 2, 4 or 8 heads. So all the rows that a thread has summed are of one head, in every tile.
DEVICE void store_sums(const WeightsParams& params, const Part& part, const Work& work, Shared& shared) {
  const AttentionParams& p = params.attention;
  NO_UNROLL
  for (int column = threadIdx.x; column < min(KEYS, p.batch.capacity - part.first_key); column += THREADS) {
    Sum sums[8] = {};
    UNROLL
    for (int row = 0; row < 8 * ROW_WARPS; row++) sums[row % 8] += shared.sums[row][column];
    UNROLL
    for (int half = 4; half; half /= 2) {
      UNROLL
      for (int i = 0; i < half; i++) sums[i] += half >= p.packing.heads.value ? sums[i + half] : 0;
    }
    Real* const first =
        params.result.at<Real>(part.sequence, work.head, part.split) + part.first_key + column;
    UNROLL
    for (int head = 0; head < 8; head++) {
      if (head < work.heads) first[head * params.result.strides[1]] = sums[head];
    }
  }
}

// Makes the queries fit to meet float8 keys, and gives the factors of a thread's two rows of products.
template <class Queries>
DEVICE void find_scales(const AttentionParams& p, const Work& work, int warp, Queries& queries,
                        float* query_scales, Real (&scales)[2]) {
  scales[0] = scales[1] = p.k_scales ? p.k_scales.at<Real>(work.sequence, work.kv_head) : 1;
  if constexpr (PREPARES_QUERIES) {
    static_assert(sizeof(Queries) && ROW_WARPS == 1);
    for (int row = warp; row < TILE_ROWS; row += WARPS) {
      const float scale = Float8Operands::prepare_left(queries, row);
      if (lane_id() == 0) query_scales[row] = scale;
    }
    __syncthreads();
    scales[0] *= query_scales[Scores::row(0)], scales[1] *= query_scales[Scores::row(1)];
  }
}

// The prior kernel is this call's own. It has waited for everything before it, and writes neither q nor k. So
// the blocks that can start beside it load their first tiles before they wait for it.
extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    weigh_keys(const __grid_constant__ WeightsParams params) {
  const AttentionParams& p = params.attention;
  Shared& shared = shared_memory<Shared>();
  const Part part(params);
  if (ARCH >= 90 && blockIdx.x < params.early_blocks) {
    __threadfence();  // in place of the wait, so that no stale line is read from L1
  } else {
    await_prior_kernel();
  }
  if (!part.exists) return;
  const int warp = warp_id(), first_row = warp % ROW_WARPS * 16, own_keys = warp / ROW_WARPS * WARP_KEYS;
  const int first_key = part.first_key + own_keys;
  const Sequence sequence = from_lane(find_sequence(p.batch, part.sequence), 0);
  if (!Range{p.min_queries, p.max_queries + 1}.holds(max(sequence.q_len, 1))) return await_prior_kernel();
  const Range seeing = queries_that_see(p, sequence, {part.first_key, part.first_key + KEYS});
  const Range seeing_own = queries_that_see(p, sequence, {first_key, first_key + WARP_KEYS});
  auto describe = [&](int tile) {
    Work work = {};
    describe_rows(work, p, sequence, tile, part.pack);
    work.find_unmasked_keys(p);
    return work;
  };

  // The matrix needs zeros from the queries that see none of these keys, and the sums need nothing.
  const bool multiplies = SUMS || seeing.end;
  const Range wanted = SUMS ? seeing : Range{0, sequence.q_len};
  const int first_tile = p.packing.tokens.quotient(wanted.begin), step = params.splits.value;
  const int end_tile = wanted.end ? p.packing.tokens.quotient(wanted.end - 1) + 1 : 0;
  const TileLine line = {TILE_MAP ? p.tile_map.line(part.sequence, part.pack, part.first_key / KEYS)
                                  : nullptr};
  const u32 own_tiles = TILE_MAP ? (step == 32 ? 1 : ~0u / ((1u << step) - 1)) << part.split : 0;
  TileCursor at = {end_tile - 1 - part.split}, ahead;
  if (TILE_MAP) at = line.last_before(end_tile, first_tile, own_tiles);
  if (at.tile >= first_tile && multiplies) {
    load_queries(p, describe(at.tile), warp, shared.in.queries[0]);
    load_keys(p, describe(at.tile), part.first_key, warp, shared.in.keys);
  }
  await_prior_kernel();
  RowLse next_lse = {};
  if (at.tile >= first_tile) next_lse = read_lse(p, describe(at.tile), warp);
  const Sum start = SUMS && is_spoilt(p, sequence, describe(0)) ? NOT_A_NUMBER : 0;
  Sum sums[Scores::PER_ROW];
  UNROLL
  for (int i = 0; i < Scores::PER_ROW; i++) sums[i] = start;

  Scores scores[1];
  auto add_weights = [&](int tokens, u32 round) {
    normalize(p, tokens, first_row, shared.in.lses[round % LSE_STAGES], scores[0]);
    UNROLL
    for (int i = 0; i < Scores::PER_ROW; i++) sums[i] += scores[0].at(0, i) + scores[0].at(1, i);
  };
  const bool late = STAGGERED && own_keys;
  int held_tokens = 0;  // of the tile whose scores wait for the next round
  u32 round = 0;
  for (; at.tile >= first_tile; at = ahead, round++) {
    ahead = TILE_MAP ? line.next(at, first_tile, own_tiles) : TileCursor{at.tile - step};
    const Work work = describe(at.tile);
    QueryTile& queries = shared.in.queries[round % 2];
    Real scales[2];

    publish_lse(next_lse, warp, shared.in.lses[round % LSE_STAGES]);
#if WGMMA
    publish_copies();
#else
    await_copies();
#endif
    __syncthreads();
    if (FLOAT8 && multiplies) find_scales(p, work, warp, queries, shared.in.query_scales, scales);
    if (ahead.tile >= first_tile) {
      next_lse = read_lse(p, describe(ahead.tile), warp);
      if (multiplies) load_queries(p, describe(ahead.tile), warp, shared.in.queries[(round + 1) % 2]);
    }
    if (STAGGERED && uniform(held_tokens)) add_weights(held_tokens, round - 1);
    held_tokens = 0;
    if (uniform(meets(work, seeing_own))) {
#if WGMMA
      issue_transposed(scores[0], queries, shared.in.keys, 0, own_keys);
      await_product<0>(scores[0]);
#else
      scores[0].clear();
      multiply_transposed<Factor>(scores, queries, first_row, shared.in.keys, own_keys);
#endif
      UNROLL
      for (int i = 0; i < WARP_KEYS / 2 * FLOAT8; i++) scores[0].values[i] *= scales[i / 2 % 2];
      score(p, work, work.unmasked, first_row, scores[0], ConsecutiveKeys{first_key}, at.is_full());
    } else if constexpr (SUMS) {
      continue;
    } else {
      UNROLL
      for (int i = 0; i < WARP_KEYS / 2; i++) scores[0].values[i] = -INF;
    }
    if constexpr (!SUMS) {
      normalize(p, work.tokens, first_row, shared.in.lses[round % LSE_STAGES], scores[0]);
      store_weights(params, work, first_row, first_key, scores[0]);
    } else if (late) {
      held_tokens = work.tokens;
    } else {
      add_weights(work.tokens, round);
    }
  }
  if (STAGGERED && held_tokens) add_weights(held_tokens, round - 1);

  if constexpr (SUMS) {
    __syncthreads();
    Sum* row = shared.sums[first_row / 2 + Scores::row(0)] + own_keys + Scores::first_column();
    UNROLL
    for (int i = 0; i < Scores::PER_ROW; i += 2)
      reinterpret_cast<Vector<Sum, 2>&>(row[Scores::column_step(i)]) = {sums[i], sums[i + 1]};
    __syncthreads();
    store_sums(params, part, describe(0), shared);
  }
}
