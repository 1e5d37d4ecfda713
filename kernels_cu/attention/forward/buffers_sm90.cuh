// What the producer and the consumers of the Hopper prefill share: its parameters, tiles and barriers.
#include "attention/forward/epilogue.cuh"
#include "attention/forward/runs.cuh"
#include "attention/forward/tile_scheduler.cuh"
#include "attention/shared/half_chunks.cuh"
#include "attention/shared/score.cuh"
#if STAGED_ENTRIES
#include "attention/forward/staged_entries.cuh"
#endif
#include "sm90/tma.cuh"

constexpr int CONSUMERS = TILE_ROWS / 64;  // consumer warpgroups, each with 64 rows
constexpr int WORK_SLOTS = 4;
// Float8 K and V are widened beside 16-bit queries. Beside float8 ones, the Q and V warps transpose V.
constexpr bool WIDENS = FLOAT8 && !EIGHT_BITS;
// Where every tile is gathered, the loading warps have no time to wait for their copies and fence them.
constexpr bool CONSUMERS_FENCE = HALF_CHUNKS || (SMALL_PAGES && !WIDENS);
static_assert(TRANSPOSES == (FLOAT8 && EIGHT_BITS));
static_assert(SOURCE != SPARSE || (CONSUMERS == 2 && STAGES >= 2 && !FLOAT8 && !SPLIT_KEYS));

// A producer that looks keys up needs more registers. The consumers can spare them unless their matrices are
// large.
constexpr int MATRIX_REGISTERS =
    VALUE_DIM / 2 + KEYS / 2 + (KEYS + Q_IN_REGISTERS * DIM) / (EIGHT_BITS ? 8 : 4);
constexpr bool LARGE_PRODUCER = (SOURCE != CONTIGUOUS || FLOAT8 || SPLIT_KEYS) && MATRIX_REGISTERS <= 170;
constexpr int CONSUMER_REGISTERS = CONSUMERS == 3 ? 160 : LARGE_PRODUCER ? 224 : 232;
constexpr int PRODUCER_REGISTERS = CONSUMERS == 3 ? 32 : LARGE_PRODUCER ? 56 : 40;

struct HopperParams {
  TensorMap q_map, k_map, v_map;
  AttentionParams attention;
  Schedule schedule;
  int box_keys;  // in one TMA copy of K or V; 0 with SMALL_PAGES, which TMA cannot take
  Runs runs;
  QuantisedScales scales;
};

using Operand = Choose<EIGHT_BITS, Stored, u16>;
using QueryTile = Tile<64, DIM, Operand>;
using KeyTile = Tile<KEYS, DIM, Operand>;
using ValueTile = Choose<EIGHT_BITS, Tile<VALUE_DIM, KEYS, e4m3>, Tile<KEYS, VALUE_DIM>>;
using UntransposedTile = Tile<KEYS, VALUE_DIM, e4m3>;

// Passes a tile's index from the first block of a pair to the second, which is never many rounds behind.
class ClusterMailbox {
  static constexpr int SIZE = 8;
  volatile u64 messages[SIZE];

 public:
  DEVICE void init() {
    for (int i = 0; i < SIZE; i++) messages[i] = 0;
  }
  DEVICE void send(u32 round, int value) {
    if (lane_id() > 0) return;
    asm volatile(
        "{ .reg .b32 there; mapa.shared::cluster.u32 there, %0, 1; st.relaxed.cluster.shared::cluster.u64 "
        "[there], %1; }" ::"r"(shared_address(const_cast<u64*>(messages + round % SIZE))),
        "l"(u64(round) << 32 | value)
        : "memory");
  }
  DEVICE int receive(u32 round) const {
    while (messages[round % SIZE] >> 32 != round) __nanosleep(100);
    return uniform(messages[round % SIZE]);
  }
};

struct Shared {
  QueryTile queries[CONSUMERS];
  KeyTile keys[STAGES];
  ValueTile values[STAGES];
#if TRANSPOSES
  UntransposedTile untransposed[STAGES];
#endif
#if STAGED_OUTPUT
  Staging staging[4 * CONSUMERS];
#else
  static constexpr Staging* staging = nullptr;
#endif
#if STAGED_ENTRIES
  StagedEntries entries[4 * CONSUMERS];
#endif
  ListedKeys listed_keys[SOURCE == SPARSE ? STAGES : 1];  // one for each stage of `keys`
  Work works[WORK_SLOTS];
  Split splits[WORK_SLOTS];
  Barrier queries_filled[CONSUMERS], queries_emptied[CONSUMERS];
  PipelineBarriers<STAGES> key_barriers, value_barriers;
  PipelineBarriers<WORK_SLOTS> work_barriers;
  Barrier work_wanted;
  Barrier landed[2][STAGES];  // float8 K and V, which are yet to be widened
  ClusterMailbox mailbox;
  PipelineBarriers<STAGES> untransposed_barriers;
  alignas(16) float key_scales[STAGES][KEY_GROUPS];  // one set for each stage of `keys`

  DEVICE void init() {
    UNROLL
    for (int consumer = 0; consumer < CONSUMERS; consumer++)
      queries_filled[consumer].init(1), queries_emptied[consumer].init(4);
    key_barriers.init(4 * CONSUMERS << PAIRED, 1 + WIDENS);
    value_barriers.init(4 * CONSUMERS << (PAIRED && !TRANSPOSES), 1 + FLOAT8);
    if (TRANSPOSES) untransposed_barriers.init(2 << PAIRED);
    work_barriers.init(4 * CONSUMERS + 3);
    work_wanted.init(1);
    UNROLL
    for (int i = 0; i < 2 * STAGES && WIDENS; i++) landed[i / STAGES][i % STAGES].init(1);
    if (PAIRED) mailbox.init();
    publish_barriers();
  }
};
static_assert(sizeof(Shared) <= SHARED_BYTES);
