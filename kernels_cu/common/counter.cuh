// A counter that blocks share, in scratch memory that nobody has cleared.
//
// Clearing it would cost a launch. Instead the count is added to a 64-bit tag, whose bits are NaN in float32
// and in both 16-bit formats. A word without the tag holds old data, and the first block to see it starts the
// count at zero. The last user removes the tag, so that no later call can mistake the word for a count in
// progress.
#include "common/base.cuh"

struct Counter {
  static constexpr u64 TAG = 0xFFB7FFD3FFA5FF91;
  u64* word;

  DEVICE u64 peek() const { return *static_cast<volatile u64*>(word); }

  // Each block calls this before its first increment, from the same thread. `seen` is what that thread got
  // from peek() at any earlier time. The count must stay under `limit` until this block has incremented it.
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
