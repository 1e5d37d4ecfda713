// Copies by the tensor memory accelerator (TMA), from arrays with the axes (outer, row, head, column).
#include "common/strided.cuh"
#include "sm90/pipeline.cuh"

struct alignas(64) TensorMap {
  char opaque[128];
};

DEVICE void prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Makes freshly initialised barriers visible to TMA.
DEVICE void publish_barriers() { asm volatile("fence.proxy.async;" ::: "memory"); }

// The same for this thread's stores to shared memory, which wgmma then sees too.
DEVICE void publish_stores() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// The same for its cp.async copies, which go through the generic proxy as stores do. It waits for them.
DEVICE void publish_copies() { await_copies(), publish_stores(); }

// Starts adding floats in shared memory to those in global memory, atomically. One thread calls these.
DEVICE void start_adding(float* to, const float* from, int count) {
  asm volatile(
      "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;"
      "cp.async.bulk.commit_group;" ::"l"(to),
      "r"(shared_address(from)), "r"(4 * count)
      : "memory");
}
DEVICE void await_addends_read() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }
DEVICE void await_additions() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

// Orders this thread's accesses to global memory with those of TMA.
DEVICE void fence_global_copies() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

// True in one lane, in a way that tells the compiler so.
DEVICE bool elected() {
  int is_first;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }" : "=r"(is_first));
  return is_first;
}

struct BoxCorner {
  int outer, row, head;
};

// A tensor map has length 1 on an axis that is broadcast.
DEVICE BoxCorner corner_in(const Strided& array, int outer, int row, int head) {
  return {array.strides[0] ? outer : 0, row, array.strides[2] ? head : 0};
}

// Copies the map's box into every panel of `tile`, from `first_row` on. TO_PAIR multicasts it to both blocks
// of a cluster.
template <bool TO_PAIR = false, class AnyTile>
DEVICE void copy_box(AnyTile& tile, int first_row, const TensorMap& map, BoxCorner corner, Barrier& filled) {
#define COPY(MULTICAST, BLOCKS)                                                                            \
  asm volatile(                                                                                            \
      WITH_POLICY("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes" MULTICAST, \
                  " [%0], [%1, {%2, %3, %4, %5}], [%6]" BLOCKS)::"r"(tile.address(first_row, panel)),      \
      "l"(&map), "r"(panel * PANEL), "r"(corner.head), "r"(corner.row), "r"(corner.outer),                 \
      "r"(filled.address()), "h"(u16(0b11))                                                                \
      : "memory")
  UNROLL
  for (int panel = 0; panel < AnyTile::PANELS; panel++) {
    if constexpr (TO_PAIR) COPY(".multicast::cluster", ", %7");
    if constexpr (!TO_PAIR) COPY("", "");
  }
#undef COPY
}

// Copies whole chunks of 16 bytes, with no map. One thread calls it.
DEVICE void copy_bytes(void* to, const void* from, int bytes, Barrier& filled) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
          shared_address(to)),
      "l"(__cvta_generic_to_global(from)), "r"(bytes), "r"(filled.address())
      : "memory");
}

// Brings a box into L2, so that copying it later takes less time.
template <class AnyTile>
DEVICE void prefetch_box(const TensorMap& map, BoxCorner corner) {
  UNROLL
  for (int panel = 0; panel < AnyTile::PANELS; panel++) {
    asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map),
                 "r"(panel * PANEL), "r"(corner.head), "r"(corner.row), "r"(corner.outer)
                 : "memory");
  }
}
