// Copies to memory what came as the kernel's parameter: a piece of a host array, or one address.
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

struct AddressParams {
  u64* destination;
  const char* address;
};

extern "C" __global__ void upload_address(const __grid_constant__ AddressParams p) {
  await_prior_kernel();
  *p.destination = reinterpret_cast<u64>(p.address);
}
