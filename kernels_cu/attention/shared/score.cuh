// From a warp's products q.k to scores, by the rules and by position, and dropout of the weights.
#include "attention/shared/dropout.cuh"
#include "attention/shared/keys.cuh"
#include "attention/shared/rules.cuh"
#include "common/mma.cuh"

// There are two kinds of key tile, consecutive and listed. Each gives the key position of a thread's i-th
// column, and a bit for each of the thread's columns that is in a range.
struct ConsecutiveKeys {
  int first;  // the position of column 0

  DEVICE int position(int i) const {
    return first + Accumulator<8>::first_column() + Accumulator<8>::column_step(i);
  }
  DEVICE bool all_in(Range range, int columns) const { return range.holds(first, columns); }

  template <class Bits, int COUNT>
  DEVICE Bits bits_in(Range range) const {
    auto before = [&](int key) {
      const int steps = min(max(key - position(0), 0), 4 * COUNT);
      const int count = steps / 8 * 2 + min(steps % 8, 2);
      return count == 8 * sizeof(Bits) ? ~Bits(0) : (Bits(1) << count) - 1;
    };
    return before(range.end) & ~before(range.begin);
  }
};

// The positions in a tile of sparse keys, which the warp that loads the tile records.
struct ListedKeys {
  int positions[SOURCE == SPARSE ? KEYS : 1];
  int lowest, highest;

  DEVICE int position(int i) const { return positions[ConsecutiveKeys{0}.position(i)]; }
  DEVICE bool all_in(Range range, int) const { return lowest >= range.begin && highest < range.end; }

  template <class Bits, int COUNT>
  DEVICE Bits bits_in(Range range) const {
    Bits bits = 0;
#pragma unroll 4
    for (int i = 0; i < COUNT; i++) bits |= Bits(range.holds(position(i))) << i;
    return bits;
  }

  // One warp records the positions that `key_at` gives for the columns.
  template <class KeyAt>
  DEVICE void record(KeyAt key_at) {
    int low = NO_KEY, high = 0;
    UNROLL
    for (int first = 0; first < KEYS; first += 32) {
      const int column = min(first + lane_id(), KEYS - 1), key = key_at(column);
      positions[column] = key, low = min(low, key), high = max(high, key);
    }
    lowest = warp_min(low), highest = warp_max(high);
    __syncwarp();
  }
};

// Reads the bias and the mask straight from global memory.
struct DirectEntries {
  DEVICE Entry operator()(const AttentionParams& p, const Work& work, const Row& row, int key, int,
                          int) const {
    return Entry::read(p, work.sequence, row.head, work.token + row.token, min(key, work.live.end - 1));
  }
};

template <int N, class Keys, class Entries>
DEVICE void add_terms(const AttentionParams& p, const Work& work, int first_row, Accumulator<N, Real>& s,
                      const Keys& keys, const Entries& entries) {
  if (SAME<Entries, DirectEntries> && work.live.end == 0) return;
  UNROLL
  for (int half = 0; half < 2; half++) {
    const Row row(p, work, first_row + s.row(half));
    const int position = work.position + row.token;
    const Real slope = alibi_slope(p, work.sequence, row.head);
    UNROLL
    for (int i = 0; i < s.PER_ROW; i++) {
      const int key = keys.position(i);
      s.at(half, i) =
          with_terms(p, s.at(half, i), slope, u32(position) - key, entries(p, work, row, key, half, i));
    }
  }
}

// The causal and window masks. Testing bits halves the instructions, since one instruction moves seven bits
// to predicates.
template <int N, class Keys>
DEVICE void hide_by_position(const AttentionParams& p, const Work& work, int first_row,
                             Accumulator<N, Real>& s, const Keys& keys) {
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

// Scores the 16 rows of a tile from `first_row`. `clear` is the caller's copy of work.unmasked.
template <int N, class Keys, class Entries = DirectEntries>
DEVICE void score(const AttentionParams& p, const Work& work, Range unmasked, int first_row,
                  Accumulator<N, Real>& s, const Keys& keys, const Entries& entries = {}) {
  UNROLL
  for (int i = 0; i < N / 2; i++) {
    const Real x = capped(p, s.values[i]);
    s.values[i] = HAS_TERMS ? x : prescaled(p, x);
  }
  if (HAS_TERMS) add_terms(p, work, first_row, s, keys, entries);
  // The vote tells the compiler that the warp cannot diverge here.
  if (__builtin_expect(!__all_sync(ALL_LANES, keys.all_in(unmasked, N)), false))
    hide_by_position(p, work, first_row, s, keys);
}

// Comes after the softmax has summed the weights.
template <int N>
DEVICE void drop_weights(const AttentionParams& p, const Work& work, int first_row,
                         Accumulator<N, Real>& weights, ConsecutiveKeys keys) {
  UNROLL
  for (int half = 0; half < 2 && DROPOUT; half++) {
    const Row row(p, work, first_row + weights.row(half));
    const DropoutRow pattern = DropoutRow::of(p, work.sequence, row.head, work.token + row.token);
    UNROLL
    for (int i = 0; i < weights.PER_ROW; i++) {
      if (!pattern.keeps(p, keys.position(i))) weights.at(half, i) = 0;
    }
  }
}
