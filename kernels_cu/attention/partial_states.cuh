// Merges the states of one tile of queries whose keys were split, first among warps and then among blocks.
#include "attention/epilogue.cuh"
#include "common/counter.cuh"

struct alignas(16) StateRow {
  float out[VALUE_DIM];
  float lse;
  float padding[7];  // puts the rows that a warp writes together in different banks
};

template <int ROWS>
struct State {
  StateRow rows[ROWS];
};

// Blocks merge in a tree of two levels, so that none reads more than FAN_IN states. At each level a block has two
// places: one for the split that it begins, and one for the split that it continues.
constexpr int FAN_IN = 32, LEVELS = 2, PLACES = 2 * LEVELS;

struct Partials {
  void* states;   // StateRow[blocks][PLACES][rows]
  u64* counters;  // [blocks][PLACES]
  int rows;
};

// Merges `count` states, whose first rows `state_at` gives, into `destination`, or if that is null into the result.
template <int BATCH, class StateAt>
DEVICE void merge_rows(const AttentionParams& p, const Work& work, int count, StateAt state_at, StateRow* destination) {
  constexpr int PIECE = 4, PIECES = VALUE_DIM / PIECE;
  const int pieces = work.tokens * p.packing.heads.value * PIECES;
  for (int piece = threadIdx.x; piece < pieces; piece += blockDim.x) {
    const int r = piece / PIECES, column = piece % PIECES * PIECE;
    MergedState<float, PIECE> merged;
    for (int first = 0; first < count; first += BATCH) {
      Vector<float, PIECE> outs[BATCH];
      float lses[BATCH];
      UNROLL for (int i = 0; i < BATCH; i++) {
        const StateRow& row = state_at(min(first + i, count - 1))[r];
        outs[i] = reinterpret_cast<const Vector<float, PIECE>&>(row.out[column]), lses[i] = row.lse;
      }
      UNROLL for (int i = 0; i < BATCH; i++) merged.absorb(first + i < count ? lses[i] : -INF, outs[i].items);
    }
    float lse = merged.finish();
    if (destination) {
      reinterpret_cast<Vector<float, PIECE>&>(destination[r].out[column]) = Vector<float, PIECE>::narrowed(merged.values);
      if (column == 0) destination[r].lse = lse;
      continue;
    }
    const Row row(p, work, r);
    if (!row.exists) continue;
    const float factor = join_sink(p, row, lse);
    UNROLL for (float& value : merged.values) value *= factor;
    store_columns(p, row.in<T>(p.out, work), column, Vector<T, PIECE>::narrowed(merged.values));
    if (p.lse && column == 0) *row.in<float>(p.lse, work) = lse;
  }
}

// This block's part in a split: it is piece `own` of `pieces`, and the pieces' blocks are `spacing` apart.
struct Split {
  int own, pieces, spacing;

  DEVICE void open(const Partials& partials) const {
    if (threadIdx.x || pieces == 1) return;
    counter(partials, 0).open(FAN_IN);
    if (pieces > FAN_IN) counter(partials, 1).open(FAN_IN);
  }

  template <int ROWS, int COUNT>
  DEVICE void finish(const AttentionParams& p, const Work& work, const Partials& partials,
                     const State<ROWS> (&warp_states)[COUNT]) const {
    merge_rows<COUNT>(
        p, work, COUNT, [&](int i) { return warp_states[i].rows; }, pieces == 1 ? nullptr : state(partials, own, 0));
    for (int level = 0, step = 1; step < pieces; level++, step *= FAN_IN) {
      const int first = leader(level), count = min(FAN_IN, ceil_div(pieces - first, step));
      if (!arrives_last(counter(partials, level), count)) return;
      merge_rows<16>(
          p, work, count, [&](int i) { return state(partials, first + i * step, level); },
          step * FAN_IN >= pieces ? nullptr : state(partials, first, level + 1));
    }
  }

 private:
  // The first of the pieces that merge with this one.
  DEVICE int leader(int level) const { return level ? 0 : own / FAN_IN * FAN_IN; }

  DEVICE int place(int piece, int level) const {
    return (blockIdx.x + (piece - own) * spacing) * PLACES + 2 * level + (piece > 0);
  }
  DEVICE StateRow* state(const Partials& partials, int piece, int level) const {
    return static_cast<StateRow*>(partials.states) + place(piece, level) * partials.rows;
  }
  DEVICE Counter counter(const Partials& partials, int level) const {
    return {partials.counters + place(leader(level), level)};
  }

  static DEVICE bool arrives_last(Counter counter, int count) {
    __syncthreads();
    const bool last = threadIdx.x == 0 && counter.increment_in_order() == count - 1;
    if (last) counter.close();
    return __syncthreads_or(last);
  }
};
