// What lets an invariant decode split its keys, and still give a prefill's bits.
//
// Keys are cut into chunks of CHUNK_TILES key tiles, counted from key 0. Each chunk has a softmax and sums of
// its own, and the chunks' states are folded one by one, from the last to the first. A prefill does that as
// it goes, and decode_chunks.cu once separate blocks have finished them. CHUNK_TILES is 0 unless invariant.
#include "attention/forward/online_softmax.cuh"
#include "attention/mods/operations.cuh"

static_assert(!CHUNK_TILES || !EIGHT_BITS);  // whose runs count from the last key

// Adds one chunk's state to that of the chunks before. One in which a row sees no key changes no bit.
struct Fold {
  Real kept, added;

  static DEVICE RowStats no_stats() { return {-INF, 0}; }

  static DEVICE Fold into(const AttentionParams& p, RowStats& total, RowStats chunk) {
    const Real top = fmax(total.row_max, chunk.row_max);
    auto weight = [&](Real row_max) {
      return pow2(multiply_rounded(row_max - top, Real(p.softmax_scale_log2)));
    };
    const Fold fold = {weight(total.row_max), weight(chunk.row_max)};
    total = {top, fold(total.sum, chunk.sum)};
    return fold;
  }

  DEVICE Real operator()(Real total, Real chunk) const {
    return fma(chunk, added, multiply_rounded(total, kept));
  }
};

// The online softmax of 16 rows with N columns of sums. The folded chunks wait in scratch memory.
template <int N>
class ChunkedSoftmax : public OnlineSoftmax {
  struct Folded {
    RowStats stats[2][32];
    Fold folds[2][32];  // of the latest chunk
    Vector<Real, 4> sums[N / 8][32];
  };

  int place = 0;  // twice the current chunk's first tile, plus one if an earlier chunk has been folded

  // `part` tells apart the softmaxes of one warp.
  static DEVICE Folded& folded(const AttentionParams& p, int part) {
    u32 thread = threadIdx.x;
    asm volatile("" : "+r"(thread));  // or the address would keep its registers through the main loop
    return static_cast<Folded*>(p.folded)[((part * gridDim.x + blockIdx.x) * blockDim.x + thread) / 32];
  }

 public:
  // What must happen to the sums, once the earlier weights have been added to them.
  struct Update {
    enum Action { RESCALE, FIRST_FOLD, FOLD, LAST_FOLD };
    Rescale rescale;  // needed before every fold too, since a new softmax always asks for it
    int action, part;

    DEVICE void apply(const AttentionParams& p, Accumulator<N, Real>& sums) const {
      if (CHUNK_TILES && __builtin_expect(!rescale.needed, true)) return;
      if (!CHUNK_TILES || uniform(action) == RESCALE) return rescale.apply(sums);
      Folded& room = folded(p, part);
      const Fold folds[2] = {room.folds[0][lane_id()], room.folds[1][lane_id()]};
      constexpr int BATCH = N / 8 % 8 ? 2 : 8;  // of loads in flight
      UNROLL
      for (int first = 0; first < N / 8; first += BATCH) {
        Vector<Real, 4> totals[BATCH] = {};
        UNROLL
        for (int i = 0; i < BATCH; i++) {
          if (action != FIRST_FOLD) totals[i] = room.sums[first + i][lane_id()];
        }
        UNROLL
        for (int i = 0; i < BATCH; i++) {
          Real* own = sums.values + 4 * (first + i);
          UNROLL
          for (int j = 0; j < 4; j++) own[j] = folds[j / 2](totals[i][j], own[j]);
          if (action != LAST_FOLD) room.sums[first + i][lane_id()] = {own[0], own[1], own[2], own[3]};
        }
      }
      if (action != LAST_FOLD) sums.clear();
    }
  };

  struct LastUpdate {
    int place, part;

    DEVICE void apply(const AttentionParams& p, Accumulator<N, Real>& sums) const {
      // The reduction keeps the flag out of a predicate until here: a mask in between needs them all.
      if (CHUNK_TILES && warp_max(place) & 1) Update{{{}, true}, Update::LAST_FOLD, part}.apply(p, sums);
    }
  };

  template <int KEY_COUNT>
  DEVICE void restart(const AttentionParams& p, Accumulator<KEY_COUNT, Real>& s, int tile, ScoreUnits units) {
    OnlineSoftmax::restart(p, s, units);
    start_at(tile);
  }

  // For a new softmax.
  DEVICE void start_at(int tile) { place = 2 * chunk_start(tile); }

  template <int KEY_COUNT>
  DEVICE Update absorb(const AttentionParams& p, Accumulator<KEY_COUNT, Real>& s, int tile, ScoreUnits units,
                       int part = 0) {
    int action = Update::RESCALE;
    // The vote tells the compiler that the warp cannot diverge here.
    if (CHUNK_TILES && __builtin_expect(__any_sync(ALL_LANES, 2 * tile + 1 < place), false)) {
      action = has_folded() ? Update::FOLD : Update::FIRST_FOLD;
      fold_stats(p, part);
      static_cast<OnlineSoftmax&>(*this) = {};
      place = 2 * chunk_start(tile) + 1;
    }
    return {OnlineSoftmax::absorb(p, s, units), action, part};
  }

  // After the last tile. The stats then cover all chunks, and so do the sums once they are updated.
  DEVICE LastUpdate close(const AttentionParams& p, int part = 0) {
    if (CHUNK_TILES && __any_sync(ALL_LANES, has_folded())) fold_stats(p, part);
    return {place, part};
  }

 private:
  static DEVICE int chunk_start(int tile) { return tile - u32(tile) % max(CHUNK_TILES, 1); }
  DEVICE bool has_folded() const { return place & 1; }

  DEVICE void fold_stats(const AttentionParams& p, int part) {
    Folded& room = folded(p, part);
    RowStats totals[2] = {Fold::no_stats(), Fold::no_stats()};
    if (has_folded()) totals[0] = room.stats[0][lane_id()], totals[1] = room.stats[1][lane_id()];
    UNROLL
    for (int half = 0; half < 2; half++) {
      room.folds[half][lane_id()] = Fold::into(p, totals[half], stats(half));
      room.stats[half][lane_id()] = totals[half];
      set_stats(half, totals[half]);
    }
  }
};
