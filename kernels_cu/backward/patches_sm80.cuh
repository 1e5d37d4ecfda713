// Shares out a block's matrix products among its WARPS warps, each of which takes a patch of the result.
#include "attention/params.cuh"
#include "common/products.cuh"

constexpr int THREADS = 32 * WARPS;

// The keys are its rows. Its columns are the queries twice over: first for P^T, then for dS^T.
using ScoreTile = Tile<KEYS, 2 * TILE_ROWS, T>;
[[maybe_unused]] constexpr int WEIGHTS = 0, D_SCORES = TILE_ROWS;

// A warp takes its patches in turn, each of at most FLEETING blocks of 16 x 16, unless it has only one, KEPT.
[[maybe_unused]] constexpr int KEPT = 0, FLEETING = !ON_TENSOR_CORES<T> ? 1 : 8 / sizeof(T);

// Hides the low bits of a first row. The compiler would turn additions to it into ORs, which addresses cannot
// absorb as offsets.
DEVICE int opaque(int x) {
  asm("" : "+r"(x));
  return x;
}

struct PatchShape {
  int height, width;

  // Keeps the most warps busy, and then loads the fewest operands. All sizes count blocks.
  static DEVICE constexpr PatchShape best(int rows, int columns, int most) {
    PatchShape shape = {};
    int lowest_cost = 1 << 30;
    for (int height = 1; height <= rows; height++) {
      for (int width = 1; width <= columns; width++) {
        if (rows % height || columns % width) continue;
        const int turns = ceil_div(rows / height * columns / width, WARPS);
        const int cost = turns * (4 * height * width + height + width);
        if (cost < lowest_cost && (most == KEPT ? turns == 1 : height * width <= most))
          shape = {height, width}, lowest_cost = cost;
      }
    }
    return shape;
  }
};

// One of the COUNT patches of a result of ROWS x COLUMNS.
template <int ROWS, int COLUMNS, int MOST>
struct Patch {
  static constexpr PatchShape SHAPE = PatchShape::best(ROWS / 16, COLUMNS / 16, MOST);
  static constexpr int SLABS = SHAPE.height, WIDTH = 16 * SHAPE.width, ABREAST = COLUMNS / WIDTH;
  static constexpr int COUNT = ROWS / 16 / SLABS * ABREAST;
  Accumulator<WIDTH, Real> slabs[SLABS];
  u32 row, column;  // the first
  bool exists;

  DEVICE explicit Patch(u32 number = threadIdx.x / 32)
      : row(number % COUNT / ABREAST * 16 * SLABS),
        column(number % ABREAST * WIDTH),
        exists(COUNT % WARPS == 0 || number < COUNT) {
    UNROLL
    for (int slab = 0; slab < SLABS; slab++) slabs[slab].clear();
  }

  template <class Visit>
  static DEVICE void for_own_numbers(Visit visit) {
    NO_UNROLL
    for (u32 first = 0; first < COUNT; first += WARPS) {
      const u32 number = first + threadIdx.x / 32 % WARPS;
      if (COUNT % WARPS == 0 || number < COUNT) visit(number);
    }
  }
};

// A patch of the gradient of TOKENS queries or keys, transposed. That way the lanes of a warp hold runs of
// eight features, so their additions to memory fill whole sectors.
template <int FEATURES, int TOKENS, int MOST, bool OF_KEYS>
struct Gradient : Patch<FEATURES, TOKENS, MOST> {
  using Base = Patch<FEATURES, TOKENS, MOST>;
  using Base::Base, Base::slabs, Base::row, Base::column, Base::exists, Base::SLABS, Base::WIDTH;
  using Kind = Operands<T, T>;
  static constexpr int DEPTH = OF_KEYS ? TILE_ROWS : KEYS;

  // Each token gets the rows of `other`, which has the other kind of token, under its WEIGHTS or D_SCORES.
  template <class AnyTile>
  DEVICE void add(const AnyTile& other, const ScoreTile& scores, u32 part) {
    constexpr int UNROLLED = ON_TENSOR_CORES<T> && sizeof(T) == 2 ? DEPTH / 16 : 1;
    if (!exists) return;
#pragma unroll UNROLLED
    for (u32 depth = 0; depth < DEPTH; depth += ON_TENSOR_CORES<T> ? 16 : 1) {
      if constexpr (ON_TENSOR_CORES<T>) {
        typename Kind::Operand lefts[SLABS];
        UNROLL
        for (int slab = 0; slab < SLABS; slab++) lefts[slab] = load_left(other, depth, row / 16 + slab);
        UNROLL
        for (int n = 0; n < WIDTH / 16; n++) {
          const auto right =
              OF_KEYS ? load_right(scores, opaque(column) + 16 * n, (part + depth) / 16)
                      : Kind::template load<Role::RIGHT>(scores, depth, part / 16 + column / 16 + n);
          UNROLL
          for (int slab = 0; slab < SLABS; slab++) multiply_add<T>(slabs[slab], n, lefts[slab], right);
        }
      } else {
        for_each([&](int token, int feature, Real& sum) {
          token += first_token(), feature += first_feature();
          const auto score = scores.read<1>(OF_KEYS ? token : depth, part + (OF_KEYS ? depth : token));
          sum += widen(other.template read<1>(depth, feature)[0]) * widen(score[0]);
        });
      }
    }
  }

  DEVICE int first_token() const { return column + slabs[0].first_column(); }
  DEVICE int first_feature() const { return row + slabs[0].row(0); }

  // Calls `visit(token, for_each_feature)`, whose second argument calls its own with `(feature, sum)`. Tokens
  // and features count from this thread's first, and so are constants.
  template <class Visit>
  DEVICE void for_each_token(Visit visit) {
    if (!exists) return;
    UNROLL
    for (int i = 0; i < WIDTH / 4; i++) {
      visit(slabs[0].column_step(i), [&](auto use) {
        UNROLL
        for (int j = 0; j < 2 * SLABS; j++) use(8 * j, slabs[j / 2].at(j % 2, i));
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

template <int FEATURES, int MOST>
using KeyGradient = Gradient<FEATURES, KEYS, MOST, true>;
using QueryGradient = Gradient<DIM, TILE_ROWS, KEPT, false>;
