// The shared memory of latent_sm90.cu, and how it is filled.
//
// One stream of items passes through STAGES stages: for each segment its queries, and then its key tiles. The
// host cannot tell whether V really lies within K. If it does not, each key tile comes after its values.
//
// With PAIRED, blocks 2i and 2i + 1 are a cluster with other heads of the same queries. Each loads half of a
// key tile, and multicasts it to both.
#include "attention/forward/split_work.cuh"
#include "attention/forward/stream_k.cuh"
#include "attention/shared/keys.cuh"
#include "sm90/tma.cuh"

struct LatentParams {
  TensorMap k_map;
  AttentionParams attention;
  StreamK stream_k;
  SplitStates splits;
  void* schedulers;  // StreamKScheduler[blocks][32]: neither registers nor shared memory have room
  int box_keys;      // in one TMA copy; 0 if TMA cannot take the keys
};

constexpr int LOADING_WARPS = 8, LOADED_ROWS = KEYS / LOADING_WARPS;
// A segment has at least two items. So the loads may be two segments ahead of the scores, and the sums two
// behind.
constexpr int SEGMENTS = 5;
static_assert(TILE_ROWS == 64 && KEYS == 64 && DIM == VALUE_DIM + PANEL);

using Stage = Tile<KEYS, DIM>;
using Panel = Tile<64, PANEL>;
using LastQueries = Tile<64, STAGES == 3 ? PANEL : 8 * PANEL>;  // the columns that are not in registers

struct Shared {
  union {
    Stage stages[STAGES];
    RunCosts runs;  // before the first load
  };
  LastQueries last_queries;
  Segment segments[SEGMENTS];
  Split splits[SEGMENTS];
  Vector<float, 2> factors[STAGES][32];       // of a Rescale, for each quad of the scorer
  Vector<float, 2> last_factors[STAGES][32];  // likewise of an Epilogue, with a segment's last tile
  Vector<float, 2> score_scales[32];          // for float8 keys
  Barrier filled[STAGES], scored[STAGES], emptied[STAGES];

  DEVICE void init() {
    UNROLL
    for (int i = 0; i < STAGES; i++)
      filled[i].init(LOADING_WARPS), scored[i].init(4), emptied[i].init(LOADING_WARPS << PAIRED);
    publish_barriers();
  }

  // V has no use for K's last columns, so once a tile is scored its weights take their place.
  DEVICE Panel& weights(int stage) { return reinterpret_cast<Panel*>(stages + stage)[VALUE_DIM / PANEL]; }
};
static_assert(sizeof(Shared) <= SHARED_BYTES && sizeof(StreamKScheduler) <= 128);

DEVICE bool values_apart(const AttentionParams& p) { return p.k.data != p.v.data; }
DEVICE int next_segment(int segment) { return segment == SEGMENTS - 1 ? 0 : segment + 1; }

// An item's place in the stream: its stage, and the parity of that stage's barriers.
struct PipelineState {
  u32 count = 0;  // twice the stage, plus the parity

  DEVICE int stage() const { return count / 2; }
  DEVICE u32 parity() const { return count % 2; }
  DEVICE void advance() { count = count < 2 * STAGES - 2 ? count + 2 : ~count % 2; }
};

DEVICE int previous_stage(int stage) { return stage ? stage - 1 : STAGES - 1; }

// Each of the loading warps fills its own rows of every item. An item passes through three steps: its keys
// are looked up, its copies are prepared, and they are started.
class Producer {
  enum Kind { NOTHING, QUERIES, KEY_TILE, VALUE_TILE, BOXED_KEY_TILE, UNPREPARED };

  const LatentParams& params;
  Shared& shared;
  const int first_row;
  int segment = 0, tile = 0, kind;  // of the item that is being looked up
  SlotLookup lookup = {};
  int prepared = UNPREPARED, started = NOTHING;  // the kinds of the items before it
  u64 source = 0;                                // a row's address, or a box's slot
  int kv_head = 0;
  // The first item that is still in its stage. At first, the stages hold a round of imaginary ones.
  PipelineState oldest = {1};

 public:
  DEVICE Producer(const LatentParams& params, Shared& shared, int warp)
      : params(params), shared(shared), first_row(LOADED_ROWS * warp) {
    kind = uniform(shared.segments[0].work.tokens) ? QUERIES : NOTHING;
  }

  // This warp has no more use for the items before `position`. Once no warp has, others take their stages.
  DEVICE void replace_before(PipelineState position) {
    NO_UNROLL
    do {
      const int stage = oldest.stage();
      shared.scored[stage].wait(oldest.parity());
      PAIRED ? shared.emptied[stage].arrive_in_pair() : shared.emptied[stage].arrive();
      if (prepared == UNPREPARED) prepare();
      if (prepared != NOTHING) start_copies(stage, oldest.parity() ^ 1);
      if (FLOAT8 && STAGES == 2) {
        await_copies(), widen(stage, prepared);
      } else if (FLOAT8) {
        end_group(), await_all_but_last_group();
        widen(previous_stage(stage), started), started = prepared;
      }
      prepared = UNPREPARED;
      oldest.advance();
    } while (oldest.count != position.count);
  }

  // The caller does this while it waits for a product, so that the copies start as soon as their stage is
  // free.
  DEVICE void prepare() {
    const AttentionParams& p = params.attention;
    Work& work = shared.segments[segment].work;
    prepared = kind;
    if (kind == NOTHING) return;
    if (kind == QUERIES) {
      const Row row(p, work, first_row + lane_id() % LOADED_ROWS);
      source = u64(row.exists ? row.in<const T>(p.q, work) : nullptr);
    } else {
      const Slot slot = lookup.slot(p);
      if (slot.outer == Slot::BAD_PAGE) work.bad = 1;
      __syncwarp();
      // In V, 0 * NaN would spread, so a tile with keys that are not live is gathered, with zeros for those.
      if (!FLOAT8 && params.box_keys && kind == KEY_TILE && uniform(work.live.holds(tile * KEYS, KEYS))) {
        prepared = BOXED_KEY_TILE, source = u64(slot.outer) << 32 | u32(slot.row);
        kv_head = uniform(work.kv_head);
      } else {
        const u64 key = u64(slot.in(p.k, work));
        source = key && kind == VALUE_TILE ? key + (u64(p.v.data) - u64(p.k.data)) : key;
      }
    }
    advance();
    __syncwarp();
  }

 private:
  DEVICE bool copies_box() const {
    return (first_row & params.box_keys - 1) == 0 && (!PAIRED || first_row / (KEYS / 2) == blockIdx.x % 2);
  }

  DEVICE void start_copies(int stage, u32 parity) {
    const AttentionParams& p = params.attention;
    Stage& to = shared.stages[stage];
    Barrier& filled = shared.filled[stage];
    if (!FLOAT8 && prepared == BOXED_KEY_TILE) {
      const BoxCorner corner = corner_in(p.k, uniform(source >> 32), uniform(source), kv_head);
      filled.arrive_expecting(sizeof(Stage) / LOADING_WARPS);
      shared.emptied[stage].wait(parity);
      if (copies_box() && elected()) copy_box<PAIRED>(to, first_row, params.k_map, corner, filled);
      __syncwarp();
      return;
    }
    const int columns = prepared == VALUE_TILE ? p.value_columns() : p.key_columns();
    shared.emptied[stage].wait(parity);
    if (FLOAT8 && prepared != QUERIES) {
      gather_bytes(to, columns, reinterpret_cast<const u8*>(source));
    } else {
      gather_rows<LOADED_ROWS, true>(to, first_row, columns, 1, reinterpret_cast<const void*>(source));
    }
    FLOAT8 ? __syncwarp() : filled.arrive_after_copies();
  }

  // Key tiles go from the last to the first.
  DEVICE void advance() {
    const AttentionParams& p = params.attention;
    const Work& work = shared.segments[segment].work;
    if (kind == VALUE_TILE) {
      kind = KEY_TILE;
    } else if (kind == KEY_TILE && tile == uniform(work.first_tile)) {
      segment = next_segment(segment);
      kind = uniform(shared.segments[segment].work.tokens) ? QUERIES : NOTHING;
    } else {
      tile = kind == QUERIES ? uniform(work.last_tile) : tile - 1;
      kind = values_apart(p) ? VALUE_TILE : KEY_TILE;
      lookup = {p, work, tile * KEYS + first_row + (FLOAT8 ? lane_id() / 4 : lane_id() % LOADED_ROWS)};
    }
  }

  // Float8 keys are widened to float16 in place. In each panel, a lane's 16 bytes land on the first of the
  // two chunks that they become, so no lane needs another's.
  DEVICE u32 own_chunk(const Stage& stage) const {
    return stage.address(first_row) + swizzled(lane_id() / 4, lane_id() % 4 * 2);
  }

  DEVICE void gather_bytes(Stage& to, int columns, const u8* row) const {
    UNROLL
    for (int panel = 0; panel < Stage::PANELS; panel++) {
      const int column = panel * PANEL + lane_id() % 4 * 16;
      copy_async(own_chunk(to) + panel * Stage::PANEL_BYTES, row + column, !row || column >= columns);
    }
  }

  DEVICE void widen(int stage, int item) {
    if (item == NOTHING) return;
    const u32 first = own_chunk(shared.stages[stage]);
    if (item != QUERIES) {
      uint4 bytes = load_chunk(first);
      UNROLL
      for (int panel = 0; panel < Stage::PANELS; panel++) {
        const u32 skip = panel * Stage::PANEL_BYTES;
        store_chunk(first + skip, widened(bytes.x, bytes.y));
        const uint4 second = widened(bytes.z, bytes.w);
        if (panel + 1 < Stage::PANELS) bytes = load_chunk(first + skip + Stage::PANEL_BYTES);
        store_chunk((first ^ 16) + skip, second);
      }
    }
    __syncwarp();
    shared.filled[stage].arrive();
  }

  static DEVICE uint4 load_chunk(u32 from) {
    uint4 x;
    asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w)
                 : "r"(from)
                 : "memory");
    return x;
  }

  static DEVICE uint4 widened(u32 a, u32 b) {
    const uint2 low = widen_float8_word(a), high = widen_float8_word(b);
    return {low.x, low.y, high.x, high.y};
  }
};
