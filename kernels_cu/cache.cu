// Copies each sequence's new tokens to its last positions in the caches.
//
// Macros: PIECE, a type as wide as one access, and DEPTH. A token's heads are cut into slices of 32 * DEPTH
// pieces, and a warp copies one slice of K and of V for each of `share` tokens.
#include "attention/batch.cuh"

// Strides are in bytes, over (sequence, row, head, piece) and (page, slot, head, piece).
struct Copy {
  const char* source;
  char* cache;
  i64 source_strides[4], cache_strides[4];
  Divisor head_pieces;
  int pieces;  // of one token
};

struct AppendParams {
  Batch batch;  // its queries are the new tokens
  Copy copies[2];
  Divisor slices, rows;  // of a token, and of the source's first axis
  int tokens, share;
};

DEVICE i64 piece_offset(const Copy& copy, const i64 (&strides)[4], int outer, int inner, int piece) {
  const int head = copy.head_pieces.quotient(piece), rest = piece - head * copy.head_pieces.value;
  return outer * strides[0] + inner * strides[1] + head * strides[2] + rest * strides[3];
}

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
  const int part = p.slices.quotient(warp), slice = warp - part * p.slices.value;
  const int first_piece = slice * 32 * DEPTH + lane_id();
  RowOwners owners;
  await_prior_kernel();
  for (int token = part * p.share; token < min((part + 1) * p.share, p.tokens); token++) {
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
        if (piece < copy.pieces) held[c][i] = *reinterpret_cast<const PIECE*>(source);
      }
    }

    const Sequence sequence =
        p.batch.q_offsets ? owners.find(p.batch, row) : with_keys(p.batch, index, 0, p.batch.q_rows);
    int page, slot;
    if (!find_slot(p.batch, sequence, row, page, slot)) continue;
    UNROLL
    for (int c = 0; c < 2; c++) {
      const Copy& copy = p.copies[c];
      UNROLL
      for (int i = 0; i < DEPTH; i++) {
        const int piece = first_piece + 32 * i;
        char* destination = copy.cache + piece_offset(copy, copy.cache_strides, page, slot, piece);
        if (piece < copy.pieces) *reinterpret_cast<PIECE*>(destination) = held[c][i];
      }
    }
  }
}
