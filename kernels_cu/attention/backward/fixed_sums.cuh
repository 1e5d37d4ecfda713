// Sums of dK and dV in fixed point, for deterministic sparse gradients: integers add up the same in any
// order.
//
// Each key's dK and dV have a scale of their own, from a bound on them (see fixed_sums.cu). A sum takes one
// 64-bit word for 16-bit types. For wider types a second word holds the lower bits.
#include "attention/backward/row_scratch.cuh"

enum WhichGradient { D_K, D_V };

// What some queries may add, at most, to a key's gradients.
struct Bounds {
  double d_k_per_value, d_k, d_v;  // the first is for each unit of the key's largest value
};

// Arrays with the axes (sequence, KV head, key).
struct FixedSums {
  void* words;     // COLUMNS per key, in the order of interleaved_offset()
  void* scales;    // of dK and of dV; NaN once something has been added that no integer holds
  Bounds* bounds;  // (1 + sequence, head split) instead, since rows of no sequence have the number -1
  RowOrder order;

  DEVICE Real& scale(i64 index, WhichGradient which) const {
    return static_cast<Real*>(scales)[2 * index + which];
  }
};

// Some of one key's sums. Their columns count from a first, in steps of eight.
class FixedRow {
  static constexpr bool WIDE = sizeof(T) > 2;
  static constexpr int LOW = DIM + VALUE_DIM, COLUMNS = LOW << WIDE;
  static constexpr Real LOW_SCALE = 0x1p32;
  i64* first;

 public:
  DEVICE FixedRow(const FixedSums& sums, i64 index, WhichGradient which, int first_column)
      : first(static_cast<i64*>(sums.words) +
              interleaved_offset(index, (which == D_V) * DIM + first_column, COLUMNS)) {}

  DEVICE void clear(int column) const {
    word(column) = 0;
    if (WIDE) word(LOW + column) = 0;
  }

  // Returns whether the number fits.
  DEVICE bool add(int column, Real scaled) const {
    const Real whole = rint(scaled);
    add_to(word(column), llrint(scaled));
    if (WIDE) add_to(word(LOW + column), llrint((scaled - whole) * LOW_SCALE));
    return fabs(scaled) < Real(0x1p63);
  }

  DEVICE Real total(int column) const {
    if (!WIDE) return word(column);
    return word(column) + word(LOW + column) / double(LOW_SCALE);
  }

 private:
  DEVICE i64& word(int column) const { return first[8 * column]; }
  static DEVICE void add_to(i64& word, i64 x) {
    asm volatile("red.global.add.u64 [%0], %1;" ::"l"(&word), "l"(x));
  }
};
