// Quantises 16-bit q, k and v for the Hopper prefill, in three launches.
//
// Q and K become int8, after three changes that leave the softmax as it was and shrink their largest values.
// K loses its centre. Each channel is scaled up in one and down in the other, until both are as wide. Then
// both are rotated by a Hadamard matrix, which spreads an outlier over 32 channels. V loses its centre too,
// and becomes float8 with a scale for each channel.
//
// Macros: ELEMENT, DIM (a multiple of 32), VALUE_DIM, KEYS, and ROW_THREADS for `quantise_rows`.
#include "attention/forward/quantised.cuh"
#include "common/batch.cuh"
#include "common/float8.cuh"
#include "common/reduce.cuh"

using Chunk = Vector<ELEMENT, 8>;

struct QuantiseParams {
  Batch batch;
  Strided q, k, v;
  Strided q_bytes;
  u8* k_bytes;  // [slot][KV head][KEYS][DIM]
  u8* v_bytes;  // [slot][KV head][VALUE_DIM][KEYS]
  QuantisedScales scales;
  Divisor heads, kv_heads;
  int group, dim, value_dim, left;
  int q_tiles, slots;  // no batch of this shape has more tiles of KEYS queries, or keys
};

DEVICE constexpr int power_of_two(int least) { return least > 1 ? 2 * power_of_two((least + 1) / 2) : 1; }
DEVICE int add(int a, int b) { return a + b; }
DEVICE float finite_or_zero(float x) { return fabs(x) < INF ? x : 0; }
DEVICE int first_live(const QuantiseParams& p, const Sequence& s) {
  return max(s.kv_len - s.q_len - p.left, 0);
}

// Zeros if `row` is null, and past its last column.
DEVICE uint4 load_chunk(const ELEMENT* row, int chunk, int columns) {
  return row && 8 * chunk < columns ? __ldg(reinterpret_cast<const uint4*>(row) + chunk) : uint4{};
}
DEVICE float item(const uint4& chunk, int i) { return widen(reinterpret_cast<const Chunk&>(chunk)[i]); }
DEVICE Vector<float, 8> of_chunk(const float* channels, int chunk) {
  return reinterpret_cast<const Vector<float, 8>*>(channels)[chunk];
}

// KEYS consecutive queries or keys of one sequence.
struct Span {
  Sequence sequence;
  int first;

  // Finds the batch's span number `index`, if there is one. A whole warp calls it.
  template <bool OF_KEYS>
  DEVICE bool find(const Batch& batch, int index) {
    int before;
    if (batch.q_offsets) {
      auto spans = [](const Sequence& s) { return ceil_div(OF_KEYS ? s.kv_len : s.q_len, KEYS); };
      if (!BatchCursor<int>().seek(batch, spans, index, sequence, before)) return false;
    } else {
      const u32 each = ceil_div(OF_KEYS ? batch.capacity : batch.q_rows, KEYS);
      sequence = with_keys(batch, index / each, 0, batch.q_rows), before = sequence.index * each;
    }
    first = (index - before) * KEYS;
    return true;
  }

  // The same for a slot that the prefill may read.
  DEVICE bool find_slot(const QuantiseParams& p, int slot) {
    return find<true>(p.batch, slot) && first < sequence.kv_len && first + KEYS > first_live(p, sequence);
  }

  // Null unless the key is live.
  DEVICE const ELEMENT* key(const QuantiseParams& p, const Strided& array, int row, int kv_head) const {
    const bool live = row < KEYS && first + row >= first_live(p, sequence) && first + row < sequence.kv_len;
    return live ? array.at<const ELEMENT>(sequence.index, sequence.kv_begin + first + row, kv_head) : nullptr;
  }
};

// Finds sequence `index` and its first slot, with one warp.
DEVICE int find_sequence(const Batch& batch, int index, Sequence& sequence) {
  if (!batch.q_offsets) {
    sequence = with_keys(batch, index, 0, batch.q_rows);
    return index * ceil_div(batch.capacity, KEYS);
  }
  int slot = 0;
  for (SequenceScan scan;;) {
    const Sequence own = scan.next(batch);
    slot += across_warp(own.index < index ? ceil_div(own.kv_len, KEYS) : 0, add);
    if (const u32 lanes = __ballot_sync(ALL_LANES, own.index == index)) {
      sequence = from_lane(own, __ffs(lanes) - 1);
      return slot;
    }
  }
}

// Any centre and any factors give the same attention, so a sample of the rows is enough to choose them.
constexpr int SAMPLES = 512, SAMPLE_THREADS = 1024;
constexpr int SAMPLE_CHUNKS = power_of_two((DIM > VALUE_DIM ? DIM : VALUE_DIM) / 8);
constexpr int SAMPLE_LANES = SAMPLE_THREADS / SAMPLE_CHUNKS;  // threads that share a channel
using PartialSums = float[SAMPLE_LANES][8 * SAMPLE_CHUNKS];

// Of channel threadIdx.x. Values that are not finite count as 0, so that they spoil only their own rows.
struct Moments {
  float mean, square;

  template <class RowAt>
  DEVICE Moments(PartialSums& partial, int columns, RowAt row_at) {
    const int chunk = threadIdx.x % SAMPLE_CHUNKS, lane = threadIdx.x / SAMPLE_CHUNKS;
    Vector<float, 8> sums = {}, squares = {};
#pragma unroll 8
    for (int sample = 0; sample < SAMPLES; sample += SAMPLE_LANES) {
      const uint4 values = load_chunk(row_at(sample + lane), chunk, columns);
      UNROLL
      for (int i = 0; i < 8; i++) {
        const float x = finite_or_zero(item(values, i)) / SAMPLES;
        sums.items[i] += x, squares.items[i] += x * x;
      }
    }
    auto total = [&](const Vector<float, 8>& own) {
      __syncthreads();
      reinterpret_cast<Vector<float, 8>*>(partial[lane])[chunk] = own;
      __syncthreads();
      float sum = 0;
      if (threadIdx.x >= 8 * SAMPLE_CHUNKS) return sum;
#pragma unroll 16
      for (int i = 0; i < SAMPLE_LANES; i++) sum += partial[i][threadIdx.x];
      return sum;
    };
    mean = total(sums), square = total(squares) * SAMPLES;
  }

  // A mean within the sample's noise stays. Subtracting it would give V's rounding errors a bias, which
  // does not average out over many keys.
  DEVICE float centre() const { return 26 * mean * mean > square ? mean : 0; }
  DEVICE float centred_square() const { return fmax(square - centre() * centre(), 0.0f); }
};

// A block takes one KV head of one sequence.
extern "C" __global__ void __launch_bounds__(SAMPLE_THREADS)
    sample_channels(const __grid_constant__ QuantiseParams p) {
  __shared__ __align__(16) PartialSums partial;
  __shared__ float warp_sums[2][32];
  const int index = p.kv_heads.quotient(blockIdx.x), kv_head = blockIdx.x - index * p.kv_heads.value;
  await_prior_kernel();
  Sequence s;
  const int slot = find_sequence(p.batch, index, s), begin = first_live(p, s);
  if (threadIdx.x == 0 && kv_head == 0)
    p.scales.first_slots[index] = slot >= 0 && ceil_div(s.kv_len, KEYS) <= p.slots - slot ? slot : -1;

  auto spread = [](int sample, int count) { return int(u64(sample) * count / SAMPLES); };
  auto key_at = [&](const Strided& array, int sample) {
    const int row = s.kv_begin + begin + spread(sample, s.kv_len - begin);
    return s.kv_len > begin ? array.at<const ELEMENT>(index, row, kv_head) : nullptr;
  };
  UNROLL  // K and V wait in L2, while Q is summed
  for (int column = 0; column < 8 * SAMPLE_CHUNKS; column += 64) {
    const bool values = threadIdx.x >= SAMPLES;
    const ELEMENT* row = key_at(values ? p.v : p.k, threadIdx.x % SAMPLES);
    if (row && column < (values ? p.value_dim : p.dim)) prefetch_line(row + column);
  }
  const Moments q(partial, p.dim, [&](int sample) {
    const int row = s.q_begin + spread(sample, s.q_len), head = kv_head * p.group + sample % p.group;
    return s.q_len ? p.q.at<const ELEMENT>(index, row, head) : nullptr;
  });
  const Moments k(partial, p.dim, [&](int sample) { return key_at(p.k, sample); });
  const Moments v(partial, p.value_dim, [&](int sample) { return key_at(p.v, sample); });

  float totals[2] = {q.square, k.centred_square()};
  sum_over_group(totals, SAMPLE_THREADS, warp_sums);
  // A channel that the sample finds empty may not be, so none counts as less than a quarter as wide as usual.
  const float q_share = q.square * p.dim / totals[0], k_share = k.centred_square() * p.dim / totals[1];
  const float ratio = (k_share + 0.0625f) / (q_share + 0.0625f);
  // These signs keep the rotation from gathering a constant into one channel.
  const int channel = threadIdx.x, sign = __popc(channel & channel >> 1) % 2 ? -1 : 1;
  const float factor = sign * (ratio > 0 && ratio < INF ? sqrt(sqrt(ratio)) : 1);
  Channels& channels = p.scales.of_channels(index, kv_head);
  if (channel < DIM) {
    channels.q_factors[channel] = factor, channels.k_factors[channel] = 1 / factor;
    channels.k_centres[channel] = k.centre();
  }
  if (channel < VALUE_DIM) channels.v_centres[channel] = v.centre(), channels.v_peaks[channel] = 1e-30f;
}

// A thread's 32 channels of a row of Q or K. A block has one group of a span's rows.
class RowPart {
  static constexpr int PARTS = DIM / 32;
  uint4 chunks[4];
  float values[32];

 public:
  static constexpr int LANES = power_of_two(PARTS);  // to a row
  const int part = threadIdx.x % LANES;

  static DEVICE int row_in(int group) {
    return threadIdx.x / LANES / 2 * 8 + 2 * group + threadIdx.x / LANES % 2;
  }

  DEVICE void load(const ELEMENT* row, int columns) {
    UNROLL
    for (int i = 0; i < 4; i++) chunks[i] = load_chunk(part < PARTS ? row : nullptr, chunk(i), columns);
  }

  // Calls `change(value, centre, factor)` for each value, rotates the results, and returns the bits of the
  // largest's size. A NaN is larger than any other.
  template <class Change>
  DEVICE int rotate(const float* centres, const float* factors, Change change) {
    UNROLL
    for (int i = 0; i < 4; i++) {
      const auto centre = of_chunk(centres, chunk(i)), factor = of_chunk(factors, chunk(i));
      UNROLL
      for (int j = 0; j < 8; j++) values[8 * i + j] = change(item(chunks[i], j), centre[j], factor[j]);
    }
    UNROLL
    for (int distance = 1; distance < 32; distance *= 2) {
      UNROLL
      for (int i = 0; i < 32; i++) {
        if (i & distance) continue;
        const float a = values[i], b = values[i + distance];
        values[i] = a + b, values[i + distance] = a - b;
      }
    }
    float largest = 0;
    UNROLL
    for (int i = 0; i < 32; i++) largest = fmax(largest, fabs(values[i]));
    // Whatever is not finite has reached every value.
    return part >= PARTS ? 0 : __float_as_int(fabs(values[0]) < INF ? largest : NOT_A_NUMBER);
  }

  // Stores integers from -127 to 127, and returns their unit.
  DEVICE float store(u8* row, int largest) const {
    const float size = __int_as_float(max(largest, __float_as_int(1e-30f))), factor = 127 * reciprocal(size);
    u32 words[8];
    UNROLL
    for (int i = 0; i < 8; i++) {
      auto rounded = [&](int j) { return __float_as_uint(fma(values[4 * i + j], factor, 0x1.8p23f)); };
      words[i] = __byte_perm(__byte_perm(rounded(0), rounded(1), 0x40),
                             __byte_perm(rounded(2), rounded(3), 0x40), 0x5410);
    }
    UNROLL
    for (int i = 0; i < 2 && row && part < PARTS; i++)
      reinterpret_cast<uint4*>(row)[chunk(i)] = {words[4 * i], words[4 * i + 1], words[4 * i + 2],
                                                 words[4 * i + 3]};
    return size * (1.0f / 127);
  }

 private:
  DEVICE int chunk(int i) const { return min(part, PARTS - 1) + PARTS * i; }
};
static_assert(ROW_THREADS >= KEYS / KEY_GROUPS * RowPart::LANES);

DEVICE void quantise_queries(const QuantiseParams& p, int block) {
  const int rest = p.heads.quotient(block), head = block - rest * p.heads.value;
  Span span;
  if (!span.find<false>(p.batch, rest / KEY_GROUPS)) return;
  const Sequence& s = span.sequence;
  const int own = RowPart::row_in(rest % KEY_GROUPS), row = s.q_begin + span.first + own;
  const bool exists = own < KEYS && span.first + own < s.q_len, attends = s.kv_len > 0;
  RowPart part;
  part.load(exists && attends ? p.q.at<const ELEMENT>(s.index, row, head) : nullptr, p.dim);

  const Channels& channels = p.scales.of_channels(max(s.index, 0), head / p.group);
  float offset = 0;
  int largest = part.rotate(channels.k_centres, channels.q_factors, [&](float x, float centre, float factor) {
    offset += x * centre;
    return x * factor;
  });
  largest = over_lanes(largest, part.LANES, [](int a, int b) { return max(a, b); });
  offset = sum_over_lanes(offset, part.LANES);
  // Each of the two rotations has lengthened its rows by sqrt(32).
  float scale = part.store(exists ? p.q_bytes.at<u8>(s.index, row, head) : nullptr, largest) / 32;
  if (attends && p.scales.first_slots[s.index] < 0) scale = NOT_A_NUMBER;
  if (exists && part.part == 0) *p.scales.rows.at<RowScale>(s.index, row, head) = {scale, offset};
}

DEVICE void quantise_keys(const QuantiseParams& p, int block) {
  __shared__ int warp_largest[ROW_THREADS / 32];
  const int rest = p.kv_heads.quotient(block), kv_head = block - rest * p.kv_heads.value;
  const int slot = rest / KEY_GROUPS, group = rest % KEY_GROUPS, row = RowPart::row_in(group);
  Span span;
  if (!span.find_slot(p, slot)) return;
  const ELEMENT* key = span.key(p, p.k, row, kv_head);
  RowPart part;
  part.load(key, p.dim);

  const Channels& channels = p.scales.of_channels(span.sequence.index, kv_head);
  const float live = bool(key);
  warp_largest[threadIdx.x / 32] =
      warp_max(part.rotate(channels.k_centres, channels.k_factors, [&](float x, float centre, float factor) {
        return fma(-live, centre, x) * factor;
      }));
  __syncthreads();
  const int largest = warp_max(warp_largest[min(lane_id(), ROW_THREADS / 32 - 1)]);
  u8* const bytes = p.k_bytes + ((i64(slot) * p.kv_heads.value + kv_head) * KEYS + row) * DIM;
  const float scale = part.store(row < KEYS ? bytes : nullptr, largest);
  if (threadIdx.x == 0) p.scales.of_keys(slot, kv_head)[group] = scale;
}

// Unlike a sum, a maximum comes out the same in any order.
DEVICE void find_value_peaks(const QuantiseParams& p, int block) {
  constexpr int CHUNKS = VALUE_DIM / 8, LANES = ROW_THREADS / CHUNKS, LOADS = 8;
  __shared__ Vector<float, 8> partial[LANES][CHUNKS];
  const int slot = p.kv_heads.quotient(block), kv_head = block - slot * p.kv_heads.value;
  Span span;
  if (!span.find_slot(p, slot)) return;
  Channels& channels = p.scales.of_channels(span.sequence.index, kv_head);
  const int chunk = threadIdx.x % CHUNKS, lane = threadIdx.x / CHUNKS;
  Vector<float, 8> peaks = {};
  NO_UNROLL
  for (int first = lane; first < KEYS && lane < LANES; first += LOADS * LANES) {
    uint4 values[LOADS];
    bool live[LOADS];
    UNROLL
    for (int n = 0; n < LOADS; n++) {
      const ELEMENT* row = span.key(p, p.v, first + n * LANES, kv_head);
      values[n] = load_chunk(row, chunk, p.value_dim), live[n] = row;
    }
    const auto centres = of_chunk(channels.v_centres, chunk);
    UNROLL
    for (int i = 0; i < 8 * LOADS; i++) {
      if (live[i / 8])
        peaks.items[i % 8] = fmax(peaks[i % 8], fabs(item(values[i / 8], i % 8) - centres[i % 8]));
    }
  }
  if (lane < LANES) partial[lane][chunk] = peaks;
  __syncthreads();
  for (int channel = threadIdx.x; channel < VALUE_DIM; channel += ROW_THREADS) {
    float peak = 0;
    UNROLL
    for (int i = 0; i < LANES; i++) peak = fmax(peak, partial[i][channel / 8][channel % 8]);
    atomicMax(reinterpret_cast<int*>(channels.v_peaks + channel), __float_as_int(peak));
  }
}

extern "C" __global__ void __launch_bounds__(ROW_THREADS)
    quantise_rows(const __grid_constant__ QuantiseParams p) {
  const int q_blocks = p.q_tiles * KEY_GROUPS * p.heads.value,
            k_blocks = p.slots * KEY_GROUPS * p.kv_heads.value;
  await_prior_kernel();
  if (blockIdx.x < q_blocks) return quantise_queries(p, blockIdx.x);
  if (blockIdx.x < q_blocks + k_blocks) return quantise_keys(p, blockIdx.x - q_blocks);
  find_value_peaks(p, blockIdx.x - q_blocks - k_blocks);
}

constexpr int VALUE_THREADS = 256;

// A block transposes one KV head of one slot, with the keys in the order of sm90/transposing.cuh. It starts
// from the last, which the kernel before has left in L2.
extern "C" __global__ void __launch_bounds__(VALUE_THREADS)
    quantise_values(const __grid_constant__ QuantiseParams p) {
  constexpr int CHUNKS = VALUE_DIM / 8, WORDS = KEYS / 4, LANES = VALUE_THREADS / CHUNKS;
  __shared__ u32 words[8][CHUNKS][WORDS + 1];
  const int block = gridDim.x - 1 - blockIdx.x;
  const int slot = p.kv_heads.quotient(block), kv_head = block - slot * p.kv_heads.value;
  await_prior_kernel();
  Span span;
  if (!span.find_slot(p, slot)) return;
  const Channels& channels = p.scales.of_channels(span.sequence.index, kv_head);
  const int chunk = threadIdx.x % CHUNKS, lane = threadIdx.x / CHUNKS;

  constexpr int ROUNDS = ceil_div(WORDS, LANES);
  uint4 values[ROUNDS][4];
  bool live[ROUNDS][4];
  UNROLL
  for (int i = 0; i < 4 * ROUNDS; i++) {
    const int word = i / 4 * LANES + lane, key = word / 4 * 16 + word % 4 * 2 + i % 2 + i / 2 % 2 * 8;
    const ELEMENT* row = span.key(p, p.v, key, kv_head);
    values[i / 4][i % 4] = load_chunk(row, chunk, p.value_dim), live[i / 4][i % 4] = row;
  }
  const auto centres = of_chunk(channels.v_centres, chunk), peaks = of_chunk(channels.v_peaks, chunk);
  UNROLL
  for (int i = 0; i < 8 * ROUNDS; i++) {
    const int round = i / 8, word = round * LANES + lane, channel = i % 8;
    const float factor = FLOAT8_MAX * reciprocal(peaks[channel]);
    auto scaled = [&](int key) {
      return live[round][key] ? (item(values[round][key], channel) - centres[channel]) * factor : 0;
    };
    if (lane < LANES && word < WORDS)
      words[channel][chunk][word] = e4m3_quad(scaled(0), scaled(1), scaled(2), scaled(3));
  }
  __syncthreads();
  u32* const to = reinterpret_cast<u32*>(p.v_bytes) + i64(block) * VALUE_DIM * WORDS;
#pragma unroll 8
  for (u32 i = threadIdx.x; i < VALUE_DIM * WORDS; i += VALUE_THREADS)
    to[i] = words[i / WORDS % 8][i / WORDS / 8][i % WORDS];
}
