// activation(gate) times one or two factors, and its gradient.
//
// Macros: ELEMENT; WIDTH, the elements in a vector; VECTORS per thread; ACTIVATION, one of the functions
// below; FACTORS; BACKWARD; CLAMPED, to apply alpha, limit and offset; and WANTED, with a bit for each output
// that is given. The rest have a bit for each input: REPEATED, if it is constant along its last axis, and
// EVEN or ODD, if it is those columns of an array whose vectors are loaded whole.
#include "common/scalar.cuh"
#include "rowwise/rows.cuh"

using T = ELEMENT;
constexpr int INPUTS = 1 + FACTORS + BACKWARD;

struct GatedParams {
  Rows rows;
  ThreadGroups thread_groups;
  Strided input0, input1, input2, input3;  // the gate, the factors, and then the incoming gradient
  Strided output0, output1, output2;       // the result, or a gradient for each of the gate and the factors
  u32 columns;
  Scalar alpha, limit, offset;
};

struct Activated {
  Real value, slope;
};

DEVICE Real sigmoid(Real x) {
  if constexpr (sizeof(T) == 2) return reciprocal(1 + pow2(x * Real(-LOG2_E)));
  return 1 / (1 + exp(-x));
}

// x * sigmoid(u), where u is a function of x with the derivative `du`.
DEVICE Activated self_gated(Real x, Real u, Real du) {
  const Real s = sigmoid(u);
  return {x * s, s + x * s * (1 - s) * du};
}

struct Activations {
  static DEVICE Activated silu(Real x, Real alpha) { return self_gated(x, alpha * x, alpha); }

  static DEVICE Activated gelu(Real x, Real) {
    constexpr Real SQRT_HALF = 0.7071067811865476, NORMAL_PEAK = 0.3989422804014327;
    const Real below = Real(0.5) + Real(0.5) * erf(x * SQRT_HALF);
    return {x * below, below + x * NORMAL_PEAK * exp(Real(-0.5) * x * x)};
  }

  // (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for negative u.
  static DEVICE Activated gelu_tanh(Real x, Real) {
    constexpr Real LINEAR = 1.5957691216057308, CUBIC = LINEAR * 0.044715;
    return self_gated(x, x * (LINEAR + CUBIC * x * x), LINEAR + 3 * CUBIC * x * x);
  }
};

constexpr int ALTERNATE = EVEN | ODD;
using Loaded = Vector<T, ALTERNATE ? 2 * WIDTH : WIDTH>;  // only an input in ALTERNATE fills the second half

DEVICE Loaded read(int input, const char* start, i64 skip) {
  Loaded loaded;
  if (ALTERNATE >> input & 1) {
    loaded = load<T, sizeof(Loaded) / sizeof(T)>(start + 2 * skip - (ODD >> input & 1) * sizeof(T));
  } else if (REPEATED >> input & 1) {
    loaded.items[0] = load<T, 1>(start)[0];
  } else {
    reinterpret_cast<Vector<T, WIDTH>&>(loaded) = load<T, WIDTH>(start + skip);
  }
  return loaded;
}

DEVICE Real element(const Loaded (&inputs)[INPUTS], int input, int i) {
  if (ALTERNATE >> input & 1) return widen(inputs[input][2 * i + (ODD >> input & 1)]);
  return widen(inputs[input][REPEATED >> input & 1 ? 0 : i]);
}

// As with torch.clamp, NaN stays NaN, and a gradient passes at the limit itself but not at NaN.
struct Clamped {
  Real value;
  bool passes = true;
};

DEVICE Clamped clamp_gate(const GatedParams& p, Real x) {
  const Real limit = p.limit;
  return CLAMPED ? Clamped{x > limit ? limit : x, x <= limit} : Clamped{x};
}

DEVICE Clamped clamp_factor(const GatedParams& p, Real x) {
  const Real limit = p.limit, clipped = fabs(x) > limit ? copysign(limit, x) : x;
  return CLAMPED ? Clamped{clipped + Real(p.offset), fabs(x) <= limit} : Clamped{x};
}

DEVICE void compute(const GatedParams& p, const Loaded (&inputs)[INPUTS], Real (&results)[3][WIDTH]) {
  UNROLL
  for (int i = 0; i < WIDTH; i++) {
    const Clamped gate = clamp_gate(p, element(inputs, 0, i)), first = clamp_factor(p, element(inputs, 1, i));
    const Clamped second = FACTORS == 2 ? clamp_factor(p, element(inputs, FACTORS, i)) : Clamped{1};
    const auto [value, slope] = Activations::ACTIVATION(gate.value, CLAMPED ? Real(p.alpha) : 1);
    if constexpr (BACKWARD) {
      const Real incoming = element(inputs, INPUTS - 1, i);
      results[0][i] = gate.passes ? slope * incoming * first.value * second.value : 0;
      results[1][i] = first.passes ? value * incoming * second.value : 0;
      results[2][i] = second.passes ? value * incoming * first.value : 0;
    } else {
      results[0][i] = value * first.value * second.value;
    }
  }
}

// Without the bounds, the assembler saves registers by putting off loads.
extern "C" __global__ void __launch_bounds__(512, 1) gated(const __grid_constant__ GatedParams p) {
  const Strided* inputs[] = {&p.input0, &p.input1, &p.input2, &p.input3};
  const Strided* outputs[] = {&p.output0, &p.output1, &p.output2};
  const ThreadCoord coord = p.thread_groups.coord();
  const Row row = p.rows.locate(coord.row);
  const u32 pitch = p.thread_groups.size.value * WIDTH,
            start = coord.tile * VECTORS * pitch + coord.rank * WIDTH;
  const char* starts[INPUTS];
  UNROLL
  for (int i = 0; i < INPUTS; i++) starts[i] = inputs[i]->start(row);
  await_prior_kernel();
  if (coord.row >= p.rows.count || start >= p.columns) return;

  // Past the row's end a thread does its first vector again. With no branch in the way, all the loads start
  // before any arithmetic; and they precede every store, so this is safe in place.
  u32 columns[VECTORS];
  Loaded loaded[VECTORS][INPUTS];
  UNROLL
  for (int v = 0; v < VECTORS; v++) {
    columns[v] = start + v * pitch < p.columns ? start + v * pitch : start;
    UNROLL
    for (int i = 0; i < INPUTS; i++) loaded[v][i] = read(i, starts[i], inputs[i]->skip<T, WIDTH>(columns[v]));
  }
  UNROLL
  for (int v = 0; v < VECTORS; v++) {
    Real results[3][WIDTH];
    compute(p, loaded[v], results);
    UNROLL
    for (int i = 0; i < 3; i++) {
      if (WANTED >> i & 1) store<T>(outputs[i]->at<T, WIDTH>(row, columns[v]), results[i]);
    }
  }
}
