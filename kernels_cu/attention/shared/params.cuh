// The description of an attention call that every kernel takes.
//
// The host defines these macros:
//   ELEMENT, STORED   the type of out and q; that of k and v, which is the same or float8
//   EIGHT_BITS        whether q is STORED instead. That may then be i8, for what quantise.cu makes.
//   SCALED            whether k and v have scales: they are float8, or 16-bit copies of it
//   DIM, VALUE_DIM    the head dims of K and V, rounded up
//   PADDED            whether either was rounded up
//   TILE_ROWS, KEYS   the shape of a tile of scores
//   SOURCE            CONTIGUOUS, PAGED or SPARSE
//   VECTORS           whether every row of q, k, v and out is whole aligned pieces
//   PIECE_BYTES       of such a piece: 16, or 8 in the short kernels and Hopper's
//   TILE_MAP          whether the kernel reads a tile map
//   SOFTCAP, PRESCALE, BIASED, BIAS (its type), SCORE_MOD, MASK, KEY_MASK, MASK_MOD: see rules.cuh
//   MOD_FUNCTIONS, DISTANCE_TERM, MASK_MOD_READS: likewise
//   CHUNK_TILES       see key_chunks.cuh
//   DROPOUT
#include "common/batch.cuh"
#include "attention/mods/captured.cuh"
#include "attention/shared/tile_map.cuh"
#include "common/per_head.cuh"
#include "common/scalar.cuh"
#include "common/strided.cuh"

using T = ELEMENT;
using Stored = STORED;
[[maybe_unused]] constexpr bool FLOAT8 = SAME<Stored, e4m3>, QUANTISED = SAME<Stored, i8>;
enum { CONTIGUOUS, PAGED, SPARSE };
constexpr int SPARSE_BLOCK = 64;  // the rows that share a list, and the keys in one of its blocks

struct Dropout {
  const u64* seeds;  // by the number of a sequence in the whole call
  i64 seed_stride;
  u32 first_head;
  u32 threshold;  // the rate, times 2^32
};

struct SparseLists {
  Indices block_count, block_offset, column_count, column_index;
  int row_groups, max_blocks, max_columns;
};

// GQA packing: a tile's rows are `tokens` consecutive queries, each with `heads` query heads that share a KV
// head, so that one read of K and V serves them all. Such a set of heads is called a pack.
struct Packing {
  Divisor heads, tokens, packs_per_kv_head, packs;
  int group;  // query heads per KV head (GQA)
};

struct AttentionParams {
  Batch batch;
  Packing packing;
  Strided q, k, v, out, lse;  // (sequence or page, row, head, column)
  int dim, value_dim;
  int left, right;               // the window: how many keys a query sees on each side of its position
  int min_queries, max_queries;  // sequences with fewer or more are left to another kernel
  Scalar cap_input, prescale;    // the factors before and after the soft cap's tanh
  Scalar softmax_scale, softmax_scale_log2, inverse_scale_log2;  // see rules.cuh; log2: times log2(e)
  Scalar value_scale;                                            // makes up for dropout and for float8
  PerHead sinks, q_scales, k_scales, v_scales;
  Dropout dropout;
  Strided bias, mask;  // (sequence, head, query, key)
  TileMap tile_map;
  SparseLists sparse;
  Strided lse_remainder;  // the lse's rounding error, for the gradients of a call whose scores may be huge
  i64 first_sequence, sequence_step;  // from a sequence's index in this launch to that in the whole call
  void* folded;                       // scratch for key_chunks.cuh
  Captured captured;

  // What products with float8 keys are multiplied by.
  DEVICE Real product_scale(int sequence, int kv_head) const {
    auto one = [&](const PerHead& scales) {
      return scales && sequence >= 0 ? scales.at<Real>(sequence, kv_head) : 1;
    };
    return one(q_scales) * one(k_scales);
  }
  DEVICE int key_columns() const { return PADDED ? dim : DIM; }
  DEVICE int value_columns() const { return PADDED ? value_dim : VALUE_DIM; }
};
