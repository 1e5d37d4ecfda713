// What quantise.cu leaves for the Hopper prefill, beside Q and K in int8 and V^T in float8.
//
// Each sequence's keys fill consecutive slots of KEYS keys, with zeros for those that are not live.
#include "common/strided.cuh"

constexpr float FLOAT8_MAX = 448;
constexpr int KEY_GROUPS = 4;  // of a slot, each with its own scale: the keys whose scores one lane holds

// The true q.k is scale * key scale * the integers' product + offset.
struct alignas(8) RowScale {
  float scale, offset;
};

// For one KV head of one sequence.
struct alignas(16) Channels {
  float q_factors[DIM], k_factors[DIM], k_centres[DIM];
  float v_centres[VALUE_DIM], v_peaks[VALUE_DIM];  // a peak is the largest distance from the centre
};

struct QuantisedScales {
  Strided rows;      // of RowScale, like the lse
  float* keys;       // [slot][KV head][KEY_GROUPS]
  void* channels;    // Channels[sequence][KV head]
  int* first_slots;  // of each sequence; negative if there was no room, which takes offsets that overlap
  int kv_heads;

  DEVICE float* of_keys(int slot, int kv_head) const {
    return keys + (i64(slot) * kv_heads + kv_head) * KEY_GROUPS;
  }
  DEVICE Channels& of_channels(int sequence, int kv_head) const {
    return static_cast<Channels*>(channels)[i64(sequence) * kv_heads + kv_head];
  }
};
