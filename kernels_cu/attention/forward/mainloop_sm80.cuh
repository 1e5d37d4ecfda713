// The mma.sync main loop: a block streams key tiles past one tile of queries. Prefill and decode both run it.
//
// The warps form a grid: ROW_WARPS of them split the rows, KEY_WARPS split the keys of each tile, and
// COLUMN_WARPS split head dims that are too wide for one warp's registers.
#include "attention/shared/score.cuh"
#include "attention/forward/key_chunks.cuh"
#include "common/products.cuh"

constexpr int WARPS = ROW_WARPS * KEY_WARPS * COLUMN_WARPS, THREADS = 32 * WARPS;
constexpr int WARP_ROWS = TILE_ROWS / ROW_WARPS, WARP_KEYS = KEYS / KEY_WARPS;
constexpr int M_TILES = WARP_ROWS / 16;  // of 16 rows; they reuse each block of K and V that the warp loads
constexpr int LOADED_KEYS = ceil_div(KEYS, 8 * WARPS) * 8;  // per warp; the last warps may have none
constexpr int ROUNDS = ceil_div(LOADED_KEYS, 32), ROUND_KEYS = LOADED_KEYS / ROUNDS;  // a key to a lane
// Where reading K and V is the bottleneck, a warp skips the key tiles that are in the future of all its rows.
constexpr bool SKIP_IDLE_WARPS = ROW_WARPS == 8 && M_TILES == 1 && SOURCE != SPARSE;
constexpr bool LOOKS_UP_KEYS = SOURCE != CONTIGUOUS;  // else they are found by their stride
constexpr bool PREPARES_QUERIES = FLOAT8 && sizeof(T) == 2;
using Factor = Choose<PREPARES_QUERIES, f16, T>;  // the type of the products
static_assert(SOURCE != SPARSE || (KEY_WARPS == 1 && LISTS == 1 && !LATENT));
static_assert(!LATENT || COLUMN_WARPS > 1);  // whose barrier frees the queries

template <int ROWS, int COLUMNS, class Item>
using MainloopTile = Choose<IN_GLOBAL_MEMORY, GlobalTile<ROWS, COLUMNS, Item>, Tile<ROWS, COLUMNS, Item>>;
using KeyTile = MainloopTile<KEYS, DIM, Stored>;
using ValueTile = MainloopTile<KEYS, VALUE_DIM, Stored>;
using Scores = Accumulator<WARP_KEYS, Real>;
using Sums = Accumulator<VALUE_DIM / COLUMN_WARPS, Real>;

// One tile each of K and V is enough: either loads while the other is multiplied. LATENT is for multi-head
// latent attention (MLA), where V may turn out to be the first columns of K. V is then not loaded, and K
// alternates between the two tiles.
struct MainloopTiles {
  MainloopTile<TILE_ROWS, DIM, T> queries;
#if COLUMN_WARPS > 1
  Vector<Real, 4> partial_scores[WARPS][M_TILES * WARP_KEYS / 8][32];
#endif
  KeyTile keys;
  Choose<LATENT, KeyTile, ValueTile> values;
};

union TileMetadata {
  ListedKeys keys;  // on the K tile, if the keys are sparse
  float query_scales[PREPARES_QUERIES ? TILE_ROWS : 1];
};

// Where contiguous keys are. It is kept in registers, so that a tile's loads wait for no read of the work.
struct KeyRows {
  const Stored *k, *v;  // at position 0
  Range live;

  static DEVICE KeyRows of(const AttentionParams& p, const Work& work) {
    const int sequence = uniform(work.sequence), row = uniform(work.kv_begin), head = uniform(work.kv_head);
    return {p.k.at<Stored>(sequence, row, head),
            p.v.at<Stored>(sequence, row, head),
            {uniform(work.live.begin), uniform(work.live.end)}};
  }
};

class Mainloop {
  const AttentionParams& p;
  MainloopTiles& tiles;
  TileMetadata& metadata;
  const u32 warp = warp_id();
  const bool latent = LATENT && p.k.data == p.v.data;
  bool swapped = false;  // then the other tile has the keys
  bool just_started;     // then V is loading too
  Slot slots[ROUNDS];    // of the keys that this lane last loaded, if they are looked up
  KeyRows rows;          // otherwise

 public:
  const int key_warp = warp / COLUMN_WARPS % KEY_WARPS, first_key = key_warp * WARP_KEYS;
  const int first_row = warp / COLUMN_WARPS / KEY_WARPS * WARP_ROWS;
  const int first_column = warp % COLUMN_WARPS * (VALUE_DIM / COLUMN_WARPS);
  bool only_loads = false;  // may be set for a warp that has no rows

  // The state of this warp's rows over its keys.
  struct Result {
    Sums sums[M_TILES];
    ChunkedSoftmax<VALUE_DIM / COLUMN_WARPS> softmax[M_TILES];
    bool met_bad_page = false;
  };

  DEVICE Mainloop(const AttentionParams& p, MainloopTiles& tiles, TileMetadata& metadata)
      : p(p), tiles(tiles), metadata(metadata) {}

  struct Lookup {
    SlotLookup rounds[ROUNDS];
  };

  // Finds the keys that this warp loads.
  DEVICE Lookup look_up(const Work& work, int tile, bool wanted = true) const {
    Lookup lookup;
    UNROLL
    for (int i = 0; i < ROUNDS; i++) {
      const int column = warp * LOADED_KEYS + i * ROUND_KEYS + lane_id() % ROUND_KEYS;
      wanted &= LOADED_KEYS * WARPS == KEYS || column < KEYS;
      lookup.rounds[i] = {p, work, wanted ? key_at(work, tile, column) : NO_KEY};
    }
    return lookup;
  }

  // Starts the first loads, given the lookup of the last tile.
  DEVICE void start(const Work& work, const Lookup& lookup) {
    if (!LOOKS_UP_KEYS) rows = KeyRows::of(p, work);
    load_queries(work);
    load_keys(work, work.last_tile, lookup);
    end_group();
    if (!latent) load_values(work, work.last_tile);
    end_group();
    just_started = true;
  }

  // Runs work that was started, and starts `next` if there is one, so that memory never falls idle.
  DEVICE void run(const Work& work, const Work* next, Result& result) {
    const Range unmasked = work.unmasked;
    const bool has_next = next && uniform(next->tokens);
    const int first_tile = uniform(work.first_tile), last_tile = uniform(work.last_tile);
    const int reach = work.seen_by_any(p, 0, p.packing.heads.quotient(first_row + WARP_ROWS - 1)).end;
    Real scales[M_TILES][2];
    static_assert(WARP_ROWS <= 32);
    const DropoutRow pattern = RowDropout::pattern(p, work, first_row + lane_id() % WARP_ROWS);
    UNROLL
    for (int m = 0; m < M_TILES; m++) result.sums[m].clear(), result.softmax[m].start_at(last_tile);

    TileCursor at = TILE_MAP ? work.start() : TileCursor{last_tile}, following;
    do {
      const int tile = at.tile;
      // Loads return in order, so the table is read before V's long queue forms.
      const bool switches = has_next && tile == first_tile;
      const Work& upcoming = switches ? *next : work;
      following = work.next(at);
      const int upcoming_tile = switches ? next->last_tile : following.tile;
      const bool continues = tile > first_tile || switches;
      const Lookup lookup = look_up(upcoming, upcoming_tile, continues);

      if (just_started) {
        await_all_but_last_group();
        __syncthreads();
      } else {
        await_tile(tile == last_tile);
        if (!latent) load_values(work, tile);
      }
      just_started = false;
      if (!LOOKS_UP_KEYS && switches) rows = KeyRows::of(p, upcoming);
      if (FLOAT8 && tile == last_tile) find_scales(work, scales);
      UNROLL
      for (int i = 0; i < ROUNDS && LOOKS_UP_KEYS; i++)
        result.met_bad_page |= slots[i].outer == Slot::BAD_PAGE;
      const KeyTile& keys = key_tile();
      swapped ^= latent;
      if (latent && continues) load_keys(upcoming, upcoming_tile, lookup);

      Scores scores[M_TILES] = {};
      Weights<Factor, WARP_KEYS> weights[M_TILES] = {};
      const ConsecutiveKeys positions = {tile * KEYS + first_key};
      const bool busy = !only_loads && (!SKIP_IDLE_WARPS || uniform(positions.first < reach));
      if (busy) score_keys(scores, work, unmasked, keys, positions, at.is_full(), scales);

      // Of two warps that share a warp scheduler, one loads while the other exponentiates.
      const bool loads_late = ROW_WARPS == 8 && warp >= 4;
      if (!latent) {
        await_tile(switches);
        if (continues && !loads_late) load_keys(upcoming, upcoming_tile, lookup);
      }
      if (switches) load_queries(upcoming);

      UNROLL
      for (int m = 0; m < M_TILES && busy; m++) {
        result.softmax[m].absorb(p, scores[m], tile, {}, m).apply(p, result.sums[m]);
        RowDropout(pattern, 16 * m).apply(p, scores[m], positions);
        weights[m].keep(scores[m]);
      }
      if (continues && loads_late) load_keys(upcoming, upcoming_tile, lookup);
      if (busy) multiply_weights<Factor>(result.sums, weights, value_tile(), first_key, first_column);
    } while ((at = following).tile >= first_tile);
    UNROLL
    for (int m = 0; m < M_TILES; m++) {
      result.softmax[m].close(p, m).apply(p, result.sums[m]);
      reorder_columns<Factor, Stored>(result.sums[m]);
    }
  }

  // Between runs, nothing is loading into this one.
  DEVICE ValueTile& value_tile() const {
    return *reinterpret_cast<ValueTile*>(swapped ? &tiles.keys : static_cast<void*>(&tiles.values));
  }

 private:
  DEVICE KeyTile& key_tile() const { return swapped ? reinterpret_cast<KeyTile&>(tiles.values) : tiles.keys; }

  // Waits until the tile that was loading has landed, and the other is free. Warps that load only the keys
  // that they multiply themselves need to wait for each other only when the queries change.
  static DEVICE void await_tile(bool queries_change) {
    await_copies();
    WARPS > KEY_WARPS || queries_change ? __syncthreads() : __syncwarp();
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

  DEVICE void load_keys(const Work& work, int tile, const Lookup& lookup) {
    UNROLL
    for (int i = 0; i < ROUNDS; i++) slots[i] = lookup.rounds[i].slot(p);
    load(key_tile(), p.k, rows.k, p.key_columns(), work, tile);
    if constexpr (SOURCE == SPARSE) {
      if (warp == 0) metadata.keys.record([&](int column) { return key_at(work, tile, column); });
    }
  }

  DEVICE void load_values(const Work& work, int tile) const {
    load(value_tile(), p.v, rows.v, p.value_columns(), work, tile);
  }

  template <class AnyTile>
  DEVICE void load(AnyTile& to, const Strided& array, const Stored* origin, int columns, const Work& work,
                   int tile) const {
    if (LOADED_KEYS * WARPS > KEYS && warp * LOADED_KEYS >= KEYS) return;
    UNROLL
    for (int i = 0; i < ROUNDS; i++) {
      const int first = warp * LOADED_KEYS + i * ROUND_KEYS;
      if constexpr (LOOKS_UP_KEYS) {
        gather_rows<ROUND_KEYS, VECTORS>(to, first, columns, array.strides[3], slots[i].in(array, work));
      } else {
        copy_rows<ROUND_KEYS, VECTORS>(to, first, columns, array.strides, origin, tile * KEYS,
                                       rows.live.begin, rows.live.end);
      }
    }
  }

  DEVICE void score_keys(Scores (&scores)[M_TILES], const Work& work, Range unmasked, const KeyTile& keys,
                         ConsecutiveKeys positions, bool full, const Real (&scales)[M_TILES][2]) const {
    multiply_transposed<Factor, COLUMN_WARPS>(scores, tiles.queries, first_row, keys, first_key, warp);
#if COLUMN_WARPS > 1
    add_partial_scores(reinterpret_cast<Vector<Real, 4>*>(scores));
#endif
    UNROLL
    for (int i = 0; i < M_TILES * WARP_KEYS / 2 * FLOAT8; i++) {
      scores[i % M_TILES].values[i / M_TILES] *= scales[i % M_TILES][i / M_TILES / 2 % 2];
    }
    UNROLL
    for (int m = 0; m < M_TILES; m++) {
      if constexpr (SOURCE == SPARSE) {
        score(p, work, unmasked, first_row + 16 * m, scores[m], metadata.keys);
      } else {
        score(p, work, unmasked, first_row + 16 * m, scores[m], positions, full);
      }
    }
  }

  // What each of the thread's rows of products with float8 keys is multiplied by. The queries have landed.
  template <class Queries = decltype(tiles.queries)>
  DEVICE void find_scales(const Work& work, Real (&scales)[M_TILES][2]) const {
    const Real key_scale = p.product_scale(work.sequence, work.kv_head);
    if constexpr (PREPARES_QUERIES) {
      for (int row = warp; row < TILE_ROWS; row += WARPS) {
        const float scale = Float8Operands::prepare_left(static_cast<Queries&>(tiles.queries), row);
        if (lane_id() == 0) metadata.query_scales[row] = scale;
      }
      __syncthreads();
    }
    UNROLL
    for (int i = 0; i < 2 * M_TILES; i++) {
      scales[i / 2][i % 2] =
          key_scale * (PREPARES_QUERIES ? metadata.query_scales[first_row + 8 * i + lane_id() / 4] : 1);
    }
  }

#if COLUMN_WARPS > 1
  // Added in pairs, so that each of the warps gets the same bits.
  DEVICE void add_partial_scores(Vector<Real, 4>* own) const {
    static_assert(COLUMN_WARPS <= 4);
    UNROLL
    for (int i = 0; i < M_TILES * WARP_KEYS / 8; i++) tiles.partial_scores[warp][i][lane_id()] = own[i];
    __syncthreads();
    UNROLL
    for (int i = 0; i < M_TILES * WARP_KEYS / 8; i++) {
      auto of = [&](int other) { return tiles.partial_scores[warp ^ other % COLUMN_WARPS][i][lane_id()]; };
      const Vector<Real, 4> partner = of(1), third = of(2), fourth = of(3);
      UNROLL
      for (int j = 0; j < 4; j++) {
        own[i].items[j] += partner[j];
        if (COLUMN_WARPS == 4) own[i].items[j] += third[j] + fourth[j];
      }
    }
  }
#endif
};
