// The backward pass of sparse attention. In each step a block keeps dQ, streams the listed keys past it, and
// adds their dK and dV to sums that start at zero.
//
// What the walk calls a tile is here a span of keys, and a block takes only the listed keys in its span.
// Usually that is the whole sequence, in many parts. For repeatable sums it is a piece, with one block to it.
#include "backward/step_sm80.cuh"

struct Shared {
  Inputs inputs;
  ScoreTile scores;
  int positions[KEYS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES && SPARSE_BLOCK % TILE_ROWS == 0);

// One warp packs the keys that a step needs into tiles. A bad list needs no check here: its lse is NaN, and
// what it names outside the span is left out.
class ListReader {
  Listing list = {};
  Range wanted;
  int entry = 0, taken = 0;  // the first of 32 entries, and how many of their keys earlier tiles had

 public:
  DEVICE ListReader(const AttentionParams& p, const KeyWork& work, Step step) {
    const SparseLists& lists = p.sparse;
    const int first = work.position + step.query, last = first + min(TILE_ROWS, work.q_len - step.query) - 1;
    wanted = {max(max(first - p.left, work.first_key), 0),
              min(min(last + p.right + 1, work.first_key + work.keys), work.live.end)};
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

// A key that is twice in a tile gets the same bits twice, so their order does not matter.
template <int FEATURES, class AnyTile>
DEVICE void add_to_keys(const Strided& sums, int features, Real factor, const AnyTile& queries, u32 part,
                        const Shared& shared) {
  const KeyWork& work = shared.inputs.work;
  Real* const first = sums.at<Real>(work.sequence, work.row_of(0), work.kv_head);
  KeyGradient<FEATURES, FLEETING>::for_own_numbers([&](u32 number) {
    KeyGradient<FEATURES, FLEETING> gradient(number);
    gradient.add(queries, shared.scores, part);
    const int own = gradient.first_feature();
    const int* positions = shared.positions + gradient.first_token();
    Real* to;
    auto find = [&](int row) {
      to = first + own + positions[row] * sums.strides[1];
      return positions[row] != NO_KEY;
    };
    gradient.for_each(find, [&](int, int feature, Real x) {
      if (!PADDED || feature < features - own) add_atomically(to + feature, x * factor);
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
    await_copies();
    __syncthreads();
    shared.inputs.fill(shared.scores, g, step, position);
    __syncthreads();
    add_to_keys<VALUE_DIM>(g.d_v, p.value_dim, p.value_scale, shared.inputs.d_out, WEIGHTS, shared);
    add_to_keys<DIM>(g.d_k, p.dim, g.scale, shared.inputs.q, D_SCORES, shared);
    d_q.add(shared.inputs.k, shared.scores, D_SCORES);
  }
  if (g.rows.turns && threadIdx.x == 0) work.await_turn(g, step);
  __syncthreads();
  if (tiles) add_to_sums(d_q, g, work, step);
  __syncthreads();
  if (g.rows.turns && threadIdx.x == 0) work.pass_turn(g, step);
}

DEVICE void spoil(const Strided& sums, int features, const KeyWork& work) {
  for (int row = threadIdx.x / 32; row < work.keys; row += WARPS) {
    for (int feature = lane_id(); feature < features; feature += 32)
      sums.at<Real>(work.sequence, work.k_row + row, work.kv_head)[feature] = NOT_A_NUMBER;
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    sparse_backward(const __grid_constant__ BackwardParams g) {
  Shared& shared = shared_memory<Shared>();
  const KeyWork& work = shared.inputs.work;
  KeyWalk walk;
  await_prior_kernel();
  while (shared.inputs.draw_work(g, walk)) {
    if (work.bad && work.out_head % g.walk.parts == 0)
      spoil(g.d_k, g.attention.dim, work), spoil(g.d_v, g.attention.value_dim, work);
    for (int n = 0; n < uniform(work.steps); n++) differentiate_step(g, work, work.step(g, n), shared);
  }
}
