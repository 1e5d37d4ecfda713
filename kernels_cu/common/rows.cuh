// Rows of arrays with any strides. The host side, cuda/rows.py, keeps a launch's numbering below 2^31.
#include "attention/batch.cuh"
#include "common/numeric.cuh"

// PTX cache qualifiers for 16-byte accesses, such as ".cs".
#ifndef LOAD_HINT
#define LOAD_HINT ""
#endif
#ifndef STORE_HINT
#define STORE_HINT ""
#endif

constexpr int ROW_AXES = 4;

// A row's index along each leading axis, innermost first.
struct Row {
  u32 index[ROW_AXES];
  bool deep;  // whether more than two axes are in use
};

// The leading axes that a launch's operands share.
struct Rows {
  Divisor lengths[ROW_AXES];  // innermost first, padded with 1
  u32 count;
  int deep;

  DEVICE Row locate(u32 number) const {
    Row row = {{number}, deep != 0};
    UNROLL
    for (int axis = 0; axis < ROW_AXES - 1; axis++) {
      if (axis > 0 && !deep) break;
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
    return row.deep ? start + row.index[2] * strides[2] + row.index[3] * strides[3] : start;
  }

  // Where the N elements from `column` on lie. With N above 1, the host has found them adjacent and aligned.
  template <class T, int N = 1>
  DEVICE char* at(const Row& row, u32 column = 0) const {
    return start(row) + column * (N > 1 ? i64(sizeof(T)) : step);
  }
};

template <class T, int N>
DEVICE Vector<T, N> load(const char* address) {
  Vector<T, N> vector;
  if constexpr (sizeof(vector) == 16) {
    u32* words = reinterpret_cast<u32*>(&vector);
    asm volatile("ld.global" LOAD_HINT ".v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "l"(address));
  } else {
    vector = *reinterpret_cast<const Vector<T, N>*>(address);
  }
  return vector;
}

// Rounds `values` to T.
template <class T, int N>
DEVICE void store(char* address, const SumType<T> (&values)[N]) {
  const Vector<T, N> vector = Vector<T, N>::narrowed(values);
  if constexpr (sizeof(vector) == 16) {
    const u32* words = reinterpret_cast<const u32*>(&vector);
    asm volatile("st.global" STORE_HINT ".v4.b32 [%4], {%0, %1, %2, %3};" ::"r"(words[0]), "r"(words[1]),
                 "r"(words[2]), "r"(words[3]), "l"(address)
                 : "memory");
  } else {
    *reinterpret_cast<Vector<T, N>*>(address) = vector;
  }
}
