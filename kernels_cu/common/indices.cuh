// Index arrays, read as the type and with the strides that they have.
#include "common/base.cuh"

// An entry that may still be on its way from memory: nothing waits for it before value() does.
struct PendingIndex {
  int low = 0, high = 0;

  // Negative if the entry is, or if no int holds it.
  DEVICE int value() const { return high ? -1 : low; }
};

struct Indices {
  const void* data;  // null if the argument was not given
  i64 strides[4];
  int wide;  // int64, not int32

  DEVICE explicit operator bool() const { return data; }

  DEVICE i64 offset(i64 a, i64 b = 0, i64 c = 0, i64 d = 0) const {
    return a * strides[0] + b * strides[1] + c * strides[2] + d * strides[3];
  }

  DEVICE i64 wide_at(i64 offset) const {
    return wide ? static_cast<const i64*>(data)[offset] : static_cast<const int*>(data)[offset];
  }

  // A value that no int holds becomes -1, so that it fails a range check and cannot wrap into range.
  DEVICE int at(i64 offset) const {
    const i64 value = wide_at(offset);
    return value == int(value) ? value : -1;
  }

  DEVICE PendingIndex request(i64 offset) const {
    const int* words = static_cast<const int*>(data) + (offset << wide);
    return {words[0], wide ? words[1] : 0};
  }

  // Into L1. It does nothing to an array in shared memory.
  DEVICE void prefetch(i64 a) const {
    asm volatile("prefetch.L1 [%0];" ::"l"(static_cast<const int*>(data) + (offset(a) << wide)));
  }

  DEVICE int operator()(i64 a, i64 b = 0, i64 c = 0, i64 d = 0) const { return at(offset(a, b, c, d)); }
};

// Whether 0 <= index < count.
DEVICE bool within(int index, int count) { return u32(index) < u32(count); }
