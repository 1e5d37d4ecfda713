// The description of an attention call that every kernel takes.
//
// The host defines these macros:
//   ELEMENT, STORED   the type of q and out; that of k and v, which is the same or float8
//   DIM, VALUE_DIM    the head dims of K and V, rounded up
//   PADDED            whether either was rounded up
//   TILE_ROWS, KEYS   the shape of a tile of scores
//   SOURCE            CONTIGUOUS, PAGED or SPARSE
//   VECTORS           whether every row of q, k, v and out is whole aligned chunks
//   SKIPS             whether there is a summary of the mask
//   SOFTCAP, PRESCALE, ALIBI, BIASED, BIAS (its type), MASK, DROPOUT: see rules.cuh
#include "attention/batch.cuh"
#include "attention/mask_summary.cuh"
#include "common/per_head.cuh"

using T = ELEMENT;
using Stored = STORED;
using Real = SumType<T>;
[[maybe_unused]] constexpr bool FLOAT8 = SAME<Stored, e4m3>;
enum { CONTIGUOUS, PAGED, SPARSE };
constexpr int SPARSE_BLOCK = 64;  // the rows that share a list, and the keys in one of its blocks

// A number in both precisions, so that neither kind of kernel has to convert it.
struct Number {
  double wide;
  float narrow;

  DEVICE operator Real() const { return SAME<Real, double> ? Real(wide) : narrow; }
};

struct Dropout {
  const u64* seed;
  i64 first_sequence, sequence_step;
  u32 threshold;  // the rate, times 2^32
};

struct SparseLists {
  Indices block_count, block_offset, column_count, column_index;
  int row_groups, max_blocks, max_columns;
};

// A tile's rows are `tokens` consecutive queries, each with `heads` heads that share a KV head, so that one
// read of K and V serves them all. A unit is such a set of heads.
struct Packing {
  Divisor heads, tokens, units_per_kv_head, units;
  int group;  // query heads per KV head
};

struct AttentionParams {
  Batch batch;
  Packing packing;
  Strided q, k, v, out, lse;  // (sequence or page, row, head, column)
  int dim, value_dim;
  int left, right;
  int min_queries, max_queries;               // sequences with fewer or more are left to another kernel
  Number cap_input, prescale;                 // multiply a product before the cap's tanh, and after it
  Number unit, log2_unit, inverse_log2_unit;  // of scores, as rules.cuh explains; the same times log2(e)
  Number value_scale;                         // makes up for dropout and for float8
  PerHead sinks, alibi_slopes, k_scales, v_scales;
  Dropout dropout;
  Strided bias, mask;  // (sequence, head, query, key)
  MaskSummary summary;
  SparseLists sparse;
  Strided lse_remainder;  // what rounding took from the lse, for the gradients of a call with a bias

  DEVICE int key_columns() const { return PADDED ? dim : DIM; }
  DEVICE int value_columns() const { return PADDED ? value_dim : VALUE_DIM; }
};
