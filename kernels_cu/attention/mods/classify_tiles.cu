// Fills in the tile map for a mask function, a mask and a bias.
//
// A block takes a patch of the map: some lines, 32 tiles of each at a time. The parts of the mask function
// that depend on the query alone or on the key alone are evaluated at every position, and reduced to an
// interval for each tile. Interval arithmetic on those decides most tiles, and the block looks at single
// pairs in the others. So the classes are exact for any function, and cheap for one with structure.
//
// The generated MASK_BOUNDS defines these:
//   SIDE_VALUES                        how many values of one side the other parts read, at most
//   query_values, key_values           add those of one position; the first says whether an index was bad
//   mask_bounds(p, pair, query, key)   bounds the function, given the intervals of those values
#include "attention/mods/intervals.cuh"
#include "attention/shared/rules.cuh"
#include "attention/shared/work.cuh"

MASK_BOUNDS

constexpr int WARPS = 8, MAX_PATCH_LINES = 128;
using SideBounds = Interval[SIDE_VALUES];

struct ClassifyParams {
  AttentionParams attention;  // `packing.tokens` is the queries in a tile
  int tile_keys;
  int lines_are_keys;            // as in the backward pass
  int sequences;                 // that have lines of their own, unless they are packed
  int head_sets, heads;          // the sets of heads that have lines of their own, and the heads in each
  int patch_lines, word_splits;  // a patch's words are divided round-robin among `word_splits` blocks
};

struct TileClass {
  bool shown, full;
};

// A tile, or several side by side. The queries count from their sequence's first.
struct Rectangle {
  Range queries, keys;
};

template <class Item>
DEVICE TileClass classify_items(Item item) {
  if constexpr (SAME<Item, u8>) return {item != 0, item != 0};
  if constexpr (!SAME<Item, u8>) return {widen(item) != -INF, false};
}
template <class Item, int WIDTH>
DEVICE TileClass classify_items(const Vector<Item, WIDTH>& piece) {
  TileClass found = {false, true};
  if constexpr (WIDTH == 16) {
    UNROLL
    for (int i = 0; i < 4; i++) {
      const u32 x = reinterpret_cast<const u32*>(&piece)[i];
      found.shown |= x != 0, found.full &= !(x - 0x01010101 & ~x & 0x80808080);  // no byte is zero
    }
  } else {
    UNROLL
    for (int i = 0; i < WIDTH; i++) {
      const TileClass own = classify_items(piece[i]);
      found.shown |= own.shown, found.full &= own.full;
    }
  }
  return found;
}

// Lets a warp stop once a tile is known to be partly visible.
DEVICE bool settled(TileClass& found) {
  found = {bool(__any_sync(ALL_LANES, found.shown)), bool(__all_sync(ALL_LANES, found.full))};
  return found.shown && !found.full;
}

// One warp reads a tile of the mask or the bias. The first loads are few, since they often settle it.
template <class Item, bool ALIGNED>
DEVICE TileClass scan_array(const Strided& array, Pair at, Rectangle tile) {
  constexpr int WIDTH = ALIGNED ? 16 / sizeof(Item) : 1, DEPTH = 8;
  const Item* corner = array.at<const Item>(at.sequence, at.head, tile.queries.begin);
  const u32 row_pieces = ceil_div(tile.keys.end - tile.keys.begin, WIDTH);
  const u32 pieces = row_pieces * (array.strides[2] ? tile.queries.end - tile.queries.begin : 1);
  auto load = [&](u32 piece) {
    piece = min(piece, pieces - 1);
    const int row = piece / row_pieces, key = tile.keys.begin + piece % row_pieces * WIDTH;
    const Item* item = corner + row * array.strides[2] + key * (ALIGNED ? 1 : array.strides[3]);
    return *reinterpret_cast<const Vector<Item, WIDTH>*>(item);
  };
  TileClass found = classify_items(load(lane_id()));
  NO_UNROLL
  for (u32 first = 32; !settled(found) && first < pieces; first += 32 * DEPTH) {
    Vector<Item, WIDTH> loaded[DEPTH];
    UNROLL
    for (int i = 0; i < DEPTH; i++) loaded[i] = load(first + 32 * i + lane_id());
    UNROLL
    for (int i = 0; i < DEPTH; i++) {
      const TileClass own = classify_items(loaded[i]);
      found.shown |= own.shown, found.full &= own.full;
    }
  }
  return found;
}

// One warp evaluates the mask function on a tile's pairs, from its first and last queries inwards: on those
// `skip` from either end, and every `step` after. `at` is for query 0. A bad index must reach the attention
// kernel, so it makes the tile partly visible.
DEVICE TileClass scan_function(const AttentionParams& p, Pair at, Rectangle tile, int skip, int step) {
  TileClass found = {false, true};
  NO_UNROLL
  for (int upper = tile.queries.begin + skip, lower = tile.queries.end - 1 - skip;
       !settled(found) && upper <= lower; upper += step, lower -= step) {
#pragma unroll 2
    for (int first = tile.keys.begin; first < tile.keys.end; first += 32) {
      UNROLL
      for (int side = 0; side < 2; side++) {
        const int query = side ? lower : upper, position = at.position + query, key = first + lane_id();
        const Visibility own = mask_mod(p, {at.sequence, at.head, query, position, key});
        const bool counts = key < tile.keys.end && key >= position - p.left && key <= position + p.right;
        found.shown |= counts && (own.visible || own.bad), found.full &= !counts || (own.visible && !own.bad);
      }
    }
  }
  return found;
}

// Some lines of one sequence and one head. The whole block calls the methods.
class Patch {
  const ClassifyParams& c;
  const AttentionParams& p;
  Sequence sequence;
  Pair at;  // of query 0
  int first_line, lines;

 public:
  DEVICE Patch(const ClassifyParams& c, Sequence sequence, int head, int first_line)
      : c(c),
        p(c.attention),
        sequence(sequence),
        at{sequence.index, head, 0, sequence.kv_len - sequence.q_len, 0},
        first_line(first_line),
        lines(min(c.patch_lines, lines_of(c, sequence) - first_line)) {}

  static DEVICE int lines_of(const ClassifyParams& c, const Sequence& s) {
    if (s.kv_len == 0 || s.q_len == 0) return 0;
    return c.lines_are_keys ? ceil_div(s.kv_len, c.tile_keys) : token_tiles(c.attention, s);
  }

  // With `merges`, the lines already hold the classes of other heads.
  DEVICE void classify(int head_set, int word_split, bool merges) const {
    __shared__ SideBounds line_bounds[MASK_MOD ? MAX_PATCH_LINES : 1], bit_bounds[32];
    __shared__ TileBits bits[MAX_PATCH_LINES];
    __shared__ u32 undecided[MAX_PATCH_LINES];
    const Range words = words_in_window();
    if (MASK_MOD) bound_side(c.lines_are_keys, first_line, lines, line_bounds);
    NO_UNROLL
    for (int word = words.begin + word_split; word < words.end; word += c.word_splits) {
      if (MASK_MOD) bound_side(!c.lines_are_keys, 32 * word, 32, bit_bounds);
      __syncthreads();
      NO_UNROLL
      for (int line = warp_id(); line < lines; line += WARPS) {
        const SideBounds &own = line_bounds[MASK_MOD ? line : 0], &other = bit_bounds[lane_id()];
        Interval visible = {0, 0};
        if (in_window(tile_at(line, 32 * word + lane_id())))
          visible = mask_bounds(p, at, c.lines_are_keys ? other : own, c.lines_are_keys ? own : other);
        // An undecided tile starts as one with no pair yet: not shown, but full.
        const u32 surely = __ballot_sync(ALL_LANES, visible.low),
                  maybe = __ballot_sync(ALL_LANES, visible.high);
        if (lane_id() == 0) bits[line] = {surely, maybe}, undecided[line] = maybe & ~surely;
      }
      __syncthreads();
      if (MASK_MOD) decide_by_pairs(word, bits, undecided);
      if (MASK || HAS_BIAS) decide_by_arrays(word, bits);
      if (threadIdx.x < lines) {
        TileBits &stored = line_words(head_set, threadIdx.x)[word], own = bits[threadIdx.x];
        stored = merges ? TileBits{stored.shown | own.shown, stored.full & own.full} : own;
      }
    }
    __syncthreads();
  }

 private:
  DEVICE Range positions(bool keys, int tile, int tiles = 1) const {
    const int size = keys ? c.tile_keys : p.packing.tokens.value;
    return {tile * size, min((tile + tiles) * size, keys ? sequence.kv_len : sequence.q_len)};
  }

  DEVICE Rectangle tile_at(int line, int bit) const {
    const int own = first_line + line;
    return {positions(false, c.lines_are_keys ? bit : own), positions(true, c.lines_are_keys ? own : bit)};
  }

  DEVICE bool in_window(Rectangle tile) const {
    return tile.queries.begin < tile.queries.end && tile.keys.begin < tile.keys.end &&
           tile.keys.end > at.position + tile.queries.begin - p.left &&
           tile.keys.begin < at.position + tile.queries.end + p.right;
  }

  DEVICE Range words_in_window() const {
    const bool keys = !c.lines_are_keys;  // what the bits stand for
    const Range own = positions(!keys, first_line, lines);
    const int shift = keys ? at.position : -at.position,
              size = 32 * (keys ? c.tile_keys : p.packing.tokens.value);
    const int begin = max(own.begin + shift - (keys ? p.left : p.right), 0);
    const int end = min(own.end + shift + (keys ? p.right : p.left), keys ? sequence.kv_len : sequence.q_len);
    return {begin / size, begin < end ? ceil_div(end, size) : 0};
  }

  DEVICE TileBits* line_words(int head_set, int line) const {
    const int first =
        c.lines_are_keys ? sequence.kv_begin / c.tile_keys : p.packing.tokens.quotient(sequence.q_begin);
    return p.tile_map.line(sequence.index, head_set, first + first_line + line);
  }

  // Eight lanes share a tile.
  DEVICE void bound_side(bool keys, int first_tile, int tiles, SideBounds* bounds) const {
    NO_UNROLL
    for (int first = 0; first < tiles; first += 4 * WARPS) {
      const int tile = first + threadIdx.x / 8;
      const Range own = tile < tiles ? positions(keys, first_tile + tile) : Range{0, 0};
      auto bound = [&](auto find_values) {
        Extremes found[SIDE_VALUES];
        NO_UNROLL
        for (int n = own.begin + threadIdx.x % 8; n < own.end;) {
          UNROLL
          for (int i = 0; i < 4; i++, n += 8) {
            const int position = min(n, own.end - 1);
            find_values(p, {at.sequence, at.head, position, at.position + position, position}, found);
          }
        }
        UNROLL
        for (int i = 0; i < SIDE_VALUES; i++) {
          const Interval all = found[i].of_lanes(8);
          if (tile < tiles && threadIdx.x % 8 == 0) bounds[tile][i] = all;
        }
      };
      keys ? bound(key_values) : bound(query_values);
    }
  }

  // Calls `visit(line, bit)` for the bits of `tiles_of(line)`: in one warp each if `shares_out`, or else in
  // all.
  template <class TilesOf, class Visit>
  DEVICE void for_each_tile(bool shares_out, TilesOf tiles_of, Visit visit) const {
    NO_UNROLL
    for (int first = 0; first < lines; first += 32) {
      u32 own = first + lane_id() < lines ? tiles_of(first + lane_id()) : 0;
      if (shares_out) __syncthreads(), own &= 0x01010101 << (warp_id() + lane_id()) % WARPS;
      for (u32 lanes = __ballot_sync(ALL_LANES, own); lanes; lanes &= lanes - 1) {
        const int lane = __ffs(lanes) - 1;
        for (u32 tiles = __shfl_sync(ALL_LANES, own, lane); tiles; tiles &= tiles - 1)
          visit(first + lane, __ffs(tiles) - 1);
      }
    }
    __syncthreads();
  }

  // A tile's first and last queries usually show that it is partly visible. If not, all warps share the rest.
  DEVICE void decide_by_pairs(int word, TileBits* bits, u32* undecided) const {
    NO_UNROLL
    for (int probes = 1; probes >= 0; probes--) {
      for_each_tile(
          probes, [&](int line) { return undecided[line]; },
          [&](int line, int bit) {
            const Rectangle tile = tile_at(line, 32 * word + bit);
            const TileClass found =
                scan_function(p, at, tile, probes ? 0 : 1 + warp_id(), probes ? 1 << 20 : WARPS);
            if (lane_id() > 0) return;
            if (found.shown) atomicOr(&bits[line].shown, 1u << bit);
            if (!found.full) atomicAnd(&bits[line].full, ~(1u << bit));
            if (probes && found.shown && !found.full) atomicAnd(&undecided[line], ~(1u << bit));
          });
    }
  }

  DEVICE void decide_by_arrays(int word, TileBits* bits) const {
    for_each_tile(
        true, [&](int line) { return bits[line].shown; },
        [&](int line, int bit) {
          const Rectangle tile = tile_at(line, 32 * word + bit);
          TileClass found = MASK ? scan_array<u8, ALIGNED_MASK>(p.mask, at, tile) : TileClass{true, true};
          if (HAS_BIAS && found.shown) found.shown = scan_array<Bias, ALIGNED_BIAS>(p.bias, at, tile).shown;
          if (lane_id() > 0) return;
          if (!found.shown) atomicAnd(&bits[line].shown, ~(1u << bit));
          if (!found.shown || !found.full) atomicAnd(&bits[line].full, ~(1u << bit));
        });
  }
};

extern "C" __global__ void __launch_bounds__(32 * WARPS, 3)
    classify_tiles(const __grid_constant__ ClassifyParams c) {
  const Batch& batch = c.attention.batch;
  const int word_split = blockIdx.x % c.word_splits, head_set = blockIdx.x / c.word_splits % c.head_sets;
  int patch = blockIdx.x / c.word_splits / c.head_sets, first_patch = 0;
  await_prior_kernel();

  Sequence sequence;
  if (batch.q_offsets) {
    auto patches = [&](const Sequence& s) { return ceil_div(Patch::lines_of(c, s), c.patch_lines); };
    if (!BatchCursor<int>().seek(batch, patches, patch, sequence, first_patch)) return;
  } else {
    sequence = with_keys(batch, patch % c.sequences, 0, batch.q_rows);
    patch /= c.sequences;
  }
  const int first_line = (patch - first_patch) * c.patch_lines;
  if (first_line >= Patch::lines_of(c, sequence)) return;
  NO_UNROLL
  for (int n = 0; n < c.heads; n++)
    Patch(c, sequence, head_set * c.heads + n, first_line).classify(head_set, word_split, n > 0);
}
