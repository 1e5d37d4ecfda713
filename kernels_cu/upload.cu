// Copies a piece of a host array that came as the kernel's parameter.
#include "common/base.cuh"

struct UploadParams {
  u32* destination;
  int count;
  u32 words[1000];
};

extern "C" __global__ void upload(const __grid_constant__ UploadParams p) {
  await_prior_kernel();
  for (int i = threadIdx.x; i < p.count; i += blockDim.x) p.destination[i] = p.words[i];
}
