// Attention's backward pass by mma.sync: for every other card, and on Hopper for what wgmma does not take.
//
// A block keeps dK and dV for a tile of keys. In each step it leaves P^T and dS^T in shared memory, so that
// each of the five products can be split among the warps in the way that suits it.
#include "attention/backward/step_sm80.cuh"

struct Shared {
  Inputs inputs;
  ScoreTile scores;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// Swaps the rows and columns of 8 x 8 values of 16 bits, of which each lane has a pair.
DEVICE u32 transposed(u32 pair) {
  asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// Four lanes gather 16 features of a key, so that their stores fill a sector.
template <int FEATURES>
DEVICE void store_sectors(const KeyGradient<FEATURES, ONE_PER_WARP>& gradient, Real factor,
                          const Strided& array, int features, const KeyWork& work) {
  const bool odd = lane_id() % 2;
  const int key = gradient.column + lane_id() / 4, feature = gradient.row + odd * 8 + lane_id() / 2 % 2 * 4;
  T* const first = array.at<T>(work.sequence, work.k_row + key, work.out_head) + feature;
  const int keys = gradient.exists ? work.keys - key : 0;
  UNROLL
  for (int n = 0; n < gradient.WIDTH / 8; n++) {
    UNROLL
    for (int m = 0; m < gradient.M_TILES; m++) {
      const Real* x = gradient.m_tiles[m].values + 4 * n;
      const u32 low = transposed(narrow_pair<T>(x[0] * factor, x[1] * factor));
      const u32 high = transposed(narrow_pair<T>(x[2] * factor, x[3] * factor));
      const u32 other = __shfl_xor_sync(ALL_LANES, odd ? low : high, 1);
      if (8 * n < keys && (!PADDED || 16 * m < features - feature))
        *reinterpret_cast<uint2*>(first + 8 * n * array.strides[1] + 16 * m) =
            odd ? uint2{other, high} : uint2{low, other};
    }
  }
}

template <int FEATURES>
DEVICE void store(KeyGradient<FEATURES, ONE_PER_WARP>& gradient, Real factor, const Strided& array,
                  int features, const KeyWork& work) {
  if (work.bad) factor = NOT_A_NUMBER;
  if constexpr (sizeof(T) == 2 && VECTORS) {
    store_sectors<FEATURES>(gradient, factor, array, features, work);
  } else {
    T* const first = array.at<T>(work.sequence, work.k_row + gradient.first_token(), work.out_head) +
                     gradient.first_feature();
    const int keys = work.keys - gradient.first_token();
    features -= gradient.first_feature();
    auto put = [&](int key, int feature, Real x) {
      if (!PADDED || feature < features) (first + key * array.strides[1])[feature] = narrow<T>(x * factor);
    };
    gradient.for_each([&](int key) { return key < keys; }, put);
  }
}

DEVICE void differentiate_tile(const BackwardParams& g, Inputs& inputs, ScoreTile& scores) {
  const AttentionParams& p = g.attention;
  const KeyWork& work = inputs.work;
  const int steps = uniform(work.steps);
  auto position = [&](int row) { return work.first_key + row; };
  KeyGradient<DIM, ONE_PER_WARP> d_k;
  KeyGradient<VALUE_DIM, ONE_PER_WARP> d_v;
  StepCursor cursor;
  Step following = steps ? cursor.next(g, work) : Step{};
  if (steps) inputs.load_keys(p, position), inputs.load_queries(g, {g, work, following});
  await_copies();
  __syncthreads();

  NO_UNROLL
  for (int n = 0; n < steps; n++) {
    const Step step = TILE_MAP ? following : work.step(g, n);
    inputs.fill(scores, g, step, position);
    __syncthreads();
    // Computed early, so that it overlaps the products. The last step loads its own rows again.
    following = !TILE_MAP ? work.step(g, min(n + 1, steps - 1)) : n + 1 < steps ? cursor.next(g, work) : step;
    const QuerySource next(g, work, following);
    d_v.add(inputs.d_out, scores, WEIGHTS);
    d_k.add(inputs.q, scores, D_SCORES);
    if (g.rows.semaphores && threadIdx.x >= THREADS - (TILE_MAP ? 32 : 1)) work.await_semaphore(g, step);
    __syncthreads();

    // dQ needs neither Q nor dO, so it hides the next ones' loads.
    inputs.load_queries(g, next);
    QueryGradient d_q;
    d_q.add(inputs.k, scores, D_SCORES);
    add_to_sums(d_q, g, work, step);
    await_copies();
    __syncthreads();
    if (g.rows.semaphores && threadIdx.x == 0) work.release_semaphore(g, step);
    __syncwarp();
  }
  store(d_k, g.scale, g.d_k, p.dim, work);
  store(d_v, p.value_scale, g.d_v, p.value_dim, work);
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    backward_sm80(const __grid_constant__ BackwardParams g) {
  Shared& shared = shared_memory<Shared>();
  KeyTileScheduler scheduler;
  await_prior_kernel();
  while (shared.inputs.fetch_work(g, scheduler)) differentiate_tile(g, shared.inputs, shared.scores);
}
