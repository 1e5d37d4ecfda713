// Small float arguments, read as the type and with the strides that they have.
#include "common/numeric.cuh"

// A few numbers per head, whose type is not worth a kernel variant.
struct PerHead {
  const void* data;
  i64 strides[2];
  int type;  // float16, bfloat16, float32, float64

  DEVICE explicit operator bool() const { return data; }

  template <class Real = float>
  DEVICE Real at(int sequence, int head) const {
    const i64 i = sequence * strides[0] + head * strides[1];
    if (type == 0) return widen(static_cast<const f16*>(data)[i]);
    if (type == 1) return widen(static_cast<const bf16*>(data)[i]);
    return type == 2 ? static_cast<const float*>(data)[i] : Real(static_cast<const double*>(data)[i]);
  }
  DEVICE float operator()(int sequence, int head) const { return at(sequence, head); }
};
