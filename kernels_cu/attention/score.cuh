// From products q.k to scores: the cap, ALiBi, the bias and every mask.
//
// A score is left in multiples of `p.unit`, which the softmax folds into its exponent for free. That is the scale
// or the cap, unless something must be added to true scores: then PRESCALE is set, and the unit is 1.
#include "attention/keys.cuh"
#include "common/mma.cuh"

// The positions of a thread's columns are origin + step(i). Comparing steps saves an addition for each.
struct ConsecutiveKeys {
  int first;  // the position of column 0

  DEVICE int origin() const { return first + Accumulator<8>::first_column(); }
  DEVICE int step(int i) const { return Accumulator<8>::column_step(i); }
  DEVICE bool any_before(int key) const { return first < key; }
  DEVICE bool any_from(int key, int columns) const { return first + columns > key; }
};

// What a loader notes about a tile of listed keys.
struct ListedKeys {
  int positions[KEYS];
  int lowest, highest;

  DEVICE int origin() const { return 0; }
  DEVICE int step(int i) const { return positions[Accumulator<8>::first_column() + Accumulator<8>::column_step(i)]; }
  DEVICE bool any_before(int key) const { return lowest < key; }
  DEVICE bool any_from(int key, int) const { return highest >= key; }

  // One warp notes the positions that `key_at` gives for the columns.
  template <class KeyAt>
  DEVICE void note(KeyAt key_at) {
    int low = NO_KEY, high = 0;
    UNROLL for (int first = 0; first < KEYS; first += 32) {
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

// Scores the 16 rows of a tile from `first_row`.
class Scorer {
  const AttentionParams& p;
  const Work* work;
  int first_row;
  KeyRange clear;  // keys that no position hides from any of the rows

 public:
  DEVICE Scorer(const AttentionParams& p, int first_row) : p(p), first_row(first_row) {}

  DEVICE void turn_to(const Work& tile) {
    work = &tile;
    const Divisor& heads = p.packing.heads;
    clear = tile.seen_by_all(p, heads.quotient(first_row), heads.quotient(first_row + 15));
    clear = {uniform(clear.begin), uniform(clear.end)};
  }

  template <int N, class Keys>
  DEVICE void apply(Accumulator<N>& s, const Keys& keys) const {
    UNROLL for (int i = 0; i < N / 2; i++) {
      if (SOFTCAP) s.values[i] = fast_tanh(s.values[i] * p.cap_input);
      if (PRESCALE) s.values[i] *= p.prescale;
    }
    if (ALIBI || MASK || !SAME<BIAS, void>) add_terms<BIAS>(s, keys);
    if (keys.any_from(clear.end, N)) hide<true>(s, keys);
    if (keys.any_before(clear.begin)) hide<false>(s, keys);
  }

 private:
  template <bool LATER_KEYS, int N, class Keys>
  DEVICE void hide(Accumulator<N>& s, const Keys& keys) const {
    UNROLL for (int half = 0; half < 2; half++) {
      const int token = p.packing.heads.quotient(first_row + s.row(half));
      const KeyRange seen = work->seen_by_any(p, token, token);
      const int edge = (LATER_KEYS ? seen.end : seen.begin) - keys.origin();
      UNROLL for (int i = 0; i < s.PER_ROW; i++) {
        if (LATER_KEYS ? keys.step(i) >= edge : keys.step(i) < edge) s.at(half, i) = -INF;
      }
    }
  }

  template <class Bias, int N, class Keys>
  DEVICE void add_terms(Accumulator<N>& s, const Keys& keys) const {
    const int key_count = work->live.end;
    if (key_count == 0) return;
    UNROLL for (int half = 0; half < 2; half++) {
      const Row row(p, *work, first_row + s.row(half));
      const int query = work->token + row.token, position = work->position + row.token;
      const float slope = ALIBI ? p.alibi_slopes(work->sequence, row.head) : 0;
      UNROLL for (int i = 0; i < s.PER_ROW; i++) {
        const int key = min(keys.origin() + keys.step(i), key_count - 1);  // later ones are hidden anyway
        float& x = s.at(half, i);
        if (ALIBI) x -= slope * abs(position - key);
        if constexpr (!SAME<Bias, void>) {
          x += widen(p.bias.at<const Bias>(work->sequence, row.head, query)[key * p.bias.strides[3]]);
        }
        if (MASK && !p.mask.at<const bool>(work->sequence, row.head, query)[key * p.mask.strides[3]]) x = -INF;
      }
    }
  }
};
