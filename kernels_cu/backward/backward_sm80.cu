// Attention's backward pass by mma.sync: for every other card, and on Hopper for what wgmma does not take.
//
// A block keeps dK and dV for a tile of keys. In each step it leaves P^T and dS^T in shared memory, so that
// each of the five products can be shared out among the warps in the way that suits it.
#include "backward/step_sm80.cuh"

struct Shared {
  KeyTiles keys;
  QueryTiles queries;
  ScoreTile scores;
  SharedWalk walk;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

template <int FEATURES>
DEVICE void store(KeyGradient<FEATURES, KEPT>& gradient, Real factor, const Strided& array, int features,
                  const KeyWork& work) {
  T* const first = array.at<T>(work.sequence, work.k_row + gradient.first_token(), work.out_head) +
                   gradient.first_feature();
  const int keys = work.keys - gradient.first_token();
  features -= gradient.first_feature();
  if (work.bad) factor = NOT_A_NUMBER;
  auto put = [&](int key, int feature, Real x) {
    if (!PADDED || feature < features) (first + key * array.strides[1])[feature] = narrow<T>(x * factor);
  };
  gradient.for_each([&](int key) { return key < keys; }, put);
}

DEVICE void differentiate_tile(const BackwardParams& g, const KeyWork& work, Shared& shared) {
  const AttentionParams& p = g.attention;
  const int steps = uniform(work.steps);
  auto position = [&](int row) { return work.first_key + row; };
  KeyGradient<DIM, KEPT> d_k;
  KeyGradient<VALUE_DIM, KEPT> d_v;
  if (steps) shared.keys.load(p, work, position), shared.queries.load(g, work, work.step(g, 0));
  await_copies();
  __syncthreads();

#pragma unroll 1
  for (int n = 0; n < steps; n++) {
    const Step step = work.step(g, n);
    fill_scores(shared.scores, g, work, step, shared.keys, shared.queries, position);
    __syncthreads();
    d_v.add(shared.queries.d_out, shared.scores, WEIGHTS);
    d_k.add(shared.queries.q, shared.scores, D_SCORES);
    if (g.rows.turns && threadIdx.x == THREADS - 1) work.await_turn(g, step);
    __syncthreads();

    // dQ needs neither Q nor dO, so it hides the next ones' loads.
    if (n + 1 < steps) shared.queries.load(g, work, work.step(g, n + 1));
    QueryGradient<FLEETING>::for_own_numbers([&](u32 number) {
      QueryGradient<FLEETING> d_q(number);
      d_q.add(shared.keys.k, shared.scores, D_SCORES);
      add_to_sums(d_q, g, work, step);
    });
    await_copies();
    __syncthreads();
    if (g.rows.turns && threadIdx.x == 0) work.pass_turn(g, step);
    __syncwarp();
  }
  store(d_k, g.scale, g.d_k, p.dim, work);
  store(d_v, p.value_scale, g.d_v, p.value_dim, work);
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    backward_sm80(const __grid_constant__ BackwardParams g) {
  Shared& shared = shared_memory<Shared>();
  shared.walk.init();
  await_prior_kernel();
  while (shared.walk.next(g)) differentiate_tile(g, shared.walk.work, shared);
}
