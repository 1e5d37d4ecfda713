// Sums the causal softmax of each head's last 64 queries by key and by distance, without storing it: one pass
// finds the rows' log-sum-exps and a second one adds up the weights, in a fixed order.
// Macros: ELEMENT; SLICE_DIM, the columns of a slice of q or k in shared memory; RESIDENT, whether one slice
// holds whole rows and the queries stay in registers; VECTORS, whether the rows of q and k are runs of
// 16-byte pieces.
#include "common/products.cuh"
#include "common/state.cuh"
#include "sparse/pattern.cuh"

using T = ELEMENT;
using Real = SumType<T>;
using Fragment = Accumulator<BLOCK, Real>;  // its layout is that of `Scores` too
using Scores = Real[2][Fragment::PER_ROW];
using Slice = Tile<BLOCK, SLICE_DIM, T>;

struct EstimateParams {
  Batch batch;
  const T* q;
  const T* k;
  i64 q_strides[4], k_strides[4];
  void* lses;  // (B, H, splits, 64), in base 2
  float* key_sums;
  float* distance_sums;
  i64 sum_strides[2];
  double scale;
  int heads, group, dim, splits, least_tiles;
};

struct Shared {
  Slice slices[RESIDENT ? 1 : 2];   // of queries and of keys; a single one holds each in turn
  float weights[BLOCK][BLOCK + 8];  // padded so that a warp's stores meet in no bank
};

// A block's part of one head: 64 rows that end with the sequence's last query, and a run of key tiles.
struct Probe {
  const EstimateParams& p;
  const int warp_row = warp_id() * 16;
  const int head = blockIdx.x / p.splits % p.heads, split = blockIdx.x % p.splits;
  const Sequence sequence = locate(p.batch, blockIdx.x / p.splits / p.heads);
  const int tiles = ceil_div(sequence.kv_len, BLOCK),
            tiles_per_split = max(ceil_div(tiles, p.splits), p.least_tiles);
  const int first_tile = split * tiles_per_split, end_tile = min(first_tile + tiles_per_split, tiles);
  const T* const q = p.q + sequence.index * p.q_strides[0] + head * p.q_strides[2];
  const T* const k = p.k + sequence.index * p.k_strides[0] + head / p.group * p.k_strides[2];

  DEVICE int row(int half) const { return warp_row + Fragment::row(half); }
  static DEVICE int column(int i) { return Fragment::first_column() + Fragment::column_step(i); }

  // Null where the sequence has none.
  DEVICE const T* query(int row) const {
    const int i = sequence.q_len - BLOCK + row;
    return i >= 0 ? q + (sequence.q_begin + i) * p.q_strides[1] : nullptr;
  }
  DEVICE const T* key(int j) const {
    return j < sequence.kv_len ? k + (sequence.kv_begin + j) * p.k_strides[1] : nullptr;
  }

  DEVICE Real* lses(int of_split) const {
    return static_cast<Real*>(p.lses) + i64(blockIdx.x - split + of_split) * BLOCK;
  }
};

DEVICE void unpack(Scores& scores, Fragment& sums) {
  UNROLL
  for (int i = 0; i < Fragment::PER_ROW; i++) scores[0][i] = sums.at(0, i), scores[1][i] = sums.at(1, i);
}

#if RESIDENT
// Multiplies the queries by consecutive tiles of keys. The next tile loads while the products are used.
class Products {
  const Probe& probe;
  LeftOperand<SLICE_DIM> queries;

  template <class RowAt>
  DEVICE void fetch(i64 stride, RowAt row_at) {
    __syncthreads();
    gather_rows<16, VECTORS>(shared_memory<Shared>().slices[0], probe.warp_row, probe.p.dim, stride,
                             row_at(probe.warp_row + lane_id() % 16));
  }
  DEVICE void fetch_keys(int tile) {
    fetch(probe.p.k_strides[3], [&](int i) { return probe.key(tile * BLOCK + i); });
  }
  static DEVICE const auto& fetched() {
    await_copies();
    __syncthreads();
    return shared_memory<Shared>().slices[0];
  }

 public:
  DEVICE Products(const Probe& probe, int first_tile) : probe(probe) {
    fetch(probe.p.q_strides[3], [&](int i) { return probe.query(i); });
    const auto& rows = fetched();
    UNROLL
    for (int step = 0; step < SLICE_DIM / 16; step++) {
      queries.blocks[step] = load_block<Role::LEFT>(rows, probe.warp_row, step);
    }
    fetch_keys(first_tile);
  }

  DEVICE void compute(Scores& scores, int tile) {
    const auto& keys = fetched();
    Fragment sums;
    sums.clear();
    UNROLL
    for (int step = 0; step < SLICE_DIM / 16; step++) {
      UNROLL
      for (int n = 0; n < BLOCK / 16; n++) {
        multiply_add<T>(sums, n, queries.blocks[step],
                        load_block<Role::RIGHT_TRANSPOSED>(keys, n * 16, step));
      }
    }
    if (tile + 1 < probe.end_tile) fetch_keys(tile + 1);
    unpack(scores, sums);
  }
};
#else
// The same for rows of any length and type: a slice of the queries and one of the keys at a time.
struct Products {
  const Probe& probe;

  DEVICE Products(const Probe& probe, int) : probe(probe) {}

  DEVICE void fetch(Slice& slice, const T* row, int first, i64 stride) const {
    gather_rows<16, VECTORS>(slice, probe.warp_row, probe.p.dim - first, stride,
                             row ? row + first * stride : nullptr);
  }

  DEVICE void compute(Scores& scores, int tile) const {
    auto& [queries, keys] = shared_memory<Shared>().slices;
    const int own = probe.warp_row + lane_id() % 16;
    Fragment sums[1] = {};
    for (int first = 0; first < probe.p.dim; first += SLICE_DIM) {
      __syncthreads();
      fetch(queries, probe.query(own), first, probe.p.q_strides[3]);
      fetch(keys, probe.key(tile * BLOCK + own), first, probe.p.k_strides[3]);
      await_copies();
      __syncthreads();
      multiply_transposed<T>(sums, queries, probe.warp_row, keys, 0);
    }
    unpack(scores, sums[0]);
  }
};
#endif

// Calls `use(tile, scores)` from `first_tile` to the probe's last. Scores are in base 2, and -inf if hidden.
template <class Use>
DEVICE void for_each_tile(const Probe& probe, int first_tile, Use use) {
  const Real scale = probe.p.scale * LOG2_E;
  Products products(probe, first_tile);
  for (int tile = first_tile; tile < probe.end_tile; tile++) {
    Scores scores;
    products.compute(scores, tile);
    UNROLL
    for (int half = 0; half < 2; half++) {
      const int back = BLOCK - probe.row(half);
      const int last_visible =
          back <= probe.sequence.q_len ? probe.sequence.kv_len - back - tile * BLOCK : -1;
      UNROLL
      for (int i = 0; i < Fragment::PER_ROW; i++) {
        scores[half][i] = probe.column(i) <= last_visible ? scores[half][i] * scale : -INF;
      }
    }
    use(tile, scores);
  }
}

struct LogSum {
  MergedState<Real, 1> state = {{}, -INF, 0, 1};

  DEVICE void add(Real lse) { state.absorb(lse, {0}); }
  DEVICE Real total() { return state.finish(); }
};

extern "C" __global__ void __launch_bounds__(128) find_lses(const __grid_constant__ EstimateParams p) {
  await_prior_kernel();
  const Probe probe{p};
  if (probe.first_tile >= probe.end_tile) return;
  LogSum rows[2];
  for_each_tile(probe, probe.first_tile, [&](int, const Scores& scores) {
    UNROLL
    for (int half = 0; half < 2; half++) {
      Real row_max = -INF, sum = 0;
      UNROLL
      for (const Real score : scores[half]) row_max = max(row_max, score);
      UNROLL
      for (const Real score : scores[half]) sum += pow2(score - row_max);
      rows[half].add(row_max == -INF ? row_max : row_max + log2(sum));
    }
  });
  UNROLL
  for (int half = 0; half < 2; half++) {
    const Real own = rows[half].total();
    for (int other = 1; other < 4; other++) rows[half].add(__shfl_xor_sync(ALL_LANES, own, other));
    if (lane_id() % 4 == 0) probe.lses(probe.split)[probe.row(half)] = rows[half].total();
  }
}

// Threads 0 to 63 sum a tile's columns, and the others its diagonals. A diagonal goes by the key at which it
// meets the last row, and may begin in the tile before that key's, so a block starts one tile early.
extern "C" __global__ void __launch_bounds__(128) sum_lines(const __grid_constant__ EstimateParams p) {
  await_prior_kernel();
  const Probe probe{p};
  if (probe.first_tile >= probe.end_tile) return;
  LogSum rows[2];
  for (int split = 0; split * probe.tiles_per_split < probe.tiles; split++) {
    UNROLL
    for (int half = 0; half < 2; half++) rows[half].add(probe.lses(split)[probe.row(half)]);
  }
  const Real lses[2] = {rows[0].total(), rows[1].total()};
  const Sequence& sequence = probe.sequence;
  const i64 origin = sequence.index * p.sum_strides[0] + probe.head * p.sum_strides[1] + sequence.kv_begin;
  const int own = threadIdx.x % BLOCK;
  auto& weights = shared_memory<Shared>().weights;
  float begun = 0;  // of this thread's diagonal in the next tile

  for_each_tile(probe, max(probe.first_tile - 1, 0), [&](int tile, const Scores& scores) {
    __syncthreads();
    UNROLL
    for (int half = 0; half < 2; half++) {
      UNROLL
      for (int i = 0; i < Fragment::PER_ROW; i++) {
        const Real score = scores[half][i];
        weights[probe.row(half)][probe.column(i)] = score == -INF ? 0 : pow2(score - lses[half]);
      }
    }
    __syncthreads();
    const int key = tile * BLOCK + own;
    const bool stored = tile >= probe.first_tile && key < sequence.kv_len;
    if (threadIdx.x < BLOCK) {
      float sum = 0;
      for (int row = 0; row < BLOCK; row++) sum += weights[row][own];
      if (stored) p.key_sums[origin + key] = sum;
    } else {
      float sum = begun;
      begun = 0;
      for (int row = 0; row < BLOCK; row++) {
        const int column = own + 1 + row;
        const float weight = weights[row][column % BLOCK];
        if (column < BLOCK) begun += weight;
        if (column >= BLOCK) sum += weight;
      }
      if (stored) p.distance_sums[origin + sequence.kv_len - 1 - key] = sum;
    }
  });
}
