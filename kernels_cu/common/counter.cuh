// A counter that blocks share, in scratch memory that nobody has cleared.
//
// Clearing would cost a launch. Instead a count is stored on top of a 64-bit tag, whose parts are NaN in
// float32 and both 16-bit formats. A word without the tag is leftovers, and the first block to see it starts
// it at zero. The last user removes the tag, so that no later call can mistake the word for a running count.
#include "common/base.cuh"

struct Counter {
  static constexpr u64 TAG = 0xFFB7FFD3FFA5FF91;
  u64* word;

  DEVICE u64 peek() const { return *static_cast<volatile u64*>(word); }

  // Each block calls this before it first counts, from the same thread, with what that thread saw at any
  // earlier time. Until it counts, the count is under `limit`.
  DEVICE void open(u64 seen, int limit) const {
    if (seen - TAG >= u64(limit)) atomicCAS(word, seen, TAG);
  }

  // Returns the count before.
  DEVICE int increment() const { return atomicAdd(word, 1) - TAG; }

  // The same, and what was written before each increment is visible after every later one.
  DEVICE int increment_in_order() const {
    u64 before;
    asm volatile("atom.acq_rel.gpu.global.add.u64 %0, [%1], 1;" : "=l"(before) : "l"(word) : "memory");
    return before - TAG;
  }

  DEVICE void close() const { *static_cast<volatile u64*>(word) = 0; }
};
