// Where each sequence has its queries and keys. `Batch` in problem.py explains the fields.
#include "common/indices.cuh"

struct Batch {
  Indices q_offsets, kv_offsets, kv_lens, kv_starts, page_table;
  Divisor page_size;
  int count, q_rows, capacity, appended, right_aligned, pages;
};

struct Sequence {
  int index;  // in the batch; -1 for packed rows of no sequence
  int q_begin, q_len;
  int kv_begin, kv_len;  // key j is column kv_begin + j
  int bad;               // an index was out of range, so it has no keys and its output is NaN
};

DEVICE Sequence with_keys(const Batch& batch, int index, int q_begin, int q_len) {
  int begin = 0, end = batch.capacity;
  bool bad = false;
  if (batch.kv_offsets) {
    begin = batch.kv_offsets(index), end = batch.kv_offsets(index + 1);
    bad = begin < 0 || end < begin;
    if (batch.page_table && !bad) end -= begin, begin = 0;
  } else if (batch.kv_lens) {
    const int length = batch.kv_lens(index);
    bad = length < 0 || length > batch.capacity - batch.appended;
    if (batch.right_aligned) {
      begin = end - length;
    } else if (!bad) {
      end = length + batch.appended;
    }
  }
  if (batch.kv_starts) begin = batch.kv_starts(index);
  bad |= begin < 0 || end < begin || end > batch.capacity;
  return {index, q_begin, q_len, bad ? 0 : begin, bad ? 0 : end - begin, bad};
}

// Inclusive scan across a warp.
template <class Value, class Combine>
DEVICE Value warp_scan(Value value, Combine combine) {
  UNROLL
  for (int distance = 1; distance < 32; distance *= 2) {
    const Value lower = __shfl_up_sync(ALL_LANES, value, distance);
    if (lane_id() >= distance) value = combine(value, lower);
  }
  return value;
}

DEVICE Sequence from_lane(const Sequence& s, int lane) {
  auto get = [&](int value) { return __shfl_sync(ALL_LANES, value, lane); };
  return {get(s.index), get(s.q_begin), get(s.q_len), get(s.kv_begin), get(s.kv_len), get(s.bad)};
}

// Reads a batch with one warp, one sequence per lane. Packed rows before the first offset and after the last
// count as two more sequences, without keys. Whatever the offsets hold, each row is in exactly one sequence.
class SequenceScan {
  int first = 0, rows_taken = 0;

 public:
  static DEVICE int entries(const Batch& batch) { return batch.count + (batch.q_offsets ? 2 : 0); }
  DEVICE bool done(const Batch& batch) const { return first >= entries(batch); }

  // Guesses where a scan stands once it has read `count` entries. That is right if the offsets are in order.
  static DEVICE SequenceScan after(const Batch& batch, int count) {
    SequenceScan scan;
    scan.first = count;
    if (batch.q_offsets && count && !scan.done(batch)) scan.rows_taken = batch.q_offsets(count - 1);
    return scan;
  }
  DEVICE bool is_as_guessed(const Batch& batch) const {
    return done(batch) || rows_taken == after(batch, first).rows_taken;
  }

  // Before the first next(), passes over most of the packed sequences that end by `row`.
  DEVICE void skip_to_row(const Batch& batch, int row) { skip<16>(batch, row), skip<1>(batch, row); }

  // Lanes past the end get a sequence without queries.
  DEVICE Sequence next(const Batch& batch) {
    const int entry = first + lane_id();
    first += 32;
    if (!batch.q_offsets) return entry < batch.count ? with_keys(batch, entry, 0, batch.q_rows) : Sequence{};

    const int index = entry - 1;
    auto offset = [&](int i) { return i < 0 ? 0 : i > batch.count ? batch.q_rows : batch.q_offsets(i); };
    const int claimed_begin = offset(index), claimed_end = offset(index + 1);
    Sequence sequence = within(index, batch.count) ? with_keys(batch, index, 0, 0) : Sequence{-1};
    const int reach = within(claimed_end, batch.q_rows + 1) ? claimed_end : 0;
    const int end = warp_scan(max(reach, rows_taken), [](int a, int b) { return max(a, b); });
    const int previous_end = __shfl_up_sync(ALL_LANES, end, 1);
    sequence.q_begin = lane_id() ? previous_end : rows_taken;
    sequence.q_len = end - sequence.q_begin;
    rows_taken = __shfl_sync(ALL_LANES, end, 31);
    if (sequence.q_begin != claimed_begin || end != claimed_end) sequence.bad = true, sequence.kv_len = 0;
    return sequence;
  }

 private:
  template <int LOADS>
  DEVICE void skip(const Batch& batch, int row) {
    NO_UNROLL
    for (; first + 32 * LOADS <= batch.count; first += 32 * LOADS) {
      int reach = rows_taken;
      UNROLL
      for (int i = 0; i < LOADS; i++) {
        const int end = batch.q_offsets(first + 32 * i + lane_id());
        reach = within(end, batch.q_rows + 1) ? max(reach, end) : reach;
      }
      reach = warp_max(reach);
      if (reach > row) return;
      rows_taken = reach;
    }
  }
};

// Numbers the work of a batch, with one warp: each sequence gets `size(sequence)` consecutive indices.
template <class Index>
class BatchCursor {
  SequenceScan scan;
  Sequence own;
  Index own_begin = 0, own_end = 0;

 public:
  Index passed = 0;  // the indices of the sequences read so far

  // Goes on from `later`, before which there are `indices`.
  DEVICE void skip_to(SequenceScan later, Index indices) { scan = later, passed = indices; }

  template <class Size>
  DEVICE bool read_more(const Batch& batch, Size size) {
    if (scan.done(batch)) return false;
    own = scan.next(batch);
    const Index own_size = size(own);
    own_end = passed + warp_scan(own_size, [](Index a, Index b) { return a + b; });
    own_begin = own_end - own_size;
    passed = __shfl_sync(ALL_LANES, own_end, 31);
    return true;
  }

  // Valid after the first read_more(). With offsets, lane 0 has the rows before the first sequence.
  DEVICE Index size_of_first(const Batch& batch) const {
    return __shfl_sync(ALL_LANES, own_end - own_begin, bool(batch.q_offsets));
  }

  // Finds the sequence that has `index`, and its first index. `index` must not fall from call to call.
  template <class Size>
  DEVICE bool seek(const Batch& batch, Size size, Index index, Sequence& sequence, Index& begin) {
    while (index >= passed) {
      if (!read_more(batch, size)) return false;
    }
    const int lane = __ffs(__ballot_sync(ALL_LANES, index < own_end)) - 1;
    sequence = from_lane(own, lane);
    begin = __shfl_sync(ALL_LANES, own_begin, lane);
    return true;
  }
};
