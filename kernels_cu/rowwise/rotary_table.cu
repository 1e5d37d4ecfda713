// Fills float32 tables of cosines and sines from float64 angles.
#include "common/base.cuh"

struct TableParams {
  float* cos;
  float* sin;
  const double* half_turns;  // per position, for each pair
  double amplitude;
  i64 size;
  int pairs;
};

extern "C" __global__ void rotary_table(const __grid_constant__ TableParams p) {
  await_prior_kernel();
  const i64 entry = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (entry >= p.size) return;
  double sin, cos;
  sincospi(entry / p.pairs * p.half_turns[entry % p.pairs], &sin, &cos);
  p.cos[entry] = cos * p.amplitude;
  p.sin[entry] = sin * p.amplitude;
}
