// The description of a backward pass that all its kernels take. The macros are those of the forward pass.
//
// prepare_rows (passes.cu) fills the scratch. A main kernel then takes one tile of keys at a time, writes its
// dK and dV, and adds its share of dQ to the sums, which finish_rows scales and rounds.
#include "attention/params.cuh"
#include "backward/fixed_sums.cuh"

// How the key tiles are dealt out: see walk.cuh.
struct Walk {
  int* counter;  // without one, blocks take tiles in rotation
  Divisor group;
  int kv_heads;
  int parts;       // a power of two
  int abreast;     // the units whose tiles are dealt in alternation
  int last_tiles;  // those that are dealt longest first; none unless later keys meet fewer queries
};

struct BackwardParams {
  AttentionParams attention;
  Strided d_out, d_k, d_v;  // d_k and d_v have `walk.parts` heads for each KV head, unless keys are sparse
  Strided d_bias;
  RowScratch rows;
  Walk walk;
  Number scale;
  FixedSums fixed;
};
