// Makes float8 tiles fit for wgmma once they have landed. One warp would be too slow, so the warp that loads
// a tile shares that with the one that loads Q.
#include "attention/forward/buffers_sm90.cuh"
#include "sm90/transposing.cuh"
#include "sm90/widening.cuh"

// A warp's share of transposing V. Each block of a pair does all of it, from the tiles that they share.
#if TRANSPOSES
class Transposer {
  Pipeline<UntransposedTile, STAGES> from;
  Pipeline<ValueTile, STAGES> to;
  int part;

 public:
  DEVICE Transposer(Shared& shared, int part)
      : from(shared.untransposed, shared.untransposed_barriers),
        to(shared.values, shared.value_barriers),
        part(part) {}

  DEVICE void next_tile() {
    const UntransposedTile& landed = from.wait();
    transpose<(PRODUCER_REGISTERS - 20) / 6>(to.acquire(), landed, part);
    publish_stores(), __syncwarp();
    to.filled().arrive(), to.advance();
    PAIRED ? from.emptied().arrive_in_pair() : from.emptied().arrive(), from.advance();
  }
};
#else
struct Transposer {
  DEVICE Transposer(Shared&, int) {}
  DEVICE void next_tile() {}
};
#endif

// A warp's share of widening K or V. The Q warp HELPS with both, so it takes fewer rows of each.
template <bool VALUES, bool HELPS>
class Widener {
  static constexpr int HELPED_ROWS = KEYS * 3 / 8 / 16 * 16;
  Shared& shared;
  Pipeline<Choose<VALUES, ValueTile, KeyTile>, STAGES> tiles;

  static DEVICE auto tiles_of(Shared& shared) {
    if constexpr (VALUES) return Pipeline(shared.values, shared.value_barriers);
    if constexpr (!VALUES) return Pipeline(shared.keys, shared.key_barriers);
  }

 public:
  DEVICE explicit Widener(Shared& shared) : shared(shared), tiles(tiles_of(shared)) {}

  DEVICE void next_tile() {
    if constexpr (WIDENS) {
      shared.landed[VALUES][tiles.index()].wait(tiles.parity());
      widen_in_place<HELPS ? 0 : HELPED_ROWS, HELPS ? HELPED_ROWS : KEYS>(tiles.acquired());
      publish_stores(), __syncwarp(), tiles.filled().arrive();
      tiles.advance();
    }
  }
};
