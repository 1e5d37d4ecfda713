// A number in both precisions, so that no kernel has to convert it: from double that is slow.
#include "common/numeric.cuh"

using Real = SumType<ELEMENT>;

struct Scalar {
  double as_double;
  float as_float;

  DEVICE operator Real() const { return SAME<Real, double> ? Real(as_double) : as_float; }
};
