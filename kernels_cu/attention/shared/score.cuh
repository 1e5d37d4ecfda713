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

// Reads the bias and the mask straight from global memory, for a thread's i-th column of its row `half`.
struct DirectEntries {
  static DEVICE Pair existing(const Work& work, Pair at) {
    return at.key = min(at.key, work.live.end - 1), at;
  }

  DEVICE Real bias(const AttentionParams& p, const Work& work, Pair at, int half, int i) const {
    return read_bias(p, existing(work, at));
  }
  DEVICE bool mask(const AttentionParams& p, const Work& work, Pair at, int half, int i) const {
    return read_mask(p, existing(work, at));
  }
};

// Replaces each of a thread's scores with `change(score, pair, half, i)`. The two rows go side by side, so
// that what a function makes of a key alone is used twice and then dropped.
template <int N, class Keys, class Change>
DEVICE void change_scores(const AttentionParams& p, const Work& work, int first_row, Accumulator<N, Real>& s,
                          const Keys& keys, Change change) {
  auto pair_of = [&](int half) -> Pair {
    const Row row(p, work, first_row + s.row(half));
#ifdef ONE_HEAD
    return {work.sequence, work.head, work.token + row.token, work.position + first_row + s.row(half)};
#endif
    return {work.sequence, row.head, work.token + row.token, work.position + row.token};
  };
  Pair pairs[2] = {pair_of(0), pair_of(1)};
  UNROLL
  for (int i = 0; i < s.PER_ROW; i++) {
    pairs[0].key = pairs[1].key = keys.position(i);
    UNROLL
    for (int half = 0; half < 2; half++) s.at(half, i) = change(s.at(half, i), pairs[half], half, i);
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

// Scores the 16 rows of a tile from `first_row`. `unmasked` is the caller's copy of work.unmasked, and `full`
// is the tile's bit in the tile map.
template <int N, class Keys, class Entries = DirectEntries>
DEVICE void score(const AttentionParams& p, const Work& work, Range unmasked, int first_row,
                  Accumulator<N, Real>& s, const Keys& keys, bool full = false, const Entries& entries = {}) {
  const bool has_entries = !SAME<Entries, DirectEntries> || work.live.end > 0;  // or else all is hidden below
  if (!HAS_BIAS || has_entries) {
    change_scores(p, work, first_row, s, keys, [&](Real product, Pair at, int half, int i) {
      return modified(p, capped(p, product), entries.bias(p, work, at, half, i), at);
    });
  }
  if (HAS_MASK && !full && (!MASK || has_entries)) {
    change_scores(p, work, first_row, s, keys, [&](Real score, Pair at, int half, int i) {
      return masked(p, score, entries.mask(p, work, at, half, i), at);
    });
  }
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
