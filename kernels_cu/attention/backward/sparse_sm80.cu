// The backward pass of sparse attention. In each step a block keeps dQ, streams the listed keys past it, and
// adds their dK and dV to sums that start at zero.
//
// The tile scheduler's key tile is here a whole sequence, with many splits. With FIXED_POINT the sums are
// those of fixed_sums.cuh, and otherwise d_k and d_v themselves.
#if IN_GLOBAL_MEMORY
#define FEW_SPARE_REGISTERS
#endif
#include "attention/backward/step_sm80.cuh"

struct Shared {
  Inputs inputs;
  ScoreTile scores;
  int positions[KEYS];
  Real scales[2][KEYS];  // of their fixed-point sums
};
static_assert(sizeof(Shared) <= SHARED_BYTES && SPARSE_BLOCK % TILE_ROWS == 0 && 2 * KEYS <= THREADS);

// One warp packs the keys that a step needs into tiles. A bad list needs no check here: its lse is NaN, and
// what it names outside the sequence is left out.
class ListReader {
  Listing list = {};
  Range wanted;
  int entry = 0, taken = 0;  // the first of 32 entries, and how many of their keys earlier tiles had

 public:
  DEVICE ListReader(const AttentionParams& p, const KeyWork& work, Step step) {
    const SparseLists& lists = p.sparse;
    const int first = work.position + step.query, last = first + min(TILE_ROWS, work.q_len - step.query) - 1;
    wanted = {max(first - p.left, 0), min(last + p.right + 1, work.live.end)};
    const int group = step.query / SPARSE_BLOCK;
    if (group >= lists.row_groups) return;
    list = {lists.block_offset.offset(work.sequence, step.head, group),
            lists.column_index.offset(work.sequence, step.head, group),
            min(max(lists.block_count(work.sequence, step.head, group), 0), lists.max_blocks),
            min(max(lists.column_count(work.sequence, step.head, group), 0), lists.max_columns)};
  }

  DEVICE void fill(const SparseLists& lists, int (&positions)[KEYS]) {
    int filled = 0;
    while (filled < KEYS && entry < list.blocks + list.columns) {
      const Range own = keys_of(lists, entry + lane_id());
      const int count = own.end > own.begin ? own.end - own.begin : 0;
      const int end = warp_scan(count, [](int a, int b) { return a + b; }) - taken;
      const int left = __shfl_sync(ALL_LANES, end, 31), used = min(left, KEYS - filled);
      for (int i = max(end - count, 0); i < min(end, used); i++) positions[filled + i] = own.end - (end - i);
      filled += used, taken += used;
      if (used == left) entry += 32, taken = 0;
    }
    for (int i = filled + lane_id(); i < KEYS; i += 32) positions[i] = NO_KEY;
  }

 private:
  DEVICE Range keys_of(const SparseLists& lists, int n) const {
    if (n >= list.blocks + list.columns) return {0, 0};
    const Indices &blocks = lists.block_offset, &columns = lists.column_index;
    const int width = n < list.blocks ? SPARSE_BLOCK : 1;
    const int first = n < list.blocks ? blocks.at(list.blocks_at + n * blocks.strides[3])
                                      : columns.at(list.columns_at + (n - list.blocks) * columns.strides[3]);
    // The assembler finds a range's length as max(end - begin, 0), which a wild entry must not overflow.
    const int start = min(max(first, -SPARSE_BLOCK), wanted.end);
    return {max(start, wanted.begin), min(start + width, wanted.end)};
  }
};

DEVICE i64 fixed_index(const BackwardParams& g, const KeyWork& work, int position) {
  return g.fixed.order.index(work.sequence, work.kv_head, work.row_of(0)) + position;
}

template <WhichGradient WHICH>
DEVICE void add_to_keys(const BackwardParams& g, const Shared& shared) {
  const AttentionParams& p = g.attention;
  const KeyWork& work = shared.inputs.work;
  const Strided& array = WHICH == D_K ? g.d_k : g.d_v;
  Real* const first = array.at<Real>(work.sequence, work.row_of(0), work.kv_head);
  const i64 first_index = fixed_index(g, work, 0);
  const Real factor = WHICH == D_K ? Real(g.scale) : 1;
  using Gradient = KeyGradient<WHICH == D_K ? DIM : VALUE_DIM, TEMPORARY_BLOCKS>;
  Gradient::for_own_fragments([&](u32 number) {
    Gradient gradient(number);
    if constexpr (WHICH == D_K) gradient.add(shared.inputs.q, shared.scores, D_SCORES);
    if constexpr (WHICH == D_V) gradient.add(shared.inputs.d_out, shared.scores, WEIGHTS);
    const int own = gradient.first_feature(), features = (WHICH == D_K ? p.dim : p.value_dim) - own;
    gradient.for_each_token([&](int token, auto for_each_feature) {
      const int row = gradient.first_token() + token, position = shared.positions[row];
      if (position == NO_KEY) return;
      if constexpr (FIXED_POINT) {
        const i64 index = first_index + position;
        const FixedRow sums(g.fixed, index, WHICH, own);
        const Real scale = shared.scales[WHICH][row];
        bool fits = true;
        for_each_feature([&](int feature, Real x) { fits &= sums.add(feature, x * scale); });
        if (!fits) g.fixed.scale(index, WHICH) = NOT_A_NUMBER;
      } else {
        Real* const sums = first + own + position * array.strides[1];
        for_each_feature([&](int feature, Real x) {
          if (!PADDED || feature < features) add_atomically(sums + feature, x * factor);
        });
      }
    });
  });
}

DEVICE void differentiate_step(const BackwardParams& g, const KeyWork& work, Step step, Shared& shared) {
  const AttentionParams& p = g.attention;
  auto position = [&](int row) { return shared.positions[row]; };
  ListReader list(p, work, step);
  QueryGradient d_q;
  int tiles = 0;
  for (;; tiles++) {
    __syncthreads();
    if (warp_id() == 0) list.fill(p.sparse, shared.positions);
    __syncthreads();
    if (uniform(position(0)) == NO_KEY) break;
    if (tiles == 0) shared.inputs.load_queries(g, {g, work, step});
    shared.inputs.load_keys(p, position);
    if (FIXED_POINT && threadIdx.x < 2 * KEYS) {
      const int row = threadIdx.x / 2;
      const WhichGradient which = WhichGradient(threadIdx.x % 2);
      if (position(row) != NO_KEY)
        shared.scales[which][row] = g.fixed.scale(fixed_index(g, work, position(row)), which);
    }
    await_copies();
    __syncthreads();
    shared.inputs.fill(shared.scores, g, step, shared.inputs.v, position);
    __syncthreads();
    add_to_keys<D_V>(g, shared), add_to_keys<D_K>(g, shared);
    d_q.add(shared.inputs.k, shared.scores, D_SCORES);
  }
  if (tiles) add_to_sums(d_q, g, work, step);
}

DEVICE void fill_with_nan(const Strided& sums, int features, const KeyWork& work) {
  for (int row = threadIdx.x / 32; row < work.keys; row += WARPS) {
    for (int feature = lane_id(); feature < features; feature += 32)
      sums.at<Real>(work.sequence, work.k_row + row, work.kv_head)[feature] = NOT_A_NUMBER;
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    sparse_backward(const __grid_constant__ BackwardParams g) {
  Shared& shared = shared_memory<Shared>();
  const KeyWork& work = shared.inputs.work;
  KeyTileScheduler scheduler;
  await_prior_kernel();
  while (shared.inputs.fetch_work(g, scheduler)) {
    if (!FIXED_POINT && work.bad && work.out_head % g.schedule.splits == 0)
      fill_with_nan(g.d_k, g.attention.dim, work), fill_with_nan(g.d_v, g.attention.value_dim, work);
    for (int n = 0; n < uniform(work.steps); n++) differentiate_step(g, work, work.step(g, n), shared);
  }
}
