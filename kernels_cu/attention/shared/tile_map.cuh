// The tile map: two bits for each tile of scores, which let a kernel skip the tiles that are wholly hidden
// and leave out the mask in those that are wholly visible. classify_tiles.cu fills it in.
//
// A line of the map is all the tiles that one work tile meets: a query tile's key tiles in the forward pass,
// and a key tile's query tiles in the backward pass. Only the tiles that `causal` and `window` leave have
// valid bits.
#include "common/base.cuh"

// Of 32 consecutive tiles in a line.
struct alignas(8) TileBits {
  u32 shown;  // some pair may be visible
  u32 full;   // neither `mask` nor `mask_mod` hides any pair
};

// A place in a line, which is walked from its last tile to its first.
struct TileCursor {
  int tile;
  u32 pending = 0, full = 0;  // of the tile's TileBits; `pending` has the shown ones that are yet to come

  DEVICE bool is_full() const { return TILE_MAP && full >> (tile & 31) & 1; }

  DEVICE TileCursor next_in_word() const {
    const int bit = 31 - __clz(pending);
    return {(tile & ~31) + bit, pending ^ 1u << bit, full};
  }
};

// A whole warp calls the methods. They pass over the tiles before `first`, and those not in the repeating
// pattern `wanted`.
struct TileLine {
  const TileBits* words;  // null if nothing is known: then every tile is shown, and none is full

  // The last shown tile before `end`. If there is none, its number is below `first`.
  DEVICE TileCursor last_before(int end, int first, u32 wanted = ~0u) const {
    NO_UNROLL
    for (int top = end - 1 >> 5; top >= first >> 5; top -= 32) {
      const TileBits own = read(top - lane_id(), first, end, wanted);
      const u32 lanes = __ballot_sync(ALL_LANES, own.shown);
      if (!lanes) continue;
      const int lane = __ffs(lanes) - 1;
      auto of_lane = [&](u32 x) { return __shfl_sync(ALL_LANES, x, lane); };
      return TileCursor{32 * (top - lane), of_lane(own.shown), of_lane(own.full)}.next_in_word();
    }
    return {first - 1};
  }

  DEVICE TileCursor next(TileCursor at, int first, u32 wanted = ~0u) const {
    if (at.pending) return at.next_in_word();
    return at.tile > first ? last_before(at.tile & ~31, first, wanted) : TileCursor{first - 1};
  }

  // The first shown tile, or `end` if there is none.
  DEVICE int first_shown(int first, int end) const {
    NO_UNROLL
    for (int base = first >> 5; 32 * base < end; base += 32) {
      const u32 own = read(base + lane_id(), first, end, ~0u).shown;
      const int tile = warp_min(own ? 32 * (base + lane_id()) + __ffs(own) - 1 : end);
      if (tile < end) return tile;
    }
    return end;
  }

  DEVICE int count_shown(int first, int end, u32 wanted) const {
    int count = 0;
    NO_UNROLL
    for (int word = (first >> 5) + lane_id(); 32 * word < end; word += 32)
      count += __popc(read(word, first, end, wanted).shown);
    return across_warp(count, [](int a, int b) { return a + b; });
  }

 private:
  DEVICE TileBits read(int word, int first, int end, u32 wanted) const {
    auto before = [&](int tile) { return __funnelshift_lc(~0u, 0, max(tile - 32 * word, 0)); };
    wanted &= before(end) & ~before(first);
    const TileBits bits = wanted && words ? words[word] : TileBits{~0u, 0};
    return {bits.shown & wanted, bits.full};
  }
};

struct TileMap {
  TileBits* words;                 // null if the map would have been too large
  i64 sequence_lines, head_lines;  // the strides, in lines; 0 if all sequences, or all heads, share theirs
  int line_words;

  // `tile` counts from row 0 of q, or of k. In a packed batch `sequence_lines` is 1, because a sequence's
  // last tile may share its number with the next one's first.
  DEVICE TileBits* line(int sequence, int head, int tile) const {
    return words ? words + (sequence * sequence_lines + head * head_lines + tile) * line_words : nullptr;
  }
};
