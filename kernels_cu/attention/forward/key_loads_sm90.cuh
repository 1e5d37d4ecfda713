// How a warp of the Hopper prefill's producer starts filling a tile of K or V, which completes a phase of
// `landed`. TMA copies the tile if its keys come in consecutive runs that each fill a box, and are all live.
// Otherwise the warp gathers it with cp.async.
#include "attention/forward/buffers_sm90.cuh"
#include "attention/forward/small_pages.cuh"
#include "sm90/widening.cuh"

// This block's boxes in a tile, one to a lane.
struct Boxes {
  int keys, first_column = PAIRED ? blockIdx.x % 2 * KEYS / 2 : 0;

  DEVICE explicit Boxes(const HopperParams& params) : keys(SOURCE == CONTIGUOUS ? KEYS : params.box_keys) {}

  DEVICE bool exists(int box) const { return box * keys < KEYS >> PAIRED; }
  DEVICE int column(int box) const { return first_column + box * keys; }

  // `slot` is that of the first key in the lane's box.
  template <bool VALUES, class AnyTile>
  DEVICE void copy(const HopperParams& params, AnyTile& tile, Slot slot, int kv_head, Barrier& landed) const {
    landed.arrive_expecting(sizeof(tile));
    __syncwarp();
    const BoxCorner corner =
        corner_in(VALUES ? params.attention.v : params.attention.k, slot.outer, slot.row, kv_head);
    // TMA takes its operands from uniform registers. Left to itself, the compiler loops over the lanes once
    // for each panel, which takes longer than a tile can wait.
#pragma unroll 2
    for (int box = 0; exists(box); box++) {
      auto of_box = [&](int own) { return SOURCE == CONTIGUOUS ? own : __shfl_sync(ALL_LANES, own, box); };
      const BoxCorner at = {of_box(corner.outer), of_box(corner.row), corner.head};
      if (elected()) copy_box<PAIRED>(tile, column(box), VALUES ? params.v_map : params.k_map, at, landed);
    }
  }
};

// Whoever reads the tile next must fence the copies, unless this waits for them and does.
template <bool VALUES>
DEVICE void finish_gathering(Barrier& landed) {
  if (CONSUMERS_FENCE || WIDENS || (TRANSPOSES && VALUES)) return landed.arrive_after_copies();
  publish_copies();
  __syncwarp();
  landed.arrive();
}

// `key_at(column)` is each key's position.
template <bool VALUES, class AnyTile, class KeyAt>
DEVICE void gather_tile(const AttentionParams& p, const Work& work, AnyTile& tile, Barrier& landed,
                        KeyAt key_at) {
  constexpr int STEP = KEYS % 32 || CONSUMERS > 2 ? 16 : 32;
  Slot slot = find_slot(p, work, key_at(lane_id() % STEP));
  NO_UNROLL
  for (int row = 0; row < KEYS; row += STEP) {
    const Stored* address = slot.in(VALUES ? p.v : p.k, work);
    if (row + STEP < KEYS) slot = find_slot(p, work, key_at(row + STEP + lane_id() % STEP));
    gather_rows<STEP, true>(tile, row, VALUES ? p.value_columns() : p.key_columns(), 1, address);
  }
  finish_gathering<VALUES>(landed);
}

template <bool VALUES, class Tiles>
DEVICE void load_contiguous_tile(const HopperParams& params, const Work& work, int first_key, Tiles& tiles,
                                 Barrier& landed) {
  const AttentionParams& p = params.attention;
  const Boxes boxes(params);
  // Masks discard the scores of other keys, but in V, 0 * NaN would spread. Past the array, TMA reads 0.
  const bool ends_array = work.live.end && work.kv_begin + work.live.end == p.batch.capacity;
  const bool boxed = !VALUES || work.live.holds(first_key, ends_array ? 1 : KEYS);
  const Slot slot = {work.sequence, work.kv_begin + first_key + boxes.first_column};
  auto& tile = landing_place<Stored>(tiles.acquire());
  if (boxed) {
    boxes.copy<VALUES>(params, tile, slot, work.kv_head, landed);
  } else {
    gather_tile<VALUES>(p, work, tile, landed, [&](int column) { return first_key + column; });
  }
  tiles.advance();
}

// A tile of a sparse list, of which only the `wanted` keys count. A box is one of the list's blocks.
template <bool VALUES, class Tiles>
DEVICE void load_listed_tile(const HopperParams& params, const Work& work, const Listing& list, Range wanted,
                             int first, Tiles& tiles, ListedKeys& listed) {
  const AttentionParams& p = params.attention;
  const int own = first + lane_id() % (KEYS / SPARSE_BLOCK) * SPARSE_BLOCK;
  const int start = listed_key(p, list, wanted, own);
  // A box past the list's end is read from outside the array, which gives zeros.
  const bool whole = own < list.blocks * SPARSE_BLOCK && wanted.holds(start, SPARSE_BLOCK);
  const bool boxed = __all_sync(ALL_LANES, whole || own >= listed_count(list));
  auto& tile = tiles.acquire();
  if (boxed) {
    if (!VALUES) listed.record_blocks(start);
    const Slot slot = {work.sequence, whole ? work.kv_begin + start : -SPARSE_BLOCK};
    Boxes(params).copy<VALUES>(params, tile, slot, work.kv_head, tiles.filled());
  } else {
    auto key_at = [&](int column) { return listed_key(p, list, wanted, first + column); };
    if (!VALUES) listed.record(key_at);
    gather_tile<VALUES>(p, work, tile, tiles.filled(), key_at);
  }
  tiles.advance();
}

// For paged keys. It reads the page table one tile ahead, since the warp has no time to wait for that.
template <bool VALUES, bool GATHERS = SMALL_PAGES>
class PageLoader {
  const HopperParams& params;
  const Work& work;
  Choose<GATHERS, PagedRows, SlotLookup> ahead;

 public:
  DEVICE PageLoader(const HopperParams& params, const Work& work, int first)
      : params(params), work(work), ahead(look_up(first)) {}

  // `next` may be a tile that does not exist.
  template <class Tiles>
  DEVICE void load(int tile, int next, Tiles& tiles, Barrier& landed) {
    if constexpr (GATHERS) {
      gather(ahead, next, tiles, landed);
    } else if (work.live.holds(tile * KEYS, KEYS)) {
      const Slot slot = ahead.slot(params.attention);
      ahead = look_up(next);
      Boxes(params).copy<VALUES>(params, landing_place<Stored>(tiles.acquire()), slot, work.kv_head, landed);
    } else {
      gather(PagedRows(params.attention, work, array(), tile * KEYS), next, tiles, landed);
    }
    tiles.advance();
  }

 private:
  DEVICE const Strided& array() const { return VALUES ? params.attention.v : params.attention.k; }

  DEVICE auto look_up(int tile) const {
    if constexpr (GATHERS) {
      return PagedRows(params.attention, work, array(), tile * KEYS);
    } else {
      const Boxes boxes(params);
      const int key = boxes.exists(lane_id()) ? tile * KEYS + boxes.column(lane_id()) : NO_KEY;
      return SlotLookup(params.attention, work, key);
    }
  }

  template <class Tiles>
  DEVICE void gather(PagedRows rows, int next, Tiles& tiles, Barrier& landed) {
    const AttentionParams& p = params.attention;
    rows.resolve(p.batch, array());
    ahead = look_up(next);
    rows.gather(landing_place<Stored>(tiles.acquire()), array(), work.kv_head,
                VALUES ? p.value_columns() : p.key_columns());
    finish_gathering<VALUES>(landed);
  }
};
