// The repeatable gradient of a broadcast bias. A block has one tile of it, and works out dS again for every
// tile of scores that the tile is broadcast to. So its sums have a fixed order. Where the tiles are few,
// several slices share out their sequences and heads, and each adds to a copy of its own.
#include "attention/backward/step_sm80.cuh"

struct Shared {
  Inputs inputs;
  Real totals[TILE_ROWS][KEYS + 4];  // padded against bank conflicts
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// Takes this block's index on one axis out of `number`. On an axis where the bias is broadcast, the block has
// all indices.
DEVICE Range own_indices(u32& number, int count, i64 stride) {
  if (stride == 0) return {0, count};
  const int index = number % count;
  number /= count;
  return {index, index + 1};
}

DEVICE void add_steps(const BackwardParams& g, int head, Range query_tiles, Shared& shared) {
  const KeyWork& work = shared.inputs.work;
  if (work.steps == 0) return;
  auto position = [&](int row) { return work.first_key + row; };
  auto add = [&](const auto& scores, const auto& terms, auto& s, auto& d_p, u32 row, u32 column) {
    scores.differentiate(s, d_p, terms, false, [&](int half, int i, Real x) {
      shared.totals[column + s.first_column() + s.column_step(i)][row + s.row(half)] += x;
    });
  };
  const Range seeing = work.seeing_any(g.attention, work.first_key, work.first_key + KEYS - 1);
  const int first = max(query_tiles.begin, seeing.begin / TILE_ROWS);
  for (int tile = first; tile < query_tiles.end && tile * TILE_ROWS < seeing.end; tile++) {
    const Step step = {tile * TILE_ROWS, head};
    if (tile == first) shared.inputs.load_keys(g.attention, position);
    shared.inputs.load_queries(g, {g, work, step});
    await_copies();
    __syncthreads();
    shared.inputs.compute_weights(g, step, shared.inputs.v, position, add);
    __syncthreads();
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    bias_backward(const __grid_constant__ BackwardParams g) {
  const Batch& batch = g.attention.batch;
  const i64* strides = g.d_bias.strides;
  Shared& shared = shared_memory<Shared>();
  u32 number = blockIdx.x;
  const Range key_tiles = own_indices(number, ceil_div(batch.capacity, KEYS), strides[3]);
  const Range query_tiles = own_indices(number, ceil_div(batch.q_rows, TILE_ROWS), strides[2]);
  const Range heads = own_indices(number, g.schedule.kv_heads * g.schedule.group.value, strides[1]);
  const Range sequences = own_indices(number, batch.count, strides[0]);
  for (int i = threadIdx.x; i < TILE_ROWS * KEYS; i += THREADS) shared.totals[i / KEYS][i % KEYS] = 0;
  await_prior_kernel();

  bool bad = false;
  const int slice = number, head_count = heads.end - heads.begin;
  for (int n = slice; n < (sequences.end - sequences.begin) * head_count; n += g.d_bias_slices) {
    const Sequence sequence = with_keys(batch, sequences.begin + n / head_count, 0, batch.q_rows);
    const int head = heads.begin + n % head_count;
    bad |= sequence.bad;
    for (int tile = key_tiles.begin; tile < key_tiles.end; tile++) {
      const Range rows = {sequence.kv_begin, batch.capacity};
      if (threadIdx.x == 0)
        KeyTileScheduler::describe(shared.inputs.work, g, sequence, rows, tile,
                                   g.schedule.group.quotient(head));
      __syncthreads();
      add_steps(g, head, query_tiles, shared);
      __syncthreads();
    }
  }

  // Each entry of d_bias is the sum of `rows` x `columns` totals.
  const int rows = strides[2] ? 1 : TILE_ROWS, columns = strides[3] ? 1 : KEYS;
  for (int i = threadIdx.x; i < TILE_ROWS * KEYS; i += THREADS) {
    const int row = i / KEYS, query = query_tiles.begin * TILE_ROWS + row;
    const int column = i % KEYS, key = key_tiles.begin * KEYS + column;
    if (row + rows > TILE_ROWS || column + columns > KEYS) continue;
    if (query >= batch.q_rows || key >= batch.capacity) continue;
    Real total = bad ? NOT_A_NUMBER : 0;
    NO_UNROLL
    for (int r = row; r < row + rows; r++) {
      Real part = 0;
      NO_UNROLL
      for (int c = column; c < column + columns; c++) part += shared.totals[r][c];
      total += part;
    }
    Real* const row_sums = g.d_bias.at<Real>(sequences.begin, heads.begin, query) + slice * g.d_bias_slice;
    add_atomically(row_sums + key * strides[3], total);
  }
}
