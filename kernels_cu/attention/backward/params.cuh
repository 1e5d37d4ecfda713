// The description of a backward pass that all its kernels take. The macros are those of the forward pass,
// and:
//   REMAINDER                              whether there is an lse_remainder
//   LISTED_BLOCKS                          whether the blocks of a sparse index are taken a key tile at a
//   time LEARNED_TABLES, GRADIENT_READS_SCORE   see tables.cuh and scores.cuh
//
// prepare_rows (passes.cu) fills the scratch. A main kernel then takes one tile of keys at a time, writes its
// dK and dV, and adds its contribution to the dQ accumulator, which finish_rows scales and rounds.
#include "attention/shared/params.cuh"
#include "attention/backward/fixed_sums.cuh"

// How the key tiles are assigned to blocks: see tile_scheduler.cuh.
struct KeySchedule {
  int* counter;   // the next tile to fetch; if null, blocks take tiles round-robin
  Divisor group;  // query heads per KV head (GQA)
  int kv_heads;
  int splits;       // of each key tile's steps; a power of two
  int alternating;  // how many head splits have their tiles scheduled in alternation
  int tail_tiles;   // the last tiles, scheduled longest first; 0 unless later keys meet fewer queries
  int first_tiles;  // how many of the last head splits have their first tile scheduled early
};

struct BackwardParams {
  AttentionParams attention;
  Strided d_out, d_k, d_v;  // d_k and d_v have `schedule.splits` heads per KV head, unless keys are sparse
  Strided d_bias;           // for the kernels that sum it themselves
  i64 d_bias_slice;         // in bias_sm80.cu, the stride from one slice's copy of it to the next
  int d_bias_slices;
  Strided listed_keys;  // (sequence, KV head, row of k): a byte that says whether any query sees that key
  RowScratch rows;
  KeySchedule schedule;
  Scalar scale;
  FixedSums fixed;
};
