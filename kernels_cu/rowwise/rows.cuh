// Rows of arrays with any strides. The host side, rows.py, keeps a launch's numbering below 2^31.
#include "common/indices.cuh"
#include "common/numeric.cuh"
#include "common/reduce.cuh"

// 0 promises that rows need at most two axes, which halves the address arithmetic.
#ifndef MANY_AXES
#define MANY_AXES 1
#endif

constexpr int ROW_AXES = 4;

// A row's index along each leading axis, innermost first.
struct Row {
  u32 index[ROW_AXES];
  bool many_axes;  // whether more than two axes are in use
};

// The leading axes that a launch's operands share.
struct Rows {
  Divisor lengths[ROW_AXES];  // innermost first, padded with 1
  u32 count;
  int many_axes;

  DEVICE Row locate(u32 number) const {
    Row row = {{number}, MANY_AXES && many_axes};
    UNROLL
    for (int axis = 0; axis < ROW_AXES - 1; axis++) {
      if (axis > 0 && !row.many_axes) break;
      row.index[axis + 1] = lengths[axis].quotient(row.index[axis]);
      row.index[axis] -= row.index[axis + 1] * lengths[axis].value;
    }
    return row;
  }
};

// One operand. Its strides are in bytes, so operands of different types share a Row.
struct Strided {
  char* data;             // null if the argument was not given
  i64 strides[ROW_AXES];  // innermost first
  i64 step;               // along the last axis

  DEVICE explicit operator bool() const { return data; }

  DEVICE char* start(const Row& row) const {
    char* start = data + row.index[0] * strides[0] + row.index[1] * strides[1];
    return row.many_axes ? start + row.index[2] * strides[2] + row.index[3] * strides[3] : start;
  }

  // From a row's start to N elements of it. With N above 1, the host has found them adjacent and aligned.
  template <class T, int N = 1>
  DEVICE i64 skip(u32 column) const {
    return column * (N > 1 ? i64(sizeof(T)) : step);
  }

  template <class T, int N = 1>
  DEVICE char* at(const Row& row, u32 column = 0) const {
    return start(row) + skip<T, N>(column);
  }
};

// A thread's row, its tile of that row, and its rank in the group that has the tile.
struct ThreadCoord {
  u32 row, tile, rank;
};

// Cuts each row into tiles, and gives each tile to a group of consecutive threads.
struct ThreadGroups {
  Divisor size, per_row;

  DEVICE ThreadCoord coord() const {
    const u32 thread = blockIdx.x * blockDim.x + threadIdx.x;
    const u32 group = size.quotient(thread), row = per_row.quotient(group);
    return {row, group - row * per_row.value, thread - group * size.value};
  }
};

template <class T, int N>
DEVICE Vector<T, N> load(const char* address) {
  Vector<T, N> vector;
  if constexpr (sizeof(vector) == 16) {
    u32* words = reinterpret_cast<u32*>(&vector);
    asm volatile("ld.global.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "l"(address));
  } else {
    vector = *reinterpret_cast<const Vector<T, N>*>(address);
  }
  return vector;
}

// Zeros if not `wanted`. An `if` around `load` would wait for the data there, to repack its 16-bit elements.
template <class T, int N>
DEVICE Vector<T, N> load_if(bool wanted, const char* address) {
  constexpr int BYTES = sizeof(T) * N;
  static_assert(BYTES <= 16);
  u32 words[4] = {};
#define LOAD_IF(instruction)                                                     \
  asm volatile("{.reg .pred p; setp.ne.b32 p, %5, 0; @p " instruction ", [%4];}" \
               : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])  \
               : "l"(address), "r"(int(wanted)))
  if constexpr (BYTES == 2) LOAD_IF("ld.global.u16 %0");
  if constexpr (BYTES == 4) LOAD_IF("ld.global.b32 %0");
  if constexpr (BYTES == 8) LOAD_IF("ld.global.v2.b32 {%0, %1}");
  if constexpr (BYTES == 16) LOAD_IF("ld.global.v4.b32 {%0, %1, %2, %3}");
  Vector<T, N> vector;
  memcpy(&vector, words, BYTES);
  return vector;
}

template <class T, int N>
DEVICE void store_vector(char* address, const Vector<T, N>& vector) {
  if constexpr (sizeof(vector) == 16) {
    const u32* words = reinterpret_cast<const u32*>(&vector);
    asm volatile("st.global.v4.b32 [%4], {%0, %1, %2, %3};" ::"r"(words[0]), "r"(words[1]), "r"(words[2]),
                 "r"(words[3]), "l"(address)
                 : "memory");
  } else {
    *reinterpret_cast<Vector<T, N>*>(address) = vector;
  }
}

// Rounds `values` to T.
template <class T, int N>
DEVICE void store(char* address, const SumType<T> (&values)[N]) {
  store_vector(address, Vector<T, N>::narrowed(values));
}
