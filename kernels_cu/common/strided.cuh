// An array of up to four axes, with strides in elements.
#include "common/base.cuh"

struct Strided {
  void* data;
  i64 strides[4];

  DEVICE explicit operator bool() const { return data; }

  template <class Item>
  DEVICE Item* at(int a, int b, int c) const {
    return static_cast<Item*>(data) + (a * strides[0] + b * strides[1] + c * strides[2]);
  }
};
