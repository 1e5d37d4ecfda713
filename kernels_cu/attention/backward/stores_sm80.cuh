// How the mma.sync backward kernels write their fragments: scores to shared memory, and gradients to arrays.
#include "attention/backward/fragments_sm80.cuh"

template <int N>
DEVICE void store_m_tile(ScoreTile& tile, Accumulator<N, Real>& m_tile, u32 first_row, u32 first_column) {
  UNROLL
  for (int i = 0; i < N / 4; i++) {
    const u32 at = (first_column + i / 2 * 8) * sizeof(T), own = m_tile.first_column() * sizeof(T);
    const int place = opaque((first_row + m_tile.row(0)) * 128 + (at % 128 ^ own ^ m_tile.row(0) * 16));
    *reinterpret_cast<Vector<T, 2>*>(tile.bytes + at / 128 * tile.PANEL_BYTES + i % 2 * 8 * 128 + place) =
        Vector<T, 2>::narrowed({m_tile.values[2 * i], m_tile.values[2 * i + 1]});
  }
}

// The rows of an array that a tile of queries or keys stands for. Only `count` of them exist.
struct GradientRows {
  int sequence, first, head, count;
  int bad;  // their gradient is NaN
};

// Swaps the rows and columns of 8 x 8 values of 16 bits, of which each lane has a pair.
DEVICE u32 transposed(u32 pair) {
  asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// Written in C++, this would become a branch around two stores.
DEVICE void store_if(bool wanted, void* address, u32 low, u32 high) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %3, 0; @p st.global.v2.b32 [%0], {%1, %2}; }" ::"l"(address),
               "r"(low), "r"(high), "r"(int(wanted)));
}

// Four lanes gather 16 features of a token, so that their stores fill a sector.
template <class AnyGradient>
DEVICE void store_sectors(const AnyGradient& gradient, Real factor, const Strided& array, int features,
                          const GradientRows& rows) {
  const bool odd = lane_id() % 2;
  const int token = gradient.column + lane_id() / 4, feature = gradient.row + odd * 8 + lane_id() / 2 % 2 * 4;
  T* first = array.at<T>(rows.sequence, rows.first + token, rows.head) + feature;
  const int tokens = gradient.exists ? rows.count - token : 0;
  UNROLL
  for (int n = 0; n < gradient.WIDTH / 8; n++, first += 8 * array.strides[1]) {
    UNROLL
    for (int m = 0; m < gradient.M_TILES; m++) {
      const Real* x = gradient.m_tiles[m].values + 4 * n;
      const u32 low = transposed(narrow_pair<T>(x[0] * factor, x[1] * factor));
      const u32 high = transposed(narrow_pair<T>(x[2] * factor, x[3] * factor));
      const u32 other = __shfl_xor_sync(ALL_LANES, odd ? low : high, 1);
      const bool exists = 8 * n < tokens && (!PADDED || 16 * m < features - feature);
      store_if(exists, first + 16 * m, odd ? other : low, odd ? high : other);
    }
  }
}

template <class AnyGradient>
DEVICE void store_gradient(AnyGradient& gradient, Real factor, const Strided& array, int features,
                           const GradientRows& rows) {
  if (rows.bad) factor = NOT_A_NUMBER;
  if constexpr (sizeof(T) == 2 && VECTORS) {
    store_sectors(gradient, factor, array, features, rows);
  } else {
    T* const first =
        array.at<T>(rows.sequence, rows.first + gradient.first_token(), rows.head) + gradient.first_feature();
    const int tokens = rows.count - gradient.first_token();
    features -= gradient.first_feature();
    auto put = [&](int token, int feature, Real x) {
      if (!PADDED || feature < features) (first + token * array.strides[1])[feature] = narrow<T>(x * factor);
    };
    gradient.for_each([&](int token) { return token < tokens; }, put);
  }
}
