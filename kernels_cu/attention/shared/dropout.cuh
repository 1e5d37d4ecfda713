// Which weights dropout keeps: a hash of the seed, sequence, head, query and key, the same as on NumPy.
#include "attention/shared/params.cuh"

// The pattern of one query. Kept weights are scaled by p.value_scale, along with the values.
struct alignas(8) DropoutRow {
  u32 offset, flips;  // the second has been through the last xorshift, which saves each key a step

  // `query` counts from its sequence's first.
  static DEVICE DropoutRow of(const AttentionParams& p, int sequence, int head, int query) {
    constexpr u64 STEP = 0x9e3779b97f4a7c15;
    const Dropout& dropout = p.dropout;
    const u64 number = p.first_sequence + max(sequence, 0) * p.sequence_step;
    const u64 seed = dropout.seeds[number * dropout.seed_stride];
    const u64 place = u64(dropout.first_head + head) << 32 | query;
    const u64 bits = mix(mix(seed + STEP * (number + 1)) + STEP * (place + 1));
    const u32 flips = bits >> 32;
    return {u32(bits), flips ^ flips >> 15};
  }

  DEVICE bool keeps(const AttentionParams& p, u32 key) const {
    u32 x = key * 0x9e3779b9 + offset;
    x = (x ^ x >> 16) * 0x21f0aaad;
    return (x ^ x >> 15 ^ flips) * 0x735a2d97 >= p.dropout.threshold;
  }

  static DEVICE u64 mix(u64 x) {
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
  }
};
