// An invariant decode: separate blocks take the chunks of key_chunks.cuh, and the last to finish folds them.
#include "attention/forward/mainloop_sm80.cuh"
#include "attention/forward/partial_states.cuh"

struct ChunkParams {
  AttentionParams attention;
  Partials partials;        // `slots` states for each tile of queries, and one counter
  Divisor blocks_per_tile;  // which take its chunks in turn
};

struct Shared {
  MainloopTiles tiles;
  TileMetadata metadata;
  Work work;
  Range key_tiles;  // of all chunks
};
static_assert(sizeof(Shared) <= SHARED_BYTES && M_TILES == 1 && KEY_WARPS == 1);

// One warp describes the token tile `index` of the batch, or sets `work.tokens` to 0.
DEVICE void describe(const AttentionParams& p, Shared& shared, int index, int pack) {
  BatchCursor<int> cursor;
  Sequence sequence;
  int first;
  Work work = {};
  if (cursor.seek(p.batch, [&](const Sequence& s) { return token_tiles(p, s); }, index, sequence, first)) {
    describe_rows(work, p, sequence, index - first, pack);
    work.cover(work.live);
    work.find_unmasked_keys(p);
  }
  if (lane_id() == 0) shared.work = work, shared.key_tiles = {work.first_tile, work.last_tile + 1};
}

// Folds `count` states that lie `stride` rows apart, from the last to the first, into the result.
DEVICE void fold_states(const AttentionParams& p, const Work& work, const StateRow* states, int count,
                        int stride) {
  constexpr int BATCH = 64 / sizeof(Real);
  NO_UNROLL
  for (u32 piece = threadIdx.x; piece < count_pieces(p, work); piece += THREADS) {
    const int r = piece / PIECES, column = piece % PIECES * PIECE;
    RowStats total = Fold::no_stats();
    Real sums[PIECE] = {};
    NO_UNROLL
    for (int left = count; left > 0; left -= BATCH) {
      RowStats stats[BATCH];
      Piece pieces[BATCH];
      UNROLL
      for (int i = 0; i < BATCH; i++) {
        const StateRow& row = states[max(left - 1 - i, 0) * stride + r];
        stats[i] = row.stats, pieces[i] = reinterpret_cast<const Piece&>(row.sums[column]);
      }
      UNROLL
      for (int i = 0; i < BATCH; i++) {
        if (i >= left) continue;
        const Fold fold = Fold::into(p, total, stats[i]);
        UNROLL
        for (int j = 0; j < PIECE; j++) sums[j] = fold(sums[j], pieces[i][j]);
      }
    }
    finish_piece(p, work, r, column, total, sums);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    decode_chunks(const __grid_constant__ ChunkParams params) {
  const AttentionParams& p = params.attention;
  const Partials& partials = params.partials;
  Shared& shared = shared_memory<Shared>();
  const Work& work = shared.work;
  // Neighbouring blocks read neighbouring KV heads of the same keys.
  const int packs = p.packing.packs.value, rest = p.packing.packs.quotient(blockIdx.x);
  const int pack = blockIdx.x - rest * packs, index = params.blocks_per_tile.quotient(rest);
  const int own = rest - index * params.blocks_per_tile.value;
  await_prior_kernel();
  if (warp_id() == 0) describe(p, shared, index, pack);
  __syncthreads();

  const int first_chunk = shared.key_tiles.begin / CHUNK_TILES;
  const int chunks = uniform(ceil_div(shared.key_tiles.end, CHUNK_TILES) - first_chunk);
  if (!uniform(work.tokens) || own >= chunks) return;
  const int tile = index * packs + pack, rows = work.tokens * p.packing.heads.value;
  StateRow* const states =
      static_cast<StateRow*>(partials.states) + i64(tile) * partials.slots * partials.rows;
  const Counter arrivals = {partials.counters + tile};
  const int blocks = min(chunks, params.blocks_per_tile.value);
  const u64 seen = threadIdx.x == 0 ? arrivals.peek() : 0;

  for (int chunk = own; chunk < chunks; chunk += params.blocks_per_tile.value) {
    if (threadIdx.x == 0) {
      const int begin = (first_chunk + chunk) * CHUNK_TILES;
      shared.work.first_tile = max(begin, shared.key_tiles.begin);
      shared.work.last_tile = min(begin + CHUNK_TILES, shared.key_tiles.end) - 1;
    }
    __syncthreads();
    Mainloop mainloop(p, shared.tiles, shared.metadata);
    mainloop.only_loads = COLUMN_WARPS == 1 && uniform(mainloop.first_row >= rows);
    Mainloop::Result result;
    mainloop.start(work, mainloop.look_up(work, work.last_tile));
    mainloop.run(work, nullptr, result);
    const bool bad = __syncthreads_or(result.met_bad_page) || work.bad;
    write_state(states + chunk * partials.rows, rows, mainloop.first_row, mainloop.first_column,
                result.softmax[0], result.sums[0], bad);
  }
  if (threadIdx.x == 0) arrivals.open(seen, blocks);
  if (arrives_last(arrivals, blocks)) fold_states(p, work, states, chunks, partials.rows);
}
