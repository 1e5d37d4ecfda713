// What the CUDA form of a score or mask function takes. cuda/attention/functions.py generates that form.
#include "common/base.cuh"

// The arrays and the numbers that the functions read, in places that the generated code knows.
struct Captured {
  char* addresses[48];  // a number's bits stand in the place of an address
  i64 strides[32];      // in bytes
  int lengths[32];
};

// A query and a key.
struct Pair {
  int sequence, head;  // the sequence counts along this launch's batch
  int query;           // counts from its sequence's first
  int position, key;   // the functions' q_idx and kv_idx
};

// What a mask function says of a pair. It is bad if the function used an index that is out of range.
struct Visibility {
  bool visible, bad;
};
