// The least that a memory-bound kernel can do. Counts are in vectors of 16 bytes.

// Each thread has four loads in flight. The improbable store keeps the loads alive.
extern "C" __global__ void read_pair(const uint4* a, const uint4* b, long long count, unsigned* found) {
  const long long first = blockIdx.x * 2LL * blockDim.x + threadIdx.x;
  const long long i = min(first, count - 1), j = min(first + blockDim.x, count - 1);
  const uint4 loaded[] = {__ldg(a + i), __ldg(a + j), __ldg(b + i), __ldg(b + j)};
  unsigned bits = 0;
  for (const uint4& v : loaded) bits ^= v.x ^ v.y ^ v.z ^ v.w;
  if (bits == 0x12345678) *found = 1;
}

extern "C" __global__ void copy_vectors(const uint4* source, uint4* target, long long count) {
  const long long i = blockIdx.x * 1LL * blockDim.x + threadIdx.x;
  if (i < count) target[i] = source[i];
}
