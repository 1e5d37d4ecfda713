// From products q.k to scores: the cap, ALiBi, the bias and every mask.
//
// A score is left in multiples of `p.unit`, which the softmax folds into its exponent for free. That is the
// scale or the cap, unless something must be added to true scores: then PRESCALE is set, and the unit is 1.
#include "attention/keys.cuh"
#include "common/mma.cuh"

// Each kind of tile gives the position of a thread's i-th column, and a bit for each column that is in a
// range.
struct ConsecutiveKeys {
  int first;  // the position of column 0

  DEVICE int position(int i) const {
    return first + Accumulator<8>::first_column() + Accumulator<8>::column_step(i);
  }
  DEVICE bool all_in(KeyRange range, int columns) const { return range.holds(first, columns); }

  template <class Bits, int COUNT>
  DEVICE Bits bits_in(KeyRange range) const {
    auto before = [&](int key) {
      const int steps = min(max(key - position(0), 0), 4 * COUNT);
      const int count = steps / 8 * 2 + min(steps % 8, 2);
      return count == 8 * sizeof(Bits) ? ~Bits(0) : (Bits(1) << count) - 1;
    };
    return before(range.end) & ~before(range.begin);
  }
};

// What a loader notes about a tile of listed keys.
struct ListedKeys {
  int positions[KEYS];
  int lowest, highest;

  DEVICE int position(int i) const { return positions[ConsecutiveKeys{0}.position(i)]; }
  DEVICE bool all_in(KeyRange range, int) const { return lowest >= range.begin && highest < range.end; }

  template <class Bits, int COUNT>
  DEVICE Bits bits_in(KeyRange range) const {
    Bits bits = 0;
#pragma unroll 4
    for (int i = 0; i < COUNT; i++) bits |= Bits(range.holds(position(i))) << i;
    return bits;
  }

  // One warp notes the positions that `key_at` gives for the columns.
  template <class KeyAt>
  DEVICE void note(KeyAt key_at) {
    int low = NO_KEY, high = 0;
    UNROLL
    for (int first = 0; first < KEYS; first += 32) {
      const int column = min(first + lane_id(), KEYS - 1), key = key_at(column);
      positions[column] = key, low = min(low, key), high = max(high, key);
    }
    lowest = __reduce_min_sync(ALL_LANES, low), highest = __reduce_max_sync(ALL_LANES, high);
    __syncwarp();
  }
};

DEVICE float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

template <class Bias, int N, class Keys>
DEVICE void add_terms(const AttentionParams& p, const Work& work, int first_row, Accumulator<N>& s,
                      const Keys& keys) {
  const int key_count = work.live.end;
  if (key_count == 0) return;
  UNROLL
  for (int half = 0; half < 2; half++) {
    const Row row(p, work, first_row + s.row(half));
    const int query = work.token + row.token, position = work.position + row.token;
    const float slope = ALIBI ? p.alibi_slopes(work.sequence, row.head) : 0;
    UNROLL
    for (int i = 0; i < s.PER_ROW; i++) {
      const int key = min(keys.position(i), key_count - 1);  // later ones are hidden anyway
      float& x = s.at(half, i);
      if (ALIBI) x -= slope * abs(position - key);
      if constexpr (!SAME<Bias, void>) {
        x += widen(p.bias.at<const Bias>(work.sequence, row.head, query)[key * p.bias.strides[3]]);
      }
      if (MASK && !p.mask.at<const bool>(work.sequence, row.head, query)[key * p.mask.strides[3]]) x = -INF;
    }
  }
}

// Testing bits halves the instructions, since one of them moves seven bits to predicates.
template <int N, class Keys>
DEVICE void hide_by_position(const AttentionParams& p, const Work& work, int first_row, Accumulator<N>& s,
                             const Keys& keys) {
  using Bits = Choose<(N > 128), u64, u32>;
  UNROLL
  for (int half = 0; half < 2; half++) {
    const int token = p.packing.heads.quotient(first_row + s.row(half));
    const Bits visible = keys.template bits_in<Bits, N / 4>(work.seen_by_any(p, token, token));
    UNROLL
    for (int i = 0; i < s.PER_ROW; i++) {
      if (!(u32(visible >> i / 32 * 32) & 1u << i % 32)) s.at(half, i) = -INF;
    }
  }
}

// Scores the 16 rows of a tile from `first_row`. `clear` is the caller's copy of work.clear.
template <int N, class Keys>
DEVICE void score(const AttentionParams& p, const Work& work, KeyRange clear, int first_row,
                  Accumulator<N>& s, const Keys& keys) {
  UNROLL
  for (int i = 0; i < N / 2; i++) {
    if (SOFTCAP) s.values[i] = fast_tanh(s.values[i] * p.cap_input);
    if (PRESCALE) s.values[i] *= p.prescale;
  }
  if (ALIBI || MASK || !SAME<BIAS, void>) add_terms<BIAS>(p, work, first_row, s, keys);
  // The vote tells the compiler that the warp cannot diverge here.
  if (__builtin_expect(!__all_sync(ALL_LANES, keys.all_in(clear, N)), false))
    hide_by_position(p, work, first_row, s, keys);
}
