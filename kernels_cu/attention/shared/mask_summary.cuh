// Which tiles of keys a mask shows to each 16 queries: 1,024 bits, each for 2^shift tiles.
#include "common/strided.cuh"

[[maybe_unused]] constexpr int SUMMARY_ROWS = 16, SUMMARY_WORDS = 32;

struct MaskSummary {
  Strided words;  // (sequence, head, group of queries, word), broadcast as the mask is
  int shift;
};
