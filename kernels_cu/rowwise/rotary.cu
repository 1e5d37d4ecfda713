// Rotary position embedding of one or two arrays that share their tokens.
//
// Macros: ELEMENT and TABLE, the types of x and of cos and sin; WIDTH, the elements in one access;
// INTERLEAVED; INVERSE, to turn the other way; and MAX_HEADS. A thread takes two vectors from each of a few
// heads of one token, and reads their angles once.
#include "rowwise/rows.cuh"

using T = ELEMENT;
using Real = SumType<T>;

struct RotatedArray {
  i64 x_head, out_head;  // strides in bytes
  int heads;
  int dim, columns;  // in place, only the rotated columns are visited
};

struct RotaryParams {
  Rows rows;                   // the tokens
  ThreadGroups thread_groups;  // one for each group of heads
  RotatedArray arrays[2];
  Strided x0, out0, x1, out1, cos, sin, positions;
  i64 cos_row, sin_row;  // what a position steps by, in bytes
  int table_rows, wide_positions;
  int pairs;
  int heads_per_thread;
  int first_groups;  // the groups of heads that belong to arrays[0]
};

// The WIDTH entries of a table that go with a thread's two vectors.
DEVICE void load_table(Real (&values)[WIDTH], const char* row, i64 step, int lane, int pairs) {
  if constexpr (WIDTH == 1) {
    values[0] = widen(load<TABLE, 1>(row + lane * step).items[0]);
  } else {
    constexpr int HALF = ceil_div(WIDTH, 2);
    UNROLL
    for (int side = 0; side < 2; side++) {
      const int first = INTERLEAVED ? lane * HALF + side * (pairs / 2) : lane * WIDTH + side * HALF;
      const auto entries = load<TABLE, HALF>(row + first * i64(sizeof(TABLE)));
      UNROLL
      for (int i = 0; i < HALF; i++) values[side * HALF + i] = widen(entries.items[i]);
    }
  }
}

DEVICE void rotate(Real (&values)[2][WIDTH], const Real (&cos)[WIDTH], const Real (&sin)[WIDTH]) {
  UNROLL
  for (int pair = 0; pair < WIDTH; pair++) {
    const int i = INTERLEAVED ? 2 * pair : pair, j = INTERLEAVED ? i + 1 : i + WIDTH;
    Real &a = values[i / WIDTH][i % WIDTH], &b = values[j / WIDTH][j % WIDTH];
    const Real sine = INVERSE ? -sin[pair] : sin[pair], turned = fma(a, cos[pair], -(b * sine));
    b = fma(a, sine, b * cos[pair]);
    a = turned;
  }
}

// A token with a bad position is NaN throughout, even in the columns that no thread visits.
DEVICE void fill_rest_with_nan(const RotatedArray& array, char* first_head, i64 step, int heads) {
  NO_UNROLL
  for (int h = 0; h < heads; h++) {
    NO_UNROLL
    for (int column = array.columns; column < array.dim; column++) {
      store<T, 1>(first_head + h * array.out_head + column * step, {NOT_A_NUMBER});
    }
  }
}

extern "C" __global__ void rotary(const __grid_constant__ RotaryParams p) {
  const ThreadCoord coord = p.thread_groups.coord();
  const int group = coord.tile, lane = coord.rank;
  const Row row = p.rows.locate(coord.row);
  const bool second = group >= p.first_groups;
  const RotatedArray& array = p.arrays[second];
  const Strided &in = second ? p.x1 : p.x0, &out = second ? p.out1 : p.out0;
  const int head = (group - (second ? p.first_groups : 0)) * p.heads_per_thread;
  const int heads = min(array.heads - head, p.heads_per_thread);

  // An interleaved pair lies within one vector. So a thread can take the same two vectors as for rotated
  // halves, and the lanes' accesses coalesce. Lanes past the rotated features only copy, and the last of them
  // may take the same vector twice.
  const bool rotates = lane * WIDTH < p.pairs, apart = rotates && !(INTERLEAVED && WIDTH == 1);
  const int first = apart ? lane * WIDTH : 2 * lane * WIDTH;
  const int gap = apart ? p.pairs : first + WIDTH < array.columns ? WIDTH : 0;
  const char* source = in.at<T, WIDTH>(row, first) + head * array.x_head;
  char* destination = out.at<T, WIDTH>(row, first) + head * array.out_head;
  const i64 source_gap = gap * in.step, destination_gap = gap * out.step;
  const char *cos_rows = p.cos.start(row), *sin_rows = p.sin.start(row), *entry = p.positions.start(row);

  await_prior_kernel();
  if (coord.row >= p.rows.count || first >= array.columns) return;

  // The position is read as two words, since widening it here would hold up the loads of x.
  const int position = p.positions ? load<int, 1>(entry).items[0] : 0;
  const int high_word = p.wide_positions ? load<int, 1>(entry + 4).items[0] : 0;
  Vector<T, WIDTH> x[MAX_HEADS][2];
  UNROLL
  for (int h = 0; h < MAX_HEADS; h++) {
    x[h][0] = load<T, WIDTH>(source);
    x[h][1] = load<T, WIDTH>(source + source_gap);
    if (h + 1 < heads) source += array.x_head;
  }
  const bool bad = high_word || !within(position, p.table_rows);
  Real cos[WIDTH], sin[WIDTH];
  UNROLL
  for (int i = 0; i < WIDTH; i++) cos[i] = sin[i] = NOT_A_NUMBER;
  if (rotates && !bad) {
    load_table(cos, cos_rows + position * p.cos_row, p.cos.step, lane, p.pairs);
    load_table(sin, sin_rows + position * p.sin_row, p.sin.step, lane, p.pairs);
  }

  UNROLL
  for (int h = 0; h < MAX_HEADS; h++) {
    if (h >= heads) break;
    Real values[2][WIDTH];
    UNROLL
    for (int side = 0; side < 2; side++) x[h][side].widen_to(values[side]);
    if (rotates || bad) rotate(values, cos, sin);
    store<T, WIDTH>(destination + h * array.out_head, values[0]);
    store<T, WIDTH>(destination + h * array.out_head + destination_gap, values[1]);
  }

  if (bad && lane == 0) fill_rest_with_nan(array, destination, out.step, heads);
}
