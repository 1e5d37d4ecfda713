// From a warp's products q.k to scores, by the rules and by position, and dropout of the weights.
#include "attention/mods/warp_tile.cuh"
#include "attention/shared/dropout.cuh"
#include "attention/shared/keys.cuh"
#include "attention/shared/score_units.cuh"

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

  // The same for the keys that pass a test, which the warp makes once for each key.
  template <class Bits, int COUNT, class Test>
  DEVICE Bits bits_where(Test passes) const {
    Bits bits = 0;
    UNROLL
    for (int i = 0; i < COUNT; i += 8) {
      const u32 word = __ballot_sync(ALL_LANES, passes(first + 4 * i + lane_id()));
      // A thread has two bits in each byte, and the product moves them all to the top byte.
      bits |= Bits((word >> Accumulator<8>::first_column() & 0x03030303) * 0x01041040 >> 24) << i;
    }
    return bits;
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

  // The same for whole blocks, whose first keys go round the lanes. A block that is absent has NO_KEY.
  DEVICE void record_blocks(int start) {
    auto key = [](int start, int offset) -> int { return min(u32(start) + offset, NO_KEY); };
    UNROLL
    for (int first = 0; first < KEYS; first += 32) {
      positions[first + lane_id()] =
          key(__shfl_sync(ALL_LANES, start, first / SPARSE_BLOCK), first % SPARSE_BLOCK + lane_id());
    }
    lowest = warp_min(start), highest = key(warp_max(start), SPARSE_BLOCK - 1);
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

// Turns the products of a tile's 16 rows from `first_row` into scores. The constructor does all that needs no
// product. `full` is the tile's bit in the tile map, and UNPACKED says that no heads are packed.
template <int N, class Keys, bool UNPACKED = false>
class Scorer {
  using Products = Accumulator<N, Real>;
  const AttentionParams& p;
  const Work& work;
  int first_row;
  const Keys& keys;
  bool full;
  ColumnBits<N> padding = 0;  // the thread's columns that the mask of keys hides
  BadPairs<N> bad;
  DistanceTerms<N, UNPACKED && SAME<Keys, ConsecutiveKeys>> terms;

 public:
  DEVICE Scorer(const AttentionParams& p, const Work& work, int first_row, const Keys& keys, bool full)
      : p(p), work(work), first_row(first_row), keys(keys), full(full) {
    if constexpr (SAME<Keys, ConsecutiveKeys>) {
      terms.evaluate(p, [&](int column) -> Pair {
        return {work.sequence, work.head, 0, work.position + first_row + 15, keys.first + column};
      });
    }
    if constexpr (KEY_MASK) {
      auto is_hidden = [&](int key) { return work.live.holds(key) && !read_key_mask(p, work.sequence, key); };
      if (!full) padding = keys.template bits_where<ColumnBits<N>, N / 4>(is_hidden);
    }
    if (!MASK_MOD || full) return;
    const Pair rows[2] = {row_pair(0), row_pair(1)};
    bad.find(p, [&](int half, int i) { return with_key(rows[half], i); });
  }

  // `unmasked` is the caller's copy of work.unmasked.
  template <class Entries = DirectEntries>
  DEVICE void score(Products& s, Range unmasked, const Entries& entries = {}) {
    const bool has_entries =
        !SAME<Entries, DirectEntries> || work.live.end > 0;  // or else all is hidden below
    terms.distribute();
    if (!HAS_BIAS || has_entries) {
      change(s, [&](Real product, Pair at, int half, int i) {
        return modified(p, capped(p, product), entries.bias(p, work, at, half, i), at,
                        terms.at(p, at, half, i));
      });
    }
    if (MASK && !full && has_entries)
      change(s,
             [&](Real x, Pair at, int half, int i) { return entries.mask(p, work, at, half, i) ? x : -INF; });
    if (MASK_MOD && !full) {
      if (__builtin_expect(bad.any, false)) excuse_hidden_pairs(s);
      change(s, [&](Real x, Pair at, int, int) { return mask_mod(p, at).visible ? x : -INF; });
    }
    // The vote tells the compiler that the warp cannot diverge here.
    if (__builtin_expect(!__all_sync(ALL_LANES, keys.all_in(unmasked, N) && !padding), false))
      hide_by_position(s);
    UNROLL
    for (int half = 0; half < 2; half++) {
      if (bad.bits[half]) s.at(half, 0) = NOT_A_NUMBER;
    }
  }

 private:
  DEVICE Pair row_pair(int half) const {
    const Row row(p, work, first_row + Products::row(half));
    return {work.sequence, UNPACKED ? work.head : row.head, work.token + row.token,
            work.position + row.token};
  }

  DEVICE Pair with_key(Pair at, int i) const {
    at.key = keys.position(i);
    __builtin_assume(at.key >= 0);  // which shortens a function's divisions and index checks
    return at;
  }

  // Replaces each of a thread's scores with `to(score, pair, half, i)`. The two rows go side by side, so that
  // what a function makes of a key alone is used twice and then dropped.
  template <class To>
  DEVICE void change(Products& s, To to) const {
    const Pair rows[2] = {row_pair(0), row_pair(1)};
    UNROLL
    for (int i = 0; i < s.PER_ROW; i++) {
      UNROLL
      for (int half = 0; half < 2; half++)
        s.at(half, i) = to(s.at(half, i), with_key(rows[half], i), half, i);
    }
  }

  DEVICE ColumnBits<N> visible_by_position(int half) const {
    const int token = p.packing.heads.quotient(first_row + Products::row(half));
    return keys.template bits_in<ColumnBits<N>, N / 4>(work.seen_by_any(p, token, token)) & ~padding;
  }

  // A bad index spoils a row only where nothing else hides the key.
  DEVICE void excuse_hidden_pairs(Products& s) {
    UNROLL
    for (int half = 0; half < 2; half++) {
      bad.bits[half] &= visible_by_position(half);
      UNROLL
      for (int i = 0; i < s.PER_ROW && (SCORE_MOD || HAS_BIAS || MASK); i++) {
        if (s.at(half, i) == -INF) bad.bits[half] &= ~(ColumnBits<N>(1) << i);
      }
    }
  }

  // The causal, window and key masks. Testing bits halves the instructions, since one instruction moves seven
  // bits to predicates.
  DEVICE void hide_by_position(Products& s) const {
    UNROLL
    for (int half = 0; half < 2; half++) {
      const auto visible = visible_by_position(half);
      UNROLL
      for (int i = 0; i < s.PER_ROW; i++) {
        if (!(u32(visible >> i / 32 * 32) & 1u << i % 32)) s.at(half, i) = hidden_score();
      }
    }
  }
};

// The same in one step.
template <int N, class Keys, class Entries = DirectEntries>
DEVICE void score(const AttentionParams& p, const Work& work, Range unmasked, int first_row,
                  Accumulator<N, Real>& s, const Keys& keys, bool full = false, const Entries& entries = {}) {
  Scorer<N, Keys>(p, work, first_row, keys, full).score(s, unmasked, entries);
}

// The dropout of a warp's 16 rows.
class RowDropout {
  DropoutRow patterns[2];

 public:
  static DEVICE DropoutRow pattern(const AttentionParams& p, const Work& work, int row_in_tile) {
    const Row row(p, work, row_in_tile);
    return DROPOUT ? DropoutRow::of(p, work.sequence, row.head, work.token + row.token) : DropoutRow{};
  }

  RowDropout() = default;
  DEVICE RowDropout(const AttentionParams& p, const Work& work, int first_row) {
    UNROLL
    for (int half = 0; half < 2; half++)
      patterns[half] = pattern(p, work, first_row + Accumulator<8>::row(half));
  }

  // For a kernel that is short of registers, and keeps one row's pattern in each lane.
  DEVICE RowDropout(DropoutRow own, int first_lane) {
    UNROLL
    for (int half = 0; half < 2 && DROPOUT; half++) {
      const int lane = first_lane + Accumulator<8>::row(half);
      patterns[half] = {__shfl_sync(ALL_LANES, own.offset, lane), __shfl_sync(ALL_LANES, own.flips, lane)};
    }
  }

  // Comes after the softmax has summed the weights.
  template <int N>
  DEVICE void apply(const AttentionParams& p, Accumulator<N, Real>& weights, ConsecutiveKeys keys) const {
    UNROLL
    for (int i = 0; i < weights.PER_ROW && DROPOUT; i++) {
      UNROLL
      for (int half = 0; half < 2; half++) {
        if (!patterns[half].keeps(p, keys.position(i))) weights.at(half, i) = 0;
      }
    }
  }
};
