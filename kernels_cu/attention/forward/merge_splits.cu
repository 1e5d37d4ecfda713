// Merges the partial states that the kernel before has left. Each block that had a share of a tile's keys now
// takes an equal share of its rows and columns.
#include "attention/forward/split_work.cuh"

constexpr int MAX_SPLIT_WORKS = 3;  // of a block

struct MergeSplitsParams {
  AttentionParams attention;
  SplitStates splits;
};

extern "C" __global__ void __launch_bounds__(1024, 1)
    merge_splits(const __grid_constant__ MergeSplitsParams params) {
  const AttentionParams& p = params.attention;
  __shared__ SplitWork works[MAX_SPLIT_WORKS];
  await_prior_kernel();
  if (threadIdx.x < params.splits.works_per_block * sizeof(SplitWork) / sizeof(int)) {
    reinterpret_cast<int*>(works)[threadIdx.x] =
        reinterpret_cast<const int*>(&params.splits.work(blockIdx.x, 0))[threadIdx.x];
  }
  __syncthreads();
  NO_UNROLL
  for (int n = 0; n < params.splits.works_per_block; n++) {
    const SplitWork& own = works[n];
    const Split split = own.split;
    if (split.splits < 2) continue;
    const int pieces = count_pieces(p, own.work), share = 8 * ceil_div(pieces, 8 * split.splits);
    const int end = min(share * (split.own + 1), pieces);
    NO_UNROLL
    for (int piece = share * split.own + threadIdx.x; piece < end; piece += blockDim.x) {
      merge_piece<2, 6>(p, own.work, params.splits.state(split.first_slot), split.splits, params.splits.rows,
                        nullptr, piece);
    }
  }
}
