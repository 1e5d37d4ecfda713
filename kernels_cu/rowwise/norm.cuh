// What the two passes of RMS normalisation share.
//
// Macros: ELEMENT, WEIGHT and RESIDUAL, the types of x, the weights and the residual; HAS_RESIDUAL;
// HAS_OFFSET; WIDTH, the elements in a vector; VECTORS per thread.
#include "rowwise/rows.cuh"

using T = ELEMENT;
using Real = SumType<T>;
using Weights = Vector<WEIGHT, WIDTH>;

DEVICE Real gain(WEIGHT weight, double offset) {
  return HAS_OFFSET ? Real(widen(weight)) + Real(offset) : Real(widen(weight));
}
