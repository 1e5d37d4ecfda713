// The description of an attention call that every kernel takes.
//
// The host defines these macros:
//   ELEMENT           the type of q, k, v and out
//   DIM, VALUE_DIM    the head dims of K and V, rounded up
//   PADDED            whether either was rounded up
//   TILE_ROWS, KEYS   the shape of a tile of scores
//   SOURCE            CONTIGUOUS, PAGED or SPARSE
//   VECTORS           whether every row of q, k, v and out is whole aligned chunks
//   SOFTCAP, PRESCALE, ALIBI, BIAS (its type, or void), MASK: see score.cuh
#include "attention/batch.cuh"
#include "common/numeric.cuh"

using T = ELEMENT;
enum { CONTIGUOUS, PAGED, SPARSE };
constexpr int SPARSE_BLOCK = 64;  // the rows that share a list, and the keys in one of its blocks

struct Strided {
  void* data;
  i64 strides[4];

  DEVICE explicit operator bool() const { return data; }

  template <class Item>
  DEVICE Item* at(int a, int b, int c) const {
    return static_cast<Item*>(data) + (a * strides[0] + b * strides[1] + c * strides[2]);
  }
};

// A few numbers per head, whose type is not worth a kernel variant.
struct PerHead {
  const void* data;
  i64 strides[2];
  int type;  // float16, bfloat16, float32, float64

  DEVICE explicit operator bool() const { return data; }

  DEVICE float operator()(int sequence, int head) const {
    const i64 i = sequence * strides[0] + head * strides[1];
    if (type == 0) return widen(static_cast<const f16*>(data)[i]);
    if (type == 1) return widen(static_cast<const bf16*>(data)[i]);
    return type == 2 ? static_cast<const float*>(data)[i] : static_cast<const double*>(data)[i];
  }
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
  int min_queries, max_queries;              // sequences with fewer or more are left to another kernel
  float cap_input, prescale;                 // multiply a product before the cap's tanh, and after it
  float unit, log2_unit, inverse_log2_unit;  // of scores, as score.cuh explains; the same times log2(e)
  PerHead sinks, alibi_slopes;
  Strided bias, mask;  // (sequence, head, query, key)
  SparseLists sparse;

  DEVICE int key_columns() const { return PADDED ? dim : DIM; }
  DEVICE int value_columns() const { return PADDED ? value_dim : VALUE_DIM; }
};
