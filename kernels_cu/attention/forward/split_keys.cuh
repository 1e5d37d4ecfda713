// Split-KV for a prefill whose tiles are too few for the card. Each tile's keys are cut into pieces, which
// are scheduled as tiles are, and merge_splits.cu merges their states.
//
// Unlike stream-K, all tiles of a sequence are cut at about the same keys, so their blocks share them in L2.
#include "attention/forward/split_work.cuh"

// Chooses the length of a piece from the lengths on the device. Every block comes to the same choice.
class KeySplitter {
  static constexpr int PIECE_COST = 2, MERGE_COST = 2;  // in key tiles
  int piece_tiles;                                      // the most key tiles in a piece
  int pieces;                                           // in the batch
  Split split;                                          // of the piece last taken

 public:
  // Each lane of a warp prices one length. `states` has room for `slots` pieces.
  DEVICE void plan(const AttentionParams& p, const SplitStates& states, int slots) {
    int longest = 1, tiles = 0;
    for_each_sequence(p,
                      [&](int own_tiles, int length) { longest = max(longest, length), tiles += own_tiles; });
    const int step = ceil_div<u32>(gridDim.x, 32 * max(tiles, 1));
    piece_tiles = ceil_div<u32>(longest, lane_id() ? (lane_id() + 1) * step : 1);

    float count = 0, total = 0;
    for_each_sequence(p, [&](int own_tiles, int length) {
      count += float(own_tiles) * ceil_div<u32>(length, piece_tiles), total += float(own_tiles) * length;
    });
    // Equal pieces take whole rounds. With unequal ones, the last block ends at most one piece late.
    const float in_rounds = ceil(__fdividef(count - 0.5f, gridDim.x)) * (piece_tiles + PIECE_COST);
    const float greedy = __fdividef(total + PIECE_COST * count, gridDim.x) + piece_tiles;
    const float cost = fmin(in_rounds, greedy) + (lane_id() ? MERGE_COST : 0);
    const int rank = lane_id() && count > slots ? 0x7fffffff : __float_as_int(cost) & ~31 | lane_id();
    const int best = warp_min(rank) & 31;
    piece_tiles = __shfl_sync(ALL_LANES, piece_tiles, best), pieces = __shfl_sync(ALL_LANES, count, best);
    if (lane_id() < states.works_per_block && lane_id() * gridDim.x + blockIdx.x >= pieces)
      states.work(blockIdx.x, lane_id()).split.splits = 0;
  }

  DEVICE bool takes_one_round() const { return pieces <= gridDim.x; }

  DEVICE int splits(const AttentionParams& p, const Sequence& sequence) const {
    return ceil_div<u32>(key_tiles(p, sequence), piece_tiles);
  }

  // Takes the piece that is `rank` after a sequence's `first`, and returns the rank of its tile.
  DEVICE u32 take(const AttentionParams& p, const Sequence& sequence, int first, u32 rank) {
    const u32 tiles = token_tiles(p, sequence) * p.packing.packs.value, count = splits(p, sequence);
    split = {int(rank / tiles), int(count), int(first + rank % tiles * count)};
    return rank % tiles;
  }
  DEVICE Split current() const { return split; }

  // The part of `whole` that is the current piece's own. It may be empty.
  DEVICE Range share_of(Range whole) const {
    const int size = ceil_div<u32>(whole.end - whole.begin, split.splits),
              begin = whole.begin + size * split.own;
    return {begin, min(begin + size, whole.end)};
  }

  // Describes the current piece to merge_splits.
  DEVICE void record(const SplitStates& states, u32 index, const Work& work) const {
    if (index >= states.works_per_block * gridDim.x) return;  // then nothing is split
    SplitWork& to = states.work(index % gridDim.x, index / gridDim.x);
    for (int i = lane_id(); i < sizeof(Work) / sizeof(int); i += 32)
      reinterpret_cast<int*>(&to.work)[i] = reinterpret_cast<const int*>(&work)[i];
    if (lane_id() == 0) to.split = split;
  }

 private:
  // About as many as any of its tiles of queries meets.
  static DEVICE int key_tiles(const AttentionParams& p, const Sequence& sequence) {
    const Range live = live_keys(p, sequence);
    const u32 reach = u32(p.left) + p.right + p.packing.tokens.value;
    return max(ceil_div<u32>(min(u32(live.end - live.begin), reach), KEYS), 1);
  }

  // Every lane calls `visit(tiles of queries, key tiles)` for each sequence that has a tile.
  template <class Visit>
  static DEVICE void for_each_sequence(const AttentionParams& p, Visit visit) {
    for (SequenceScan scan; !scan.done(p.batch);) {
      const Sequence own = scan.next(p.batch);
      const int tiles = token_tiles(p, own) * p.packing.packs.value, length = key_tiles(p, own);
      for (u32 lanes = __ballot_sync(ALL_LANES, tiles); lanes; lanes &= lanes - 1) {
        const int lane = __ffs(lanes) - 1;
        visit(__shfl_sync(ALL_LANES, tiles, lane), __shfl_sync(ALL_LANES, length, lane));
      }
    }
  }
};

// Takes the place of KeySplitter in a kernel that does not split.
struct WholeTiles {
  DEVICE void plan(const AttentionParams&, const SplitStates&, int) {}
  DEVICE bool takes_one_round() const { return false; }
  DEVICE int splits(const AttentionParams&, const Sequence&) const { return 1; }
  DEVICE u32 take(const AttentionParams&, const Sequence&, int, u32 rank) { return rank; }
  DEVICE Split current() const { return {0, 1}; }
  DEVICE Range share_of(Range whole) const { return whole; }
  DEVICE void record(const SplitStates&, int, const Work&) const {}
};

// Takes the place of Epilogue, and stores a warp's state instead of its result if the keys were split.
template <bool STAGED>
class SplitEpilogue {
  Epilogue<STAGED> whole;
  StateRow* state = nullptr;  // of the thread's upper row
  int rows;                   // that exist, from that one on

 public:
  SplitEpilogue() = default;
  template <class Softmax>
  DEVICE SplitEpilogue(const AttentionParams& p, const SplitStates& states, const Work& work, Split split,
                       int first_row, const Softmax& softmax) {
    if (uniform(split.splits) == 1) {
      whole = Epilogue<STAGED>(p, work, first_row, softmax);
      return;
    }
    const int row = first_row + Accumulator<8>::row(0);
    state = states.state(split.first_slot + split.own) + row;
    rows = work.tokens * p.packing.heads.value - row;
    UNROLL
    for (int half = 0; half < 2; half++) {
      RowStats stats = softmax.stats(half);
      if (work.bad) stats.sum = NOT_A_NUMBER;
      if (lane_id() % 4 == 0) state[8 * half].stats = stats;
    }
  }

  DEVICE void store(const AttentionParams& p, Accumulator<VALUE_DIM, Real>& sums, Staging* staging) const {
    if (__all_sync(ALL_LANES, !state)) return whole.store(p, sums, staging);
    UNROLL
    for (int i = 0; i < sums.PER_ROW; i += 2) {
      UNROLL
      for (int half = 0; half < 2; half++) {
        Real* const pair = state[8 * half].sums + sums.first_column() + sums.column_step(i);
        if (8 * half < rows)
          *reinterpret_cast<Vector<Real, 2>*>(pair) = {sums.at(half, i), sums.at(half, i + 1)};
      }
    }
  }
};
