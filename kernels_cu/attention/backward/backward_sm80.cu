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

// At the widest heads, a warp's share of dQ does not fit beside dK and dV all at once.
using QueryPart = Gradient<DIM, TILE_ROWS, (DIM > 256 ? 2 * TEMPORARY_BLOCKS : ONE_PER_WARP), false>;

// Shared memory limits the speed, so V stays in registers where a warp has one fragment and room for it.
constexpr bool HOLDS_VALUES = sizeof(T) == 2 && ON_TENSOR_CORES<T> && !IN_GLOBAL_MEMORY && !HAS_BIAS &&
                              ScoreFragment::COUNT == WARPS && DIM + VALUE_DIM <= 192 && VALUE_DIM <= 96;

DEVICE decltype(auto) values_for_steps(const Inputs& inputs) {
  if constexpr (HOLDS_VALUES) {
    return RegisterTile<16 * ScoreFragment::M_TILES, VALUE_DIM>(inputs.v, ScoreFragment().row);
  } else {
    return (inputs.v);
  }
}

// Leaves this warp's last part of a step's dQ in `d_q`. It adds that to memory too, unless `late`.
DEVICE void compute_d_q(QueryPart& d_q, const BackwardParams& g, const Inputs& inputs,
                        const ScoreTile& scores, Step step, bool late) {
  NO_UNROLL
  for (u32 next = WARPS;; next += WARPS) {
    const bool last = next >= QueryPart::COUNT;
    d_q.add(inputs.k, scores, D_SCORES);
    if (!last || !late) add_to_sums(d_q, g, inputs.work, step);
    if (last) return;
    d_q = QueryPart(next + threadIdx.x / 32);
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
  const auto& values = values_for_steps(inputs);

  NO_UNROLL
  for (int n = 0; n < steps; n++) {
    const Step step = TILE_MAP ? following : work.step(g, n);
    inputs.fill(scores, g, step, values, position);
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
    // Of two warps that share a warp scheduler, one adds to memory while the other multiplies.
    const bool late = DIM > 64 && !g.rows.semaphores && warp_id() >= 4;
    QueryPart d_q;
    compute_d_q(d_q, g, inputs, scores, step, late);
    await_copies();
    __syncthreads();
    if (late) add_to_sums(d_q, g, work, step);
    if (g.rows.semaphores && threadIdx.x == 0) work.release_semaphore(g, step);
    __syncwarp();
  }
  const GradientRows keys = {work.sequence, work.k_row, work.out_head, work.keys, work.bad};
  store_gradient(d_k, g.scale, g.d_k, p.dim, keys);
  store_gradient(d_v, p.value_scale, g.d_v, p.value_dim, keys);
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    backward_sm80(const __grid_constant__ BackwardParams g) {
  Shared& shared = shared_memory<Shared>();
  KeyTileScheduler scheduler;
  await_prior_kernel();
  while (shared.inputs.fetch_work(g, scheduler)) differentiate_tile(g, shared.inputs, shared.scores);
}
