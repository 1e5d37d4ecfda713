// From K Q^T and V dO^T to the weights P^T and the gradient dS^T. Keys are rows, and queries columns.
#include "attention/shared/score.cuh"
#include "attention/backward/tables.cuh"
#include "attention/backward/tile_scheduler.cuh"

// What N queries need besides Q and dO, in shared memory. A thread finds four of its columns side by side.
template <int N>
struct RowTerms {
  Vector<Real, 4> shifts[N / 4], deltas[N / 4], remainders[REMAINDER ? N / 4 : 1];
  Vector<DropoutRow, 4> patterns[DROPOUT ? N / 4 : 1];

  // One warp starts the copies, for the queries from `step.query`. Those past the sequence's end get zeros.
  DEVICE void fetch(const BackwardParams& g, const KeyWork& work, Step step) {
    const i64 index = work.row_index(g, step);
    UNROLL
    for (int first = 0; first < N; first += 32) {
      const int column = first + lane_id(), run = column / 16 * 4 + column % 8 / 2;
      const int i = column / 8 % 2 * 2 + column % 2;
      if (column >= N) break;
      const bool absent = step.query + column >= work.q_len;
      copy_term(shifts[run].items[i], g.rows.shift(index + column), absent);
      copy_term(deltas[run].items[i], g.rows.delta(index + column), absent);
      if (REMAINDER) copy_term(remainders[run].items[i], g.rows.remainder(index + column), absent);
      if (DROPOUT)
        patterns[run].items[i] = DropoutRow::of(g.attention, work.sequence, step.head, step.query + column);
    }
  }

  // For a kernel that works out the terms itself. This one's query is in a `row` of the step's tile.
  DEVICE void set(const BackwardParams& g, const KeyWork& work, Step step, u32 row, const RowTerm& term) {
    const u32 column = row % N, run = column / 16 * 4 + column % 8 / 2, i = column / 8 % 2 * 2 + column % 2;
    shifts[run].items[i] = term.shift, deltas[run].items[i] = term.delta;
    if (REMAINDER) remainders[run].items[i] = term.remainder;
    if (DROPOUT)
      patterns[run].items[i] = DropoutRow::of(g.attention, work.sequence, step.head, step.query + row);
  }

  // Those of a thread's i-th column.
  DEVICE Real shift(int i) const { return own(shifts, i); }
  DEVICE Real delta(int i) const { return own(deltas, i); }
  DEVICE Real remainder(int i) const { return REMAINDER ? own(remainders, i) : 0; }
  DEVICE DropoutRow pattern(int i) const { return own(patterns, i); }

 private:
  template <class Item>
  static DEVICE Item own(const Vector<Item, 4>* terms, int i) {
    const Vector<Item, 4> run = terms[i / 4 * 4 + lane_id() % 4];
    return run[i % 4];
  }

  static DEVICE void copy_term(Real& to, const Real* from, bool zero) {
#if ARCH >= 80
    asm volatile(
        "{ .reg .pred zero; setp.ne.b32 zero, %2, 0; cp.async.ca.shared.global [%0], [%1], %3, zero; }" ::"r"(
            shared_address(&to)),
        "l"(from), "r"(int(zero)), "n"(int(sizeof(Real)))
        : "memory");
#else
    to = zero ? 0 : *from;
#endif
  }
};

// Reads the bias and the mask straight from global memory, at a pair that exists.
struct EntriesInPlace {
  DEVICE Real bias(const AttentionParams& p, const KeyWork&, Pair at, int, int) const {
    return read_bias(p, at);
  }
  DEVICE bool mask(const AttentionParams& p, const KeyWork&, Pair at, int, int) const {
    return read_mask(p, at);
  }
};

// A warp's 16 keys against N queries. The rows of Q, dO, K and V that are not live must have been zeros.
//
// Beside score_mod, the generated code has score_mod_gradient(p, score, pair, gradient), the chain rule
// through it. GRADIENT_READS_SCORE says whether that, or a table's term, needs the score.
template <int N, class Entries = EntriesInPlace>
class Scores {
  using Products = Accumulator<N, Real>;
  // Then the weights are formed only once V dO^T is there, since there are no registers for them and the
  // scores.
  static constexpr bool KEEPS_SCORES = SOFTCAP || GRADIENT_READS_SCORE;
  const AttentionParams& p;
  const KeyWork& work;
  Step step;
  int keys[2];
  Entries entries;
  u32 visible[2] = {~0u, ~0u};  // a bit for each of the thread's columns
  Real listings[2] = {1, 1};    // how often each key counts
  DistanceTerms<N, SOURCE != SPARSE> distance_terms;
  static_assert(N <= 128);

 public:
  // `upper` and `lower` are the positions of the thread's two keys. They need not be live. The masks are
  // evaluated here, which needs neither product.
  DEVICE Scores(const BackwardParams& g, const KeyWork& work, Step step, int upper, int lower,
                const Entries& entries = {})
      : p(g.attention), work(work), step(step), keys{upper, lower}, entries(entries) {
    const int last_key = upper - Products::row(0) + 15;
    distance_terms.evaluate(p, [&](int column) { return pair_with(step.query + column, last_key); });
    if (!HAS_MASK || step.full) return;
    if (MASK || MASK_MOD) find_visible_pairs();
    UNROLL
    for (int half = 0; half < 2; half++) {
      if (!read_key_mask(p, work.sequence, existing(half, 0).key)) visible[half] = 0;
    }
  }

  // For a sparse index. `counts` points at that of the thread's upper key.
  DEVICE void count_listings(const float* counts) {
    UNROLL
    for (int half = 0; half < 2 && !step.full; half++) {
      listings[half] = counts[8 * half];
      if (listings[half] == 0) visible[half] = 0;
    }
  }

  // Turns K Q^T into the weights, which needs no V dO^T, or with KEEPS_SCORES only applies the soft cap.
  DEVICE void compute_weights(Products& s, const RowTerms<N>& terms) {
    distance_terms.distribute();
    UNROLL
    for (int i = 0; i < s.PER_ROW; i++) {
      const Real shift = terms.shift(i), remainder = terms.remainder(i);
      UNROLL
      for (int half = 0; half < 2; half++) {
        Real& x = s.at(half, i);
        x = KEEPS_SCORES ? capped(p, x) : weight(x, shift, remainder, half, i);
      }
    }
    if (__builtin_expect(is_unmasked(), true)) return;
    UNROLL
    for (int half = 0; half < 2; half++) {
      hide_by_position(half);
      UNROLL
      for (int i = 0; i < s.PER_ROW && !KEEPS_SCORES; i++) s.at(half, i) = counted(s.at(half, i), half, i);
    }
  }

  // In place of compute_weights(), for a warp that is given another's result.
  DEVICE void skip_weights() {
    if (!KEEPS_SCORES) return;
    distance_terms.distribute();
    if (!is_unmasked()) hide_by_position(0), hide_by_position(1);
  }

  // Follows compute_weights(). Leaves in `s` the weights for dV / p.value_scale, and turns V dO^T into the
  // factors for dK / scale and dQ / scale. `on_gradient(half, i, x)` is given the gradient of each score's
  // bias. Where two warps have the same scores, only one `adds_to_tables`.
  template <class OnGradient>
  DEVICE void differentiate(Products& s, Products& d_p, const RowTerms<N>& terms, bool adds_to_tables,
                            OnGradient on_gradient) const {
    Tables<N> tables;
    UNROLL
    for (int i = 0; i < s.PER_ROW; i++) {
      const Real delta = terms.delta(i);
      const Real shift = KEEPS_SCORES ? terms.shift(i) : 0, remainder = KEEPS_SCORES ? terms.remainder(i) : 0;
      UNROLL
      for (int half = 0; half < 2; half++) {
        Real &x = s.at(half, i), &d_x = d_p.at(half, i);
        const Real cap_slope = SOFTCAP ? 1 - x * x : 1;
        const Real score = GRADIENT_READS_SCORE ? biased(p, x, bias(half, i)) : 0;
        if (KEEPS_SCORES) x = counted(weight(x, shift, remainder, half, i), half, i);
        const bool kept = !DROPOUT || terms.pattern(i).keeps(p, keys[half]);
        d_x = x * ((!DROPOUT ? d_x : kept ? d_x * p.value_scale : 0) - delta);
        tables.add(p, half, i, score, pair(half, i), adds_to_tables && x != 0 ? d_x : 0);
        d_x = score_mod_gradient(p, score, pair(half, i), d_x);
        on_gradient(half, i, d_x);
        d_x *= cap_slope;
        if (!kept) x = 0;
      }
    }
    tables.finish(p, [&](int half, int column) { return pair_with(step.query + column, keys[half]); });
    // A row whose delta is NaN must not spoil the keys that it does not list.
    UNROLL
    for (int i = 0; i < N / 2 && LISTED_BLOCKS && !step.full; i++) {
      if (listings[i / 2 % 2] == 0) d_p.values[i] = 0;
    }
  }

  DEVICE void differentiate(Products& s, Products& d_p, const RowTerms<N>& terms,
                            bool adds_to_tables = true) const {
    differentiate(s, d_p, terms, adds_to_tables, [](int, int, Real) {});
  }

 private:
  DEVICE Pair pair_with(int query, int key) const {
    return {work.sequence, step.head, query, work.position + query, key};
  }
  DEVICE Pair pair(int half, int i) const {
    return pair_with(ConsecutiveKeys{step.query}.position(i), keys[half]);
  }

  DEVICE bool is_unmasked() const {
    // A mask of keys leaves all of a key's bits, or none.
    const bool shown = !(MASK || MASK_MOD || LISTED_BLOCKS) && visible[0] && visible[1];
    // The vote tells the compiler that the warp cannot diverge here.
    return __all_sync(ALL_LANES, work.unmasked.holds(step.query, N) && (step.full || shown));
  }

  DEVICE void hide_by_position(int half) {
    const Range queries =
        work.live.holds(keys[half]) ? work.seeing_any(p, keys[half], keys[half]) : Range{0, 0};
    visible[half] &= ConsecutiveKeys{step.query}.bits_in<u32, N / 4>(queries);
  }

  DEVICE void find_visible_pairs() {
    BadPairs<N> bad;  // they count as visible, so that their row's NaN reaches the gradients
    bad.find(p, [&](int half, int i) { return pair(half, i); });
    visible[0] = bad.bits[0], visible[1] = bad.bits[1];
    UNROLL
    for (int i = 0; i < Products::PER_ROW; i++) {
      UNROLL
      for (int half = 0; half < 2; half++) {
        if (mask_mod(p, pair(half, i)).visible) visible[half] |= 1u << i;
        if (!entries.mask(p, work, existing(half, i), half, i)) visible[half] &= ~(1u << i);
      }
    }
  }

  // The nearest pair that has an entry in the bias and the mask.
  DEVICE Pair existing(int half, int i) const {
    return pair_with(min(pair(half, i).query, work.q_len - 1), min(max(keys[half], 0), work.live.end - 1));
  }

  DEVICE Real bias(int half, int i) const { return entries.bias(p, work, existing(half, i), half, i); }

  DEVICE Real counted(Real weight, int half, int i) const {
    return !(visible[half] & 1u << i) ? 0 : LISTED_BLOCKS ? weight * listings[half] : weight;
  }

  // A true score may be as low as a float goes, so there the lse is subtracted before the change of base.
  DEVICE Real weight(Real capped, Real shift, Real remainder, int half, int i) const {
    const Real term = distance_terms.at(p, pair(half, i), half, i);
    const Real x = modified(p, capped, bias(half, i), pair(half, i), term);
    if (REMAINDER) return pow2(fma(x - shift, Real(LOG2_E), remainder));
    return pow2(PRESCALE ? (x - shift) * Real(LOG2_E) : fma(x, Real(p.softmax_scale_log2), -shift));
  }
};
