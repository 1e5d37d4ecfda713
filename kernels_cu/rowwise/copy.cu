// Copies rows between arrays with any strides, WIDTH elements at a time. Columns that only the target has
// become zeros.
#include "rowwise/rows.cuh"

struct CopyParams {
  Rows rows;
  ThreadGroups thread_groups;
  Strided source, target;
  u32 columns;   // of the source
  u32 row_step;  // between the rows of a thread
};

constexpr int ROWS = 8;  // that a thread has in flight

extern "C" __global__ void copy_rows(const __grid_constant__ CopyParams p) {
  using Piece = Vector<ELEMENT, WIDTH>;
  using Bits = Choose<sizeof(Piece) == 2, Vector<u16, 1>, Vector<u32, (sizeof(Piece) + 3) / 4>>;
  const ThreadCoord coord = p.thread_groups.coord();
  const u32 column = coord.rank * WIDTH;
  await_prior_kernel();
  if (coord.row >= p.row_step) return;
  Bits pieces[ROWS];
  char* targets[ROWS];
  UNROLL
  for (int i = 0; i < ROWS; i++) {
    const u32 number = coord.row + i * p.row_step;
    const Row row = p.rows.locate(min(number, p.rows.count - 1));
    targets[i] = number < p.rows.count ? p.target.at<ELEMENT, WIDTH>(row, column) : nullptr;
    pieces[i] = column < p.columns ? *reinterpret_cast<const Bits*>(p.source.at<ELEMENT, WIDTH>(row, column))
                                   : Bits{};
  }
  UNROLL
  for (int i = 0; i < ROWS; i++) {
    if (targets[i]) *reinterpret_cast<Bits*>(targets[i]) = pieces[i];
  }
}
