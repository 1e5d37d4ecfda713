// What the kernels that build sparse indexes share. pattern.py has the host's side.
#include "common/batch.cuh"

[[maybe_unused]] constexpr int BLOCK = 64;            // queries to a list, and keys to a block
[[maybe_unused]] constexpr int NO_LINE = 0x7fffffff;  // pads a list of lines, and ends a BlockIterator

// A sequence whose offsets or lengths are out of range has neither queries nor keys.
DEVICE Sequence locate(const Batch& batch, int index) {
  const int begin = batch.q_offsets ? batch.q_offsets(index) : 0;
  const int end = batch.q_offsets ? batch.q_offsets(index + 1) : batch.q_rows;
  if (begin < 0 || end <= begin || end > batch.q_rows) return {};
  const Sequence sequence = with_keys(batch, index, begin, end - begin);
  return sequence.bad ? Sequence{} : sequence;
}

// How many lanes before this one are in the ballot.
DEVICE int lanes_before(u32 ballot) { return __popc(ballot & ((1u << lane_id()) - 1)); }
