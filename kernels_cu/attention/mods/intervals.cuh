// Interval arithmetic, which bounds a mask function over a whole tile at the cost of one evaluation.
#include "attention/mods/operations.cuh"
#include "common/reduce.cuh"

// Bounds on a value of any type, where false is 0 and true is 1. With infinite bounds it may be NaN too.
struct Interval {
  double low, high;

  DEVICE bool is_point() const { return low == high; }
  DEVICE bool is_known() const { return high - low < INF; }
  DEVICE bool holds(double x) const { return low <= x && x <= high; }
};

template <class Type>
DEVICE Interval any_value() {
  if (SAME<Type, bool>) return {0, 1};
  return SAME<Type, int> ? Interval{-0x1p31, 0x1p31 - 1} : Interval{-INF, INF};
}

// Bounds on what a Type makes of exact results: a float rounds them, and an integer may overflow. A double
// does not hold every 64-bit integer, so large ones count as overflows.
template <class Type>
DEVICE Interval fitted(Interval x) {
  constexpr double LIMIT = SAME<Type, int> ? 0x1p31 : SAME<Type, i64> ? 0x1p52 : 0x1p1023;
  if constexpr (SAME<Type, float>) x = {float(x.low), float(x.high)};
  return x.low >= -LIMIT && x.high < LIMIT ? x : any_value<Type>();
}

DEVICE Interval point(double x) { return x == x ? Interval{x, x} : any_value<double>(); }
DEVICE Interval hull(Interval a, Interval b) { return {fmin(a.low, b.low), fmax(a.high, b.high)}; }

// The lowest and the highest of some values. Integers are far quicker to compare as they are, and the
// compiler drops whichever pair goes unused.
class Extremes {
  int low = 0x7fffffff, high = -0x7fffffff - 1;
  Interval wide = {INF, -INF};

 public:
  template <class Value>
  DEVICE void add(Value x) {
    if constexpr (SAME<Value, int> || SAME<Value, bool>) {
      low = min(low, int(x)), high = max(high, int(x));
    } else {
      wide = hull(wide, point(x));
    }
  }

  // Of a group of as many lanes.
  DEVICE Interval of_lanes(int lanes) const {
    const Interval own = low <= high ? Interval{double(low), double(high)} : wide;
    return {over_lanes(own.low, lanes, [](double a, double b) { return fmin(a, b); }),
            over_lanes(own.high, lanes, [](double a, double b) { return fmax(a, b); })};
  }
};

// For an operation whose extremes lie at the ends of its operands' intervals.
template <class Type, class Operation>
DEVICE Interval by_corners(Operation f, Interval a) {
  return fitted<Type>(hull(point(f(a.low)), point(f(a.high))));
}
template <class Type, class Operation>
DEVICE Interval by_corners(Operation f, Interval a, Interval b) {
  auto with = [&](double y) { return hull(point(f(a.low, y)), point(f(a.high, y))); };
  return fitted<Type>(hull(with(b.low), with(b.high)));
}

template <class Type>
DEVICE Interval bound_abs(Interval x) {
  return fitted<Type>({fmax(fmax(x.low, -x.high), 0.0), fmax(-x.low, x.high)});
}

DEVICE Interval bound_equal(Interval a, Interval b) {
  return {double(a.is_point() && b.is_point() && a.low == b.low), double(a.low <= b.high && b.low <= a.high)};
}
DEVICE Interval bound_not(Interval x) { return {1 - x.high, 1 - x.low}; }

DEVICE Interval bound_where(Interval condition, Interval a, Interval b) {
  return condition.low ? a : condition.high ? hull(a, b) : b;
}

// Between two multiples of one divisor, the remainder rises with the dividend.
template <class Int>
DEVICE Interval bound_remainder(Interval a, Interval b) {
  const Int divisor = b.low;
  if (!b.is_point() || floor_divide(Int(a.low), divisor) != floor_divide(Int(a.high), divisor))
    return {fmin(b.low + 1, 0.0), fmax(b.high - 1, 0.0)};
  return {double(floor_remainder(Int(a.low), divisor)), double(floor_remainder(Int(a.high), divisor))};
}
