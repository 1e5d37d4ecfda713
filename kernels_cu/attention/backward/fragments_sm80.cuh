// Splits a block's matrix products among its WARPS warps, each of which takes a fragment of the result.
#include "attention/shared/params.cuh"
#include "common/products.cuh"

constexpr int THREADS = 32 * WARPS;

// The keys are its rows. Its columns are the queries twice over: first for P^T, then for dS^T.
using ScoreTile = Tile<KEYS, 2 * TILE_ROWS, T>;
[[maybe_unused]] constexpr int WEIGHTS = 0, D_SCORES = TILE_ROWS;

// Limits on a fragment's size. A temporary result may take a warp several rounds, with at most
// TEMPORARY_BLOCKS blocks of 16 x 16 in each. A result that stays in registers must have ONE_PER_WARP.
[[maybe_unused]] constexpr int ONE_PER_WARP = 0, TEMPORARY_BLOCKS = !ON_TENSOR_CORES<T> ? 1 : 8 / sizeof(T);

// Hides the low bits of a first row. The compiler would turn additions to it into ORs, which addresses cannot
// absorb as offsets.
DEVICE int opaque(int x) {
  asm("" : "+r"(x));
  return x;
}

struct FragmentShape {
  int height, width;

  // Keeps the most warps busy, and then loads the fewest operands. All sizes count blocks.
  static DEVICE constexpr FragmentShape best(int rows, int columns, int max_blocks) {
    FragmentShape shape = {};
    int lowest_cost = 1 << 30;
    for (int height = 1; height <= rows; height++) {
      for (int width = 1; width <= columns; width++) {
        if (rows % height || columns % width) continue;
        const int rounds = ceil_div(rows / height * columns / width, WARPS);
        const int cost = rounds * (4 * height * width + height + width);
        if (cost < lowest_cost && (max_blocks == ONE_PER_WARP ? rounds == 1 : height * width <= max_blocks))
          shape = {height, width}, lowest_cost = cost;
      }
    }
    return shape;
  }
};

// One of the COUNT fragments of a result of ROWS x COLUMNS.
template <int ROWS, int COLUMNS, int MAX_BLOCKS>
struct Fragment {
  static constexpr FragmentShape SHAPE = FragmentShape::best(ROWS / 16, COLUMNS / 16, MAX_BLOCKS);
  static constexpr int M_TILES = SHAPE.height, WIDTH = 16 * SHAPE.width, FRAGMENTS_PER_ROW = COLUMNS / WIDTH;
  static constexpr int COUNT = ROWS / 16 / M_TILES * FRAGMENTS_PER_ROW;
  Accumulator<WIDTH, Real> m_tiles[M_TILES];
  u32 row, column;  // the first
  bool exists;

  DEVICE explicit Fragment(u32 number = threadIdx.x / 32)
      : row(number % COUNT / FRAGMENTS_PER_ROW * 16 * M_TILES),
        column(number % FRAGMENTS_PER_ROW * WIDTH),
        exists(COUNT % WARPS == 0 || number < COUNT) {
    UNROLL
    for (int m = 0; m < M_TILES; m++) m_tiles[m].clear();
  }

  template <class Visit>
  static DEVICE void for_own_fragments(Visit visit) {
    NO_UNROLL
    for (u32 first = 0; first < COUNT; first += WARPS) {
      const u32 number = first + threadIdx.x / 32 % WARPS;
      if (COUNT % WARPS == 0 || number < COUNT) visit(number);
    }
  }
};

// A fragment of the gradient of TOKENS queries or keys, transposed. That way the lanes of a warp hold runs of
// eight features, so their additions to memory fill whole sectors.
template <int FEATURES, int TOKENS, int MAX_BLOCKS, bool OF_KEYS>
struct Gradient : Fragment<FEATURES, TOKENS, MAX_BLOCKS> {
  using Base = Fragment<FEATURES, TOKENS, MAX_BLOCKS>;
  using Base::Base, Base::m_tiles, Base::row, Base::column, Base::exists, Base::M_TILES, Base::WIDTH;
  using Kind = Operands<T, T>;
  static constexpr int DEPTH = OF_KEYS ? TILE_ROWS : KEYS;

  // Adds `other`^T times the WEIGHTS or D_SCORES half of `scores`. `other` is Q or dO for a gradient of keys,
  // and K for a gradient of queries.
  template <class AnyTile>
  DEVICE void add(const AnyTile& other, const ScoreTile& scores, u32 score_offset) {
    constexpr int UNROLLED = ON_TENSOR_CORES<T> && sizeof(T) == 2 ? DEPTH / 16 : 1;
    if (!exists) return;
#pragma unroll UNROLLED
    for (u32 depth = 0; depth < DEPTH; depth += ON_TENSOR_CORES<T> ? 16 : 1) {
      if constexpr (ON_TENSOR_CORES<T>) {
        typename Kind::Operand lefts[M_TILES];
        UNROLL
        for (int m = 0; m < M_TILES; m++) lefts[m] = load_left(other, depth, row / 16 + m);
        UNROLL
        for (int n = 0; n < WIDTH / 16; n++) {
          const auto right =
              OF_KEYS ? load_right(scores, opaque(column) + 16 * n, (score_offset + depth) / 16)
                      : Kind::template load<Role::RIGHT>(scores, depth, score_offset / 16 + column / 16 + n);
          UNROLL
          for (int m = 0; m < M_TILES; m++) multiply_add<T>(m_tiles[m], n, lefts[m], right);
        }
      } else {
        for_each([&](int token, int feature, Real& sum) {
          token += first_token(), feature += first_feature();
          const auto score =
              scores.read<1>(OF_KEYS ? token : depth, score_offset + (OF_KEYS ? depth : token));
          sum += widen(other.template read<1>(depth, feature)[0]) * widen(score[0]);
        });
      }
    }
  }

  DEVICE int first_token() const { return column + m_tiles[0].first_column(); }
  DEVICE int first_feature() const { return row + m_tiles[0].row(0); }

  // Calls `visit(token, for_each_feature)`, where `for_each_feature(use)` calls `use(feature, sum)`. Tokens
  // and features count from this thread's first, and so are constants.
  template <class Visit>
  DEVICE void for_each_token(Visit visit) {
    if (!exists) return;
    UNROLL
    for (int i = 0; i < WIDTH / 4; i++) {
      visit(m_tiles[0].column_step(i), [&](auto use) {
        UNROLL
        for (int j = 0; j < 2 * M_TILES; j++) use(8 * j, m_tiles[j / 2].at(j % 2, i));
      });
    }
  }

  // Calls `visit(token, feature, sum)` for each token that is `wanted`.
  template <class Wanted, class Visit>
  DEVICE void for_each(Wanted wanted, Visit visit) {
    for_each_token([&](int token, auto for_each_feature) {
      if (wanted(token)) for_each_feature([&](int feature, Real& sum) { visit(token, feature, sum); });
    });
  }

  template <class Visit>
  DEVICE void for_each(Visit visit) {
    for_each([](int) { return true; }, visit);
  }

 private:
  // A of A^T B. A wide block is the same on either side of a product.
  template <class AnyTile>
  static DEVICE auto load_left(const AnyTile& tile, u32 row, u32 step) {
    if constexpr (sizeof(T) > 2) {
      return Kind::template load<Role::RIGHT>(tile, row, step);
    } else {
      return load_block<Role::LEFT_TRANSPOSED>(tile, row, step);
    }
  }

  // B of A^T B^T. A wide A is summed over in the order of an accumulator's columns, so B must be too.
  template <class AnyTile>
  static DEVICE auto load_right(const AnyTile& tile, u32 row, u32 step) {
    if constexpr (sizeof(T) > 2) {
      Accumulator<16, Real> block;
      UNROLL
      for (int i = 0; i < 4; i++) {
        const u32 column = 16 * step + block.first_column() + i / 2 * 8;
        const auto pair = tile.template read<2>(row + block.row(i % 2), column);
        block.values[2 * i] = widen(pair[0]), block.values[2 * i + 1] = widen(pair[1]);
      }
      return WideOperands<Real>::from(block, 0);
    } else {
      return load_block<Role::RIGHT_TRANSPOSED>(tile, row, step);
    }
  }
};

template <int FEATURES, int MAX_BLOCKS>
using KeyGradient = Gradient<FEATURES, KEYS, MAX_BLOCKS, true>;
using QueryGradient = Gradient<DIM, TILE_ROWS, ONE_PER_WARP, false>;
