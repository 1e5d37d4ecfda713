// out = weights @ x for one token, at the speed of memory. llama.py launches it.
//
// The weights do not depend on the kernel before, so from Hopper on the first blocks load theirs while that
// one still runs. That keeps memory busy through the norms and activations, which cuBLAS cannot do.
//
// Macros: ELEMENT, as NumPy names it; VECTORS of 16 bytes in a row; THREADS and ROWS of a block.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

using bfloat16 = __nv_bfloat16;
using float16 = __half;
using float32 = float;
using T = ELEMENT;

constexpr int WIDTH = 16 / sizeof(T), ROUNDS = (VECTORS + THREADS - 1) / THREADS, WARPS = THREADS / 32;

// Each weight is read once, so it need not push x out of L1.
__device__ uint4 load_once(const uint4* address) {
  uint4 v;
  asm volatile("ld.global.L1::no_allocate.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(address));
  return v;
}

__device__ float dot(const uint4& a, const uint4& b, float sum) {
#pragma unroll
  for (int i = 0; i < WIDTH; i++) {
    sum += float(reinterpret_cast<const T*>(&a)[i]) * float(reinterpret_cast<const T*>(&b)[i]);
  }
  return sum;
}

extern "C" __global__ void __launch_bounds__(THREADS, 1024 / THREADS)
    matvec(const uint4* weights, const uint4* x, T* out, int rows) {
  __shared__ float warp_sums[ROWS][WARPS];
  const int first = blockIdx.x * ROWS, thread = threadIdx.x;
  __builtin_assume(thread >= 0 && thread < THREADS);
  uint4 held[ROWS][ROUNDS];
#pragma unroll
  for (int row = 0; row < ROWS; row++) {
    const uint4* start = weights + (long long)min(first + row, rows - 1) * VECTORS;
#pragma unroll
    for (int i = 0; i < ROUNDS; i++) held[row][i] = load_once(start + min(i * THREADS + thread, VECTORS - 1));
  }
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif

  float sums[ROWS] = {};
#pragma unroll
  for (int i = 0; i < ROUNDS; i++) {
    const uint4 values = i * THREADS + thread < VECTORS ? x[i * THREADS + thread] : uint4{};
#pragma unroll
    for (int row = 0; row < ROWS; row++) sums[row] = dot(held[row][i], values, sums[row]);
  }
#pragma unroll
  for (int row = 0; row < ROWS; row++) {
    for (int distance = 16; distance; distance /= 2) sums[row] += __shfl_xor_sync(~0u, sums[row], distance);
    if (thread % 32 == 0) warp_sums[row][thread / 32] = sums[row];
  }
  __syncthreads();
  if (thread < ROWS && first + thread < rows) {
    float sum = 0;
    for (int warp = 0; warp < WARPS; warp++) sum += warp_sums[thread][warp];
    out[first + thread] = T(sum);
  }
}
