// Copies each sequence's new tokens to its last positions in the caches.
//
// Macros: PIECE, a type as wide as one load; DEPTH; and ENCODED, the tokens' type if they are rounded to
// float8 on the way. A token's heads are cut into slices of 32 * DEPTH pieces, and a warp copies one slice of
// K and of V for each of `tokens_per_warp` tokens.
#include "common/batch.cuh"
#include "common/float8.cuh"
#include "common/per_head.cuh"

// Strides are in bytes, over (sequence, row, head, piece) and (page, slot, head, piece).
struct Copy {
  const char* source;
  char* cache;
  i64 source_strides[4], cache_strides[4];
  Divisor head_pieces;
  int pieces;  // of one token
  float scale;
  PerHead scales;  // in place of `scale`
};

struct AppendParams {
  Batch batch;           // its queries are the new tokens
  Copy copies[2];        // the second may have no pieces
  Divisor slices, rows;  // of a token, and of the source's first axis
  int tokens, tokens_per_warp;
};

DEVICE i64 piece_offset(const Copy& copy, const i64 (&strides)[4], int outer, int inner, int piece) {
  const int head = copy.head_pieces.quotient(piece), rest = piece - head * copy.head_pieces.value;
  return outer * strides[0] + inner * strides[1] + head * strides[2] + rest * strides[3];
}

#ifdef ENCODED
constexpr int WIDTH = sizeof(PIECE) / sizeof(ENCODED);

// Correctly rounded, subnormals included, so that the bytes are NumPy's.
DEVICE float divide(float value, float scale) {
  asm("div.rn.f32 %0, %0, %1;" : "+f"(value) : "f"(scale));
  return value;
}

DEVICE auto to_cache(PIECE piece, float scale) {
  ENCODED values[WIDTH];
  memcpy(values, &piece, sizeof(piece));
  Choose<WIDTH == 8, u64, Choose<WIDTH == 4, u32, Choose<WIDTH == 2, u16, u8>>> bytes = 0;
  UNROLL
  for (int i = 0; i < WIDTH; i += 2) {
    const float high = WIDTH > 1 ? divide(widen(values[(i + 1) % WIDTH]), scale) : 0;
    bytes |= u64(e4m3_pair(divide(widen(values[i]), scale), high)) << 8 * i;
  }
  return bytes;
}
#else
DEVICE PIECE to_cache(PIECE piece, float) { return piece; }
#endif

// Finds the sequences of packed rows, which must come in rising order.
class RowOwners {
  SequenceScan scan;
  Sequence mine = {};

 public:
  DEVICE Sequence find(const Batch& batch, int row) {
    u32 owner;
    while (!(owner = __ballot_sync(ALL_LANES, within(row - mine.q_begin, mine.q_len))))
      mine = scan.next(batch);
    return from_lane(mine, __ffs(owner) - 1);
  }
};

// The page and slot of a new token. False if its write is dropped.
DEVICE bool find_slot(const Batch& batch, const Sequence& sequence, int row, int& page, int& slot) {
  const int first_new = sequence.kv_begin + sequence.kv_len - sequence.q_len;
  if (sequence.bad || first_new < 0) return false;
  page = sequence.index;
  slot = first_new + (row - sequence.q_begin);
  if (!batch.page_table) return true;
  const int entry = batch.page_size.quotient(slot);
  slot -= entry * batch.page_size.value;
  page = batch.page_table(sequence.index, entry);
  return within(page, batch.pages);
}

extern "C" __global__ void append(const __grid_constant__ AppendParams p) {
  const int warp = blockIdx.x * (blockDim.x / 32) + warp_id();
  const int token_run = p.slices.quotient(warp), slice = warp - token_run * p.slices.value;
  const int first_piece = slice * 32 * DEPTH + lane_id();
  RowOwners owners;
  await_prior_kernel();

  // In an MLA (latent) cache V lies in the first columns of K, which are then left to V.
  const int overlap = p.copies[0].cache == p.copies[1].cache ? p.copies[1].head_pieces.value : 0;
  bool copied[2][DEPTH];
  UNROLL
  for (int c = 0; c < 2; c++) {
    const Copy& copy = p.copies[c];
    UNROLL
    for (int i = 0; i < DEPTH; i++) {
      const int piece = first_piece + 32 * i, head = copy.head_pieces.quotient(piece);
      copied[c][i] = piece < copy.pieces && (c || piece - head * copy.head_pieces.value >= overlap);
    }
  }

  for (int token = token_run * p.tokens_per_warp; token < min((token_run + 1) * p.tokens_per_warp, p.tokens);
       token++) {
    const int index = p.rows.quotient(token), row = token - index * p.rows.value;

    // These loads are in flight while the length and the page are looked up.
    PIECE held[2][DEPTH] = {};
    UNROLL
    for (int c = 0; c < 2; c++) {
      const Copy& copy = p.copies[c];
      UNROLL
      for (int i = 0; i < DEPTH; i++) {
        const int piece = first_piece + 32 * i;
        const char* source = copy.source + piece_offset(copy, copy.source_strides, index, row, piece);
        if (copied[c][i]) held[c][i] = *reinterpret_cast<const PIECE*>(source);
      }
    }

    const Sequence sequence =
        p.batch.q_offsets ? owners.find(p.batch, row) : with_keys(p.batch, index, 0, p.batch.q_rows);
    float scales[2][DEPTH];
    UNROLL
    for (int i = 0; i < 2 * DEPTH; i++) {
      const Copy& copy = p.copies[i / DEPTH];
      const bool listed = copied[i / DEPTH][i % DEPTH] && copy.scales && sequence.index >= 0;
      const int head = copy.head_pieces.quotient(first_piece + 32 * (i % DEPTH));
      scales[i / DEPTH][i % DEPTH] = listed ? copy.scales(sequence.index, head) : copy.scale;
    }
    int page, slot;
    if (!find_slot(p.batch, sequence, row, page, slot)) continue;
    UNROLL
    for (int c = 0; c < 2; c++) {
      const Copy& copy = p.copies[c];
      UNROLL
      for (int i = 0; i < DEPTH; i++) {
        const int piece = first_piece + 32 * i;
        char* destination = copy.cache + piece_offset(copy, copy.cache_strides, page, slot, piece);
        using Stored = decltype(to_cache(PIECE{}, 0));
        if (copied[c][i]) *reinterpret_cast<Stored*>(destination) = to_cache(held[c][i], scales[c][i]);
      }
    }
  }
}
