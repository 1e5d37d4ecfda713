// A sum of floats that does not depend on their order, because it is kept exactly (a superaccumulator).
//
// The sum is one long fixed-point number. Each limb stands for 32 of its bits, and has 32 more for carries.
#include "common/numeric.cuh"

template <class Real>
struct ExactSum {
  static constexpr int MANTISSA = SAME<Real, double> ? 53 : 24, EXPONENTS = SAME<Real, double> ? 2048 : 256;
  static constexpr int PIECES = ceil_div(MANTISSA + 31, 32), LIMBS = EXPONENTS / 32 + PIECES - 1;
  static constexpr int LOWEST_BIT = 2 - EXPONENTS / 2 - MANTISSA;  // as a power of two
  u64 limbs[LIMBS];
  u64 not_finite;  // counts such terms

  DEVICE void add(Real x) {
    if (!(fabs(x) < INF)) return void(atomicAdd(&not_finite, 1));
    const int exponent = SAME<Real, double> ? __double2hiint(x) >> 20 & 2047 : __float_as_int(x) >> 23 & 255;
    const int first = exponent / 32;
    double rest = ldexp(double(x), -LOWEST_BIT - 32 * first);  // a whole number
    UNROLL
    for (int i = PIECES - 1; i >= 0; i--) {
      const double unit = i == 2 ? 0x1p64 : i == 1 ? 0x1p32 : 1, piece = trunc(rest * (1 / unit));
      atomicAdd(&limbs[first + i], u64(i64(piece)));
      rest -= piece * unit;
    }
  }
};
