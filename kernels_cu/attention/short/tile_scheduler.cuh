// How the kernels for short sequences share out a batch.
//
// The blocks form a grid. A block's column is a head, or a split of one, and its slice is a part of the
// batch. Since a block keeps its head, it meets the same entries of a shared bias in every sequence.
//
// Where the batch is PACKED, the host does not know the lengths. A slice is then a run of rows, and has the
// tiles that start in it, so that a long sequence is shared among many blocks.
#include "attention/shared/params.cuh"

struct ShortSchedule {
  Divisor columns, splits;  // the latter for each head
  int slices, slice_rows;
  Divisor bias_period, mask_period;  // the sequences after which these repeat
};

class SequenceWalk {
  SequenceScan scan;
  Sequence scanned;  // one in each lane
  int lane = 32;

 public:
  int slice, head, split;
  Sequence sequence = {};
  int tile = 0;  // of a packed sequence's rows

  // After await_prior_kernel(). Whole warps call this and next().
  DEVICE SequenceWalk(const Batch& batch, const ShortSchedule& schedule) {
    slice = schedule.columns.quotient(blockIdx.x);
    const int column = blockIdx.x - slice * schedule.columns.value;
    head = schedule.splits.quotient(column), split = column - head * schedule.splits.value;
    sequence.index = slice - schedule.slices;
    if (PACKED) scan.skip_to_row(batch, slice * schedule.slice_rows);
  }

  DEVICE bool next(const Batch& batch, const ShortSchedule& schedule) {
    if (!PACKED) {
      const int index = sequence.index + schedule.slices;
      if (index >= batch.count) return false;
      return sequence = with_keys(batch, index, 0, batch.q_rows), true;
    }
    const int begin = slice * schedule.slice_rows, end = min(begin + schedule.slice_rows, batch.q_rows);
    for (tile++; tile * TILE_ROWS >= sequence.q_len;) {
      if (lane == 32) {
        if (scan.done(batch)) return false;
        scanned = scan.next(batch), lane = 0;
      }
      sequence = from_lane(scanned, lane++);
      if (sequence.q_begin >= end) return false;
      tile = ceil_div<u32>(max(begin - sequence.q_begin, 0), TILE_ROWS);
    }
    return sequence.q_begin + tile * TILE_ROWS < end;
  }
};
