// The mma.sync main loop: a block streams key tiles past one tile of queries. Prefill and decode both run it.
//
// The warps form a grid: ROW_WARPS of them share out the rows, and KEY_WARPS the keys of each tile.
#include "attention/score.cuh"
#include "attention/softmax.cuh"

constexpr int WARPS = ROW_WARPS * KEY_WARPS, THREADS = 32 * WARPS;
constexpr int WARP_ROWS = TILE_ROWS / ROW_WARPS, WARP_KEYS = KEYS / KEY_WARPS;
constexpr int SLABS = WARP_ROWS / 16;  // more rows to a warp reuse each block of K and V that it loads
constexpr int LOADED_KEYS = KEYS / WARPS < 8 ? 8 : KEYS / WARPS;  // by each warp, as far as they go
static_assert(SOURCE != SPARSE || (KEY_WARPS == 1 && LISTS == 1));

// One tile each of K and V is enough: either loads while the other is multiplied.
struct StreamTiles {
  Tile<TILE_ROWS, DIM> queries;
  Tile<KEYS, DIM> keys;
  Tile<KEYS, VALUE_DIM> values;
};

class Stream {
  const AttentionParams& p;
  StreamTiles& tiles;
  ListedKeys* notes;  // on the K tile, if the keys are sparse
  const int warp = warp_id();
  bool just_started;  // then V is loading too
  Slot slot;          // of the key that this lane last loaded

 public:
  const int first_row = warp / KEY_WARPS * WARP_ROWS, first_key = warp % KEY_WARPS * WARP_KEYS;

  // The state of this warp's rows over its keys.
  struct Result {
    Accumulator<VALUE_DIM> sums[SLABS];
    Softmax softmax[SLABS];
    bool met_bad_page = false;
  };

  DEVICE Stream(const AttentionParams& p, StreamTiles& tiles, ListedKeys* notes = nullptr)
      : p(p), tiles(tiles), notes(notes) {}

  // Each lane finds one of the keys that its warp loads.
  DEVICE SlotLookup look_up(const Work& work, int tile, bool wanted = true) const {
    const int column = warp * LOADED_KEYS + lane_id() % LOADED_KEYS;
    wanted &= LOADED_KEYS * WARPS == KEYS || column < KEYS;
    return {p, work, wanted ? key_at(work, tile, column) : NO_KEY};
  }

  // Starts the first loads, given the lookup of the last tile.
  DEVICE void start(const Work& work, const SlotLookup& lookup) {
    load_queries(work);
    load_keys(work, work.last_tile, lookup);
    end_group();
    load(tiles.values, p.v, p.value_columns(), work);
    end_group();
    just_started = true;
  }

  // Runs work that was started, and starts `next` if there is one, so that memory never falls idle.
  DEVICE void run(const Work& work, const Work* next, Result& result) {
    const KeyRange clear = work.clear;
    const bool has_next = next && uniform(next->tokens);
    const int first_tile = uniform(work.first_tile), last_tile = uniform(work.last_tile);
    UNROLL
    for (int slab = 0; slab < SLABS; slab++) result.sums[slab].clear();

    int tile = last_tile;
    do {
      Accumulator<WARP_KEYS> scores[SLABS];
      LeftOperand<WARP_KEYS> weights[SLABS];

      // Loads return in order, so the table is read before V's long queue forms.
      const bool switches = has_next && tile == first_tile;
      const Work& upcoming = switches ? *next : work;
      const int upcoming_tile = switches ? next->last_tile : tile - 1;
      const bool continues = tile > first_tile || switches;
      const SlotLookup lookup = look_up(upcoming, upcoming_tile, continues);

      if (just_started) {
        await_all_but_last_group();
        __syncthreads();
      } else {
        await_tile(tile == last_tile);
        load(tiles.values, p.v, p.value_columns(), work);
      }
      just_started = false;
      result.met_bad_page |= slot.outer == Slot::BAD_PAGE;

      multiply_keys(scores, tiles.keys);
      UNROLL
      for (int slab = 0; slab < SLABS; slab++) {
        if constexpr (SOURCE == SPARSE) {
          score(p, work, clear, first_row + 16 * slab, scores[slab], *notes);
        } else {
          score(p, work, clear, first_row + 16 * slab, scores[slab],
                ConsecutiveKeys{tile * KEYS + first_key});
        }
      }

      await_tile(switches);
      if (continues) load_keys(upcoming, upcoming_tile, lookup);
      if (switches) load_queries(upcoming);

      UNROLL
      for (int slab = 0; slab < SLABS; slab++) {
        result.softmax[slab].absorb(p, scores[slab]).apply(result.sums[slab]);
        weights[slab].narrow_from<T>(scores[slab]);
      }
      add_values(result.sums, weights, tiles.values);
    } while (--tile >= first_tile);
  }

 private:
  // The tile that was loading has landed, and the other is free. Warps that load just the keys that they
  // multiply need each other only when the queries change.
  static DEVICE void await_tile(bool queries_change) {
    await_copies();
    ROW_WARPS > 1 || queries_change ? __syncthreads() : __syncwarp();
  }

  DEVICE int key_at(const Work& work, int tile, int column) const {
    if (SOURCE != SPARSE) return tile * KEYS + column;
    return listed_key(p, work.lists[0], work.seen_by_any(p, 0, TILE_ROWS), tile * KEYS + column);
  }

  DEVICE void load_queries(const Work& work) {
    constexpr int COUNT = TILE_ROWS / WARPS < 8 ? 8 : TILE_ROWS / WARPS;
    if (warp * COUNT >= TILE_ROWS) return;
    const Row row(p, work, warp * COUNT + lane_id());
    const T* address = row.exists ? row.in<const T>(p.q, work) : nullptr;
    gather_rows<COUNT, VECTORS>(tiles.queries, warp * COUNT, p.key_columns(), p.q.strides[3], address);
  }

  DEVICE void load_keys(const Work& work, int tile, const SlotLookup& lookup) {
    slot = lookup.slot(p);
    load(tiles.keys, p.k, p.key_columns(), work);
    if (SOURCE == SPARSE && warp == 0) notes->note([&](int column) { return key_at(work, tile, column); });
  }

  template <class AnyTile>
  DEVICE void load(AnyTile& to, const Strided& array, int columns, const Work& work) const {
    if (LOADED_KEYS * WARPS > KEYS && warp * LOADED_KEYS >= KEYS) return;
    gather_rows<LOADED_KEYS, VECTORS>(to, warp * LOADED_KEYS, columns, array.strides[3],
                                      slot.in(array, work));
  }

  DEVICE void multiply_keys(Accumulator<WARP_KEYS> (&scores)[SLABS], const Tile<KEYS, DIM>& keys) const {
    UNROLL
    for (int slab = 0; slab < SLABS; slab++) scores[slab].clear();
    UNROLL
    for (int step = 0; step < DIM / 16; step++) {
      Block queries[SLABS];
      UNROLL
      for (int slab = 0; slab < SLABS; slab++) {
        queries[slab] = load_block<Role::LEFT>(tiles.queries, first_row + 16 * slab, step);
      }
      UNROLL
      for (int n = 0; n < WARP_KEYS / 16; n++) {
        const Block block = load_block<Role::RIGHT_TRANSPOSED>(keys, first_key + 16 * n, step);
        UNROLL
        for (int slab = 0; slab < SLABS; slab++) multiply_add<T>(scores[slab], n, queries[slab], block);
      }
    }
  }

  DEVICE void add_values(Accumulator<VALUE_DIM> (&sums)[SLABS],
                         const LeftOperand<WARP_KEYS> (&weights)[SLABS],
                         const Tile<KEYS, VALUE_DIM>& values) const {
    UNROLL
    for (int step = 0; step < WARP_KEYS / 16; step++) {
      UNROLL
      for (int n = 0; n < VALUE_DIM / 16; n++) {
        const Block block = load_block<Role::RIGHT>(values, first_key + 16 * step, n);
        UNROLL
        for (int slab = 0; slab < SLABS; slab++)
          multiply_add<T>(sums[slab], n, weights[slab].blocks[step], block);
      }
    }
  }
};
