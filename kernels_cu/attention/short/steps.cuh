// The steps of a block in the backward pass of short sequences. The keys of a dense sequence are one tile, so
// its steps are those of any key tile: the tiles of queries, for each head of the GQA group.
//
// A PACKED sequence attends to itself, and may turn out longer. A block then owns one tile of its rows. It
// takes them as queries past every tile of keys, and as keys past the other tiles of queries. That computes
// the scores twice, but no two blocks add to the same gradient.
#include "attention/backward/stores_sm80.cuh"
#include "attention/backward/tile_scheduler.cuh"
#include "attention/short/tile_scheduler.cuh"

static_assert(!PACKED || TILE_ROWS == KEYS);

struct Visit {
  KeyWork work;
  Step step;
  GradientRows own_keys;
  bool new_keys;
  bool adds_to_queries, adds_to_keys;  // to their gradients
  bool ends_queries, ends_keys;        // which are then stored

  // The rows of the step that exist.
  DEVICE GradientRows queries() const {
    return {work.sequence, work.q_begin + step.query, step.head, work.q_len - step.query, work.bad};
  }
};

class StepWalk {
  SequenceWalk walk;
  int number = 0;  // counts (tile of queries, head of the group)
  int pair = 0;    // of tiles, among those of a packed sequence
  bool ended = true;

 public:
  DEVICE StepWalk(const Batch& batch, const ShortSchedule& schedule) : walk(batch, schedule) {}

  DEVICE int slice() const { return walk.slice; }

  DEVICE bool next(const BackwardParams& g, const ShortSchedule& schedule, Visit& visit) {
    const AttentionParams& p = g.attention;
    const Divisor& group = g.schedule.group;
    visit.new_keys = PACKED || ONE_STEP || ended;
    if (ONE_STEP || ended) {
      if (!walk.next(p.batch, schedule)) return false;
      number = walk.split;
    }
    Sequence sequence = walk.sequence;
    if (PACKED) sequence.kv_begin = sequence.q_begin;  // even if it has no keys
    const int first_row = sequence.kv_begin, rows = PACKED ? sequence.q_len : p.batch.capacity;
    const int own = PACKED ? walk.tile : 0, out_head = walk.head * schedule.splits.value + walk.split;
    visit.own_keys = {sequence.index, first_row + own * KEYS, out_head, min(rows - own * KEYS, KEYS),
                      sequence.bad};

    int query_tile = PACKED ? 0 : group.quotient(number), key_tile = 0;
    const int head = number + (walk.head - query_tile) * group.value;
    visit.adds_to_queries = visit.adds_to_keys = visit.ends_queries = true;
    if (!PACKED || next_pair(p, sequence, visit, query_tile, key_tile)) number += schedule.splits.value;
    const int steps = group.value * (PACKED ? 1 : ceil_div<u32>(p.batch.q_rows, TILE_ROWS));
    visit.ends_keys = ended = ONE_STEP || number >= steps;
    visit.step = {query_tile * TILE_ROWS, head};
    KeyTileScheduler::describe(visit.work, g, sequence, {first_row, first_row + rows}, key_tile, walk.head);
    return true;
  }

 private:
  // Returns whether this is the last pair for a head.
  DEVICE bool next_pair(const AttentionParams& p, const Sequence& sequence, Visit& visit, int& query_tile,
                        int& key_tile) {
    const int own = walk.tile, earlier = sequence.kv_len ? own : 0;
    const int later = sequence.kv_len ? u32(sequence.kv_len - 1) / KEYS - own : 0;
    const int left = ceil_div<u32>(p.left, KEYS), right = ceil_div<u32>(p.right, KEYS);
    const int as_queries = min(earlier, left) + 1 + min(later, right),
              as_keys = min(earlier, right) + min(later, left);
    if (pair < as_queries) {
      query_tile = own, key_tile = own - min(earlier, left) + pair;
    } else {
      query_tile = own - min(earlier, right) + pair - as_queries, key_tile = own;
      query_tile += query_tile >= own;
    }
    visit.adds_to_queries = query_tile == own, visit.adds_to_keys = key_tile == own;
    visit.ends_queries = ++pair == as_queries;
    if (pair == as_queries + as_keys) pair = 0;
    return pair == 0;
  }
};
