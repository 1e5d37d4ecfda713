// The mma.sync main loop: a block streams key tiles past one tile of queries. Prefill and decode both run it.
//
// The warps form a grid: ROW_WARPS of them share out the rows, and KEY_WARPS the keys of each tile.
#include "attention/score.cuh"
#include "attention/softmax.cuh"

constexpr int WARPS = ROW_WARPS * KEY_WARPS, THREADS = 32 * WARPS;
constexpr int WARP_ROWS = TILE_ROWS / ROW_WARPS, WARP_KEYS = KEYS / KEY_WARPS;
constexpr int SLABS = WARP_ROWS / 16;  // more rows to a warp reuse each block of K and V that it loads
constexpr int LOADED_KEYS = KEYS / WARPS < 8 ? 8 : KEYS / WARPS;  // by each warp, as far as they go
static_assert(SLABS <= 2);
static_assert(SOURCE != SPARSE || (KEY_WARPS == 1 && LISTS == 1));

struct StreamTiles {
  Tile<TILE_ROWS, DIM> queries;
  Tile<KEYS, DIM> keys[STAGES];
  Tile<KEYS, VALUE_DIM> values[STAGES];
};

class Stream {
  const AttentionParams& p;
  const Work& work;
  StreamTiles& tiles;
  ListedKeys* notes;  // one for each stage, if the keys are sparse
  const int warp = warp_id();

 public:
  const int first_row = warp / KEY_WARPS * WARP_ROWS, first_key = warp % KEY_WARPS * WARP_KEYS;
  Accumulator<VALUE_DIM> sums[SLABS];
  Softmax softmax[SLABS];
  bool met_bad_page = false;

  // Starts the first loads.
  DEVICE Stream(const AttentionParams& p, const Work& work, StreamTiles& tiles, ListedKeys* notes = nullptr)
      : p(p), work(work), tiles(tiles), notes(notes) {
    Slot slots[STAGES - 1];
    UNROLL for (int i = 0; i < STAGES - 1; i++) slots[i] = look_up(work.last_tile - i);
    load_queries();
    UNROLL for (int i = 0; i < STAGES - 1; i++) load(work.last_tile - i, slots[i], i);
    UNROLL for (auto& slab : sums) slab.clear();
  }

  DEVICE void run() {
    Scorer scorers[2] = {{p, first_row}, {p, first_row + 16}};
    UNROLL for (int slab = 0; slab < SLABS; slab++) scorers[slab].turn_to(work);
    int stage = 0, free_stage = STAGES - 1;
    for (int tile = uniform(work.last_tile), end = uniform(work.first_tile); tile >= end; tile--) {
      const Slot slot = look_up(tile - (STAGES - 1));
      await_copies<STAGES - 2>();
      __syncthreads();  // this tile has landed, and every warp is done with the one before
      load(tile - (STAGES - 1), slot, free_stage);

      Accumulator<WARP_KEYS> scores[SLABS];
      LeftOperand<WARP_KEYS> weights[SLABS];
      multiply_keys(scores, tiles.keys[stage]);
      UNROLL for (int slab = 0; slab < SLABS; slab++) {
        if constexpr (SOURCE == SPARSE) {
          scorers[slab].apply(scores[slab], notes[stage]);
        } else {
          scorers[slab].apply(scores[slab], ConsecutiveKeys{tile * KEYS + first_key});
        }
      }
      UNROLL for (int slab = 0; slab < SLABS; slab++) {
        softmax[slab].absorb(p, scores[slab]).apply(sums[slab]);
        weights[slab].narrow_from<T>(scores[slab]);
      }
      add_values(weights, tiles.values[stage]);
      free_stage = stage, stage = stage == STAGES - 1 ? 0 : stage + 1;
    }
  }

 private:
  DEVICE int key_at(int tile, int column) const {
    if (SOURCE != SPARSE) return tile * KEYS + column;
    return listed_key(p, work.lists[0], work.seen_by_any(p, 0, TILE_ROWS), tile * KEYS + column);
  }

  // Each lane finds one of the keys that its warp loads.
  DEVICE Slot look_up(int tile) const {
    const int column = warp * LOADED_KEYS + lane_id() % LOADED_KEYS;
    return find_slot(p, work, tile >= work.first_tile && column < KEYS ? key_at(tile, column) : NO_KEY);
  }

  DEVICE void load_queries() {
    constexpr int COUNT = TILE_ROWS / WARPS < 8 ? 8 : TILE_ROWS / WARPS;
    if (warp * COUNT >= TILE_ROWS) return;
    const Row row(p, work, warp * COUNT + lane_id());
    const T* address = row.exists ? row.in<const T>(p.q, work) : nullptr;
    gather_rows<COUNT, VECTORS>(tiles.queries, warp * COUNT, p.dim, p.q.strides[3], address);
  }

  DEVICE void load(int tile, Slot slot, int stage) {
    const int row = warp * LOADED_KEYS;
    if (tile >= work.first_tile && row < KEYS) {
      met_bad_page |= slot.outer == Slot::BAD_PAGE;
      gather_rows<LOADED_KEYS, VECTORS>(tiles.keys[stage], row, p.dim, p.k.strides[3], slot.in(p.k, work));
      gather_rows<LOADED_KEYS, VECTORS>(tiles.values[stage], row, p.value_dim, p.v.strides[3], slot.in(p.v, work));
      if (SOURCE == SPARSE && warp == 0) notes[stage].note([&](int column) { return key_at(tile, column); });
    }
    commit_copies();
  }

  DEVICE void multiply_keys(Accumulator<WARP_KEYS> (&scores)[SLABS], const Tile<KEYS, DIM>& keys) const {
    UNROLL for (auto& slab : scores) slab.clear();
    UNROLL for (int step = 0; step < DIM / 16; step++) {
      Block queries[SLABS];
      UNROLL for (int slab = 0; slab < SLABS; slab++) {
        queries[slab] = load_block<Role::LEFT>(tiles.queries, first_row + 16 * slab, step);
      }
      UNROLL for (int n = 0; n < WARP_KEYS / 16; n++) {
        const Block block = load_block<Role::RIGHT_TRANSPOSED>(keys, first_key + 16 * n, step);
        UNROLL for (int slab = 0; slab < SLABS; slab++) multiply_add<T>(scores[slab], n, queries[slab], block);
      }
    }
  }

  DEVICE void add_values(const LeftOperand<WARP_KEYS> (&weights)[SLABS], const Tile<KEYS, VALUE_DIM>& values) {
    UNROLL for (int step = 0; step < WARP_KEYS / 16; step++) {
      UNROLL for (int n = 0; n < VALUE_DIM / 16; n++) {
        const Block block = load_block<Role::RIGHT>(values, first_key + 16 * step, n);
        UNROLL for (int slab = 0; slab < SLABS; slab++) multiply_add<T>(sums[slab], n, weights[slab].blocks[step], block);
      }
    }
  }
};
