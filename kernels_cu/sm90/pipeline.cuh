// Pipelines of mbarriers, which hand items in shared memory from a producer warp to consumer warps.
#include "common/shared.cuh"

DEVICE void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// Only a warp's first lane arrives on a barrier, after a __syncwarp(). Racecheck cannot see that this orders
// the other lanes too, so under that tool all lanes arrive.
#ifndef ARRIVING_LANES
#define ARRIVING_LANES 1
#endif

class Barrier {
  u64 state;

 public:
  DEVICE u32 address() const { return shared_address(&state); }

  DEVICE void init(int warps) {
    const int arrivals = warps * ARRIVING_LANES;
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  DEVICE void arrive(int times = 1, bool condition = true) {
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %2, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0], %1; }" ::"r"(
            address()),
        "r"(times), "r"(int(condition && lane_id() < ARRIVING_LANES))
        : "memory");
  }

  // For a branch that only the first lane takes.
  DEVICE void arrive_alone() { arrive(ARRIVING_LANES); }

  // Arrives here and on the same barrier of the other block in a cluster of two.
  DEVICE void arrive_in_pair() {
    UNROLL
    for (int i = 0; i < (ARRIVING_LANES > 1 ? 2 : 1); i++) {
      asm volatile(
          "{ .reg .pred p; .reg .b32 block, there; setp.lt.u32 p, %1, 2; and.b32 block, %1, 1;"
          "  mapa.shared::cluster.u32 there, %0, block;"
          "  @p mbarrier.arrive.shared::cluster.b64 _, [there]; }" ::"r"(address()),
          "r"(ARRIVING_LANES > 1 ? i : lane_id())
          : "memory");
    }
  }

  // Arrives, and holds the phase open until TMA has delivered `bytes`.
  DEVICE void arrive_expecting(int bytes) {
    if (lane_id() == 0) {
      asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes)
                   : "memory");
    } else if (ARRIVING_LANES > 1) {
      arrive();
    }
  }

  // The same without arriving, for one thread.
  DEVICE void expect(int bytes) {
    asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
  }

  // Arrives, and holds the phase open until the warp's cp.async copies have landed.
  DEVICE void arrive_after_copies() {
#ifdef SYNCCHECK  // that tool mistakes the instruction below for an arrival, and stops
    await_copies();
#else
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
#endif
    __syncwarp();
    arrive();
  }

  // Whether wait() would return at once.
  DEVICE bool has_passed(u32 parity) {
    int passed;
    asm volatile(
        "{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; }"
        : "=r"(passed)
        : "r"(address()), "r"(parity)
        : "memory");
    return passed;
  }

  DEVICE void wait(u32 parity) {
    asm volatile(
        "{ .reg .pred done; RETRY: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
        "  @!done bra RETRY; }" ::"r"(address()),
        "r"(parity)
        : "memory");
  }
};

// The full and empty barriers of a circular buffer of SIZE stages.
template <int SIZE>
struct PipelineBarriers {
  Barrier filled[SIZE], emptied[SIZE];

  DEVICE void init(int consuming_warps, int producing_warps = 1) {
    UNROLL
    for (int i = 0; i < SIZE; i++) filled[i].init(producing_warps), emptied[i].init(consuming_warps);
  }
};

// One warp's position in such a buffer.
template <class Item, int SIZE>
class Pipeline {
  Item (&items)[SIZE];
  PipelineBarriers<SIZE>& barriers;
  u32 slot = 0, phase = 0;

 public:
  DEVICE Pipeline(Item (&items)[SIZE], PipelineBarriers<SIZE>& barriers) : items(items), barriers(barriers) {}

  DEVICE int index() const { return slot; }
  DEVICE u32 parity() const { return phase; }

  DEVICE void advance(int steps = 1) {
    slot += steps;
    phase ^= slot >= SIZE;
    slot = SIZE & (SIZE - 1) ? (slot >= SIZE ? slot - SIZE : slot) : slot % SIZE;
  }

  // The producer acquires an item, fills it, arrives on filled() and advances.
  DEVICE Item& acquire() {
    barriers.emptied[slot].wait(phase ^ 1);
    return items[slot];
  }
  DEVICE Item& acquired() { return items[slot]; }
  DEVICE Barrier& filled() { return barriers.filled[slot]; }

  // A consumer waits for an item and then releases it. It may arrive also for consumers that skip the item.
  DEVICE const Item& wait() {
    barriers.filled[slot].wait(phase);
    return items[slot];
  }
  DEVICE void release(int arrivals = 1) {
    emptied().arrive(arrivals);
    advance();
  }
  DEVICE Barrier& emptied() { return barriers.emptied[slot]; }

  // The item that is held, and the one after it.
  DEVICE const Item& current() const { return items[slot]; }
  DEVICE const Item& wait_for_next() const {
    Pipeline ahead = *this;
    ahead.advance();
    return ahead.wait();
  }
};

// Ping-pong scheduling: COUNT consumer warpgroups issue their products in rotation, so that one feeds the
// tensor cores while the others work on their softmax.
template <int COUNT>
class PingPongBarrier {
  int own;

 public:
  DEVICE explicit PingPongBarrier(int own) : own(own) {
    if (own == COUNT - 1) signal_next();
  }
  DEVICE void wait() const { asm volatile("bar.sync %0, 256;" ::"r"(1 + own) : "memory"); }
  DEVICE void signal_next() const {
    asm volatile("bar.arrive %0, 256;" ::"r"(own == COUNT - 1 ? 1 : 2 + own) : "memory");
  }
};

// A vote of one consumer warpgroup, on a named barrier after those of PingPongBarrier.
DEVICE bool any_in_consumer(bool own, int consumer) {
  int any;
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; bar.red.or.pred p, %2, 128, p; selp.b32 %0, 1, 0, p; }"
               : "=r"(any)
               : "r"(int(own)), "r"(4 + consumer)
               : "memory");
  return __any_sync(ALL_LANES, any);
}
