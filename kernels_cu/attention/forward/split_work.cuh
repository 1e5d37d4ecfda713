// What a kernel leaves for merge_splits.cu: partial states that are too large for one block to merge in time.
#include "attention/forward/partial_states.cuh"

struct alignas(256) SplitWork {
  Work work;
  Split split;
};
static_assert(sizeof(SplitWork) == 256);

struct SplitStates {
  void* works;   // SplitWork[blocks][works_per_block], each of which must have `split.splits` set
  void* states;  // StateRow[slots][rows]
  int works_per_block, rows;

  DEVICE SplitWork& work(int block, int n) const {
    return static_cast<SplitWork*>(works)[block * works_per_block + n];
  }
  DEVICE StateRow* state(int slot) const { return static_cast<StateRow*>(states) + slot * rows; }
};
