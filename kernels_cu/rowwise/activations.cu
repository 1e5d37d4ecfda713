// activation(gate) times one or two factors, and its gradient.
//
// Macros: ELEMENT; WIDTH, the elements in a vector; VECTORS per thread; ACTIVATION, one of the functions
// below; FACTORS; BACKWARD; WANTED, with a bit for each output that is given; and REPEATED, with a bit for
// each input that is constant along its last axis.
#include "rowwise/rows.cuh"

using T = ELEMENT;
using Real = SumType<T>;
constexpr int INPUTS = 1 + FACTORS + BACKWARD;

struct GatedParams {
  Rows rows;
  ThreadGroups thread_groups;
  Strided input0, input1, input2, input3;  // the gate, the factors, and then the incoming gradient
  Strided output0, output1, output2;       // the result, or a gradient for each of the gate and the factors
  u32 columns;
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
  static DEVICE Activated silu(Real x) { return self_gated(x, x, 1); }

  static DEVICE Activated gelu(Real x) {
    constexpr Real SQRT_HALF = 0.7071067811865476, NORMAL_PEAK = 0.3989422804014327;
    const Real below = Real(0.5) + Real(0.5) * erf(x * SQRT_HALF);
    return {x * below, below + x * NORMAL_PEAK * exp(Real(-0.5) * x * x)};
  }

  // (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for negative u.
  static DEVICE Activated gelu_tanh(Real x) {
    constexpr Real LINEAR = 1.5957691216057308, CUBIC = LINEAR * 0.044715;
    return self_gated(x, x * (LINEAR + CUBIC * x * x), LINEAR + 3 * CUBIC * x * x);
  }
};

DEVICE Vector<T, WIDTH> read(const char* start, i64 skip, bool repeated) {
  if (!repeated) return load<T, WIDTH>(start + skip);
  const T item = load<T, 1>(start).items[0];
  Vector<T, WIDTH> vector;
  UNROLL
  for (int i = 0; i < WIDTH; i++) vector.items[i] = item;
  return vector;
}

DEVICE void compute(const Vector<T, WIDTH> (&inputs)[INPUTS], Real (&results)[3][WIDTH]) {
  UNROLL
  for (int i = 0; i < WIDTH; i++) {
    const Activated gate = Activations::ACTIVATION(widen(inputs[0].items[i]));
    const Real first = widen(inputs[1].items[i]), second = FACTORS == 2 ? widen(inputs[FACTORS].items[i]) : 1;
    const Real incoming = BACKWARD ? widen(inputs[INPUTS - 1].items[i]) : 1;
    results[0][i] = (BACKWARD ? gate.slope : gate.value) * incoming * first * second;
    results[1][i] = gate.value * incoming * second;
    results[2][i] = gate.value * incoming * first;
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
  Vector<T, WIDTH> loaded[VECTORS][INPUTS];
  UNROLL
  for (int v = 0; v < VECTORS; v++) {
    columns[v] = start + v * pitch < p.columns ? start + v * pitch : start;
    UNROLL
    for (int i = 0; i < INPUTS; i++) {
      loaded[v][i] = read(starts[i], inputs[i]->skip<T, WIDTH>(columns[v]), REPEATED >> i & 1);
    }
  }
  UNROLL
  for (int v = 0; v < VECTORS; v++) {
    Real results[3][WIDTH];
    compute(loaded[v], results);
    UNROLL
    for (int i = 0; i < 3; i++) {
      if (WANTED >> i & 1) store<T>(outputs[i]->at<T, WIDTH>(row, columns[v]), results[i]);
    }
  }
}
