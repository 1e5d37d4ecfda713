// From K Q^T and V dO^T to the weights P^T and the gradient dS^T. Keys are rows, and queries columns.
#include "attention/shared/score.cuh"
#include "attention/backward/tile_scheduler.cuh"

// What N queries need besides Q and dO, in shared memory. A thread finds four of its columns side by side.
template <int N>
struct RowTerms {
  Vector<Real, 4> shifts[N / 4], deltas[N / 4];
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
      if (DROPOUT)
        patterns[run].items[i] = DropoutRow::of(g.attention, work.sequence, step.head, step.query + column);
    }
  }

  // Those of a thread's i-th column.
  DEVICE Real shift(int i) const { return own(shifts, i); }
  DEVICE Real delta(int i) const { return own(deltas, i); }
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

// A warp's 16 keys against N queries. The rows of Q, dO, K and V that are not live must have been zeros.
template <int N>
class Scores {
  using Products = Accumulator<N, Real>;
  const AttentionParams& p;
  const KeyWork& work;
  Step step;
  int keys[2];
  Real slope;
  u32 visible[2] = {~0u, ~0u};  // a bit for each of the thread's columns
  static_assert(N <= 128);

 public:
  // `upper` and `lower` are the positions of the thread's two keys. They need not be live.
  DEVICE Scores(const BackwardParams& g, const KeyWork& work, Step step, int upper, int lower)
      : p(g.attention),
        work(work),
        step(step),
        keys{upper, lower},
        slope(alibi_slope(p, work.sequence, step.head)) {}

  // Turns K Q^T into the weights, which needs no V dO^T. With a soft cap it stops at the tanh, which the
  // cap's gradient needs.
  DEVICE void compute_weights(Products& s, const RowTerms<N>& terms) {
    UNROLL
    for (int i = 0; i < s.PER_ROW; i++) {
      const Real shift = terms.shift(i);
      UNROLL
      for (int half = 0; half < 2; half++) {
        Real& x = s.at(half, i);
        x = SOFTCAP ? capped(p, x) : weight(x, shift, half, i);
      }
    }
    // The vote tells the compiler that the warp cannot diverge here.
    if (__builtin_expect(__all_sync(ALL_LANES, work.unmasked.holds(step.query, N)), true)) return;
    UNROLL
    for (int half = 0; half < 2; half++) {
      const Range queries =
          work.live.holds(keys[half]) ? work.seeing_any(p, keys[half], keys[half]) : Range{0, 0};
      visible[half] = ConsecutiveKeys{step.query}.bits_in<u32, N / 4>(queries);
      UNROLL
      for (int i = 0; i < s.PER_ROW; i++) {
        if (!SOFTCAP && !(visible[half] & 1u << i)) s.at(half, i) = 0;
      }
    }
  }

  // Follows compute_weights(). Leaves in `s` the weights for dV / p.value_scale, and turns V dO^T into the
  // factors for dK / scale and dQ / scale. `on_gradient(half, i, x)` is given the gradient of each score,
  // which is that of its bias.
  template <class OnGradient>
  DEVICE void differentiate(Products& s, Products& d_p, const RowTerms<N>& terms,
                            OnGradient on_gradient) const {
    UNROLL
    for (int i = 0; i < s.PER_ROW; i++) {
      const Real delta = terms.delta(i);
      const Real shift = SOFTCAP ? terms.shift(i) : 0;
      UNROLL
      for (int half = 0; half < 2; half++) {
        Real &x = s.at(half, i), &d_x = d_p.at(half, i);
        const Real cap_slope = SOFTCAP ? 1 - x * x : 1;
        if (SOFTCAP) x = weight(x, shift, half, i), x = visible[half] & 1u << i ? x : 0;
        const bool kept = !DROPOUT || terms.pattern(i).keeps(p, keys[half]);
        d_x = x * ((!DROPOUT ? d_x : kept ? d_x * p.value_scale : 0) - delta);
        on_gradient(half, i, d_x);
        d_x *= cap_slope;
        if (!kept) x = 0;
      }
    }
  }

  DEVICE void differentiate(Products& s, Products& d_p, const RowTerms<N>& terms) const {
    differentiate(s, d_p, terms, [](int, int, Real) {});
  }

 private:
  // A true score may be as low as a float goes, so there the lse is subtracted before the change of base.
  DEVICE Real weight(Real capped, Real shift, int half, int i) const {
    Real x = prescaled(p, capped);
    if (HAS_TERMS) {
      const int query = ConsecutiveKeys{step.query}.position(i),
                key = min(max(keys[half], 0), work.live.end - 1);
      const Entry entry = Entry::read(p, work.sequence, step.head, min(query, work.q_len - 1), key);
      x = with_terms(p, capped, slope, work.position + query - key, entry);
      if (HAS_BIAS) {
        const Real remainder =
            *p.lse_remainder.at<Real>(work.sequence, min(query, work.q_len - 1), step.head);
        return pow2((x - shift - remainder) * Real(LOG2_E));
      }
    }
    return pow2(PRESCALE ? (x - shift) * Real(LOG2_E) : fma(x, Real(p.softmax_scale_log2), -shift));
  }
};
