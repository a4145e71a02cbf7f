// The schedule of a product of whole matrices on Hopper, and the epilogue that stores its result.
// ops/shared/product.py launches it.
#include "product_hopper.cuh"

// How a product joins several right operands:
//
//   SIDE_BY_SIDE  each gives its own columns, and `a.sizes` counts their tiles
//   PAIRED        two give half of every tile each
//   CHAINED       each has its own left operand, the products add up, and `a.sizes` counts steps
//
// With TAIL, each right operand of the first two kinds has a second one after them all. From the
// step `a.tail` on, that multiplies a second left operand.
enum { SIDE_BY_SIDE, PAIRED, CHAINED };

constexpr int SQUARE = 2 * TILE_ROWS;

// A cluster of two blocks takes a square of two tiles, and each block copies half of the right
// operand for both. Squares are numbered down bands of `a.band` of them, back and forth, so that
// the jobs that run together find most of their operands in L2.
template <class A>
struct Dense {
  using Gatherer = NoGatherer;
  static constexpr int CLUSTER = 2;
  static constexpr bool GATHERED = false, FLIP_LEFT = A::FLIP_LEFT, FLIP_RIGHT = A::FLIP_RIGHT;

  const A& a;
  u32 down, steps;  // squares down the result, and steps of a sum
  u32 shares = 1;   // of each sum, whose results go one below the other

  DEVICE Dense(const A& a) : a(a), down(tiles(a.rows, SQUARE)), steps(a.steps) {}

  DEVICE Job job(u32 number) const {
    const u32 across = a.across, band = a.band, squares = down * across;
    const u32 count = steps ? squares * shares : 0;
    if (number >= count) return {};
    const u32 share = number / squares, square = number % squares;
    const u32 nth = square / (band * across), rest = square % (band * across);
    const u32 height = smaller(band, down - nth * band);
    int n = nth % 2 ? across - 1 - rest / height : rest / height;
    Job job{};
    if constexpr (A::JOIN == SIDE_BY_SIDE && A::PARTS > 1)
      while (n >= a.sizes[job.part]) n -= a.sizes[job.part++];
    job.first_step = steps * share / shares;
    job.steps = steps * (share + 1) / shares - job.first_step;
    job.row = (nth * band + rest % height) * SQUARE + blockIdx.x % 2 * TILE_ROWS;
    job.rows = int(a.rows) - job.row;
    job.result_row = share * down * SQUARE + job.row;
    job.column = n * (A::JOIN == PAIRED ? PAIRED_COLUMNS : TILE_COLUMNS);
    job.last = number + gridDim.x / 2 >= count;
    return job;
  }

  template <class Stage>
  DEVICE void load(const Job& job, int step, Stage& to, Barrier& full, bool narrow = false) const {
    const int rank = blockIdx.x % 2, own = !narrow * rank * PAIRED_COLUMNS;
    int part = A::JOIN == PAIRED ? rank : A::PARTS > 1 ? job.part : 0;
    if constexpr (A::JOIN == CHAINED)
      while (step >= a.sizes[part]) step -= a.sizes[part++];
    int which = A::JOIN == CHAINED ? part : 0;
    if constexpr (A::TAIL)
      if (step >= a.tail) step -= a.tail, which = 1, part += A::PARTS;
    const TensorMap &left = a.left[which], &right = a.right[part];
    const int term = step * TERMS, column = job.column + (A::JOIN == PAIRED ? 0 : own);
    if constexpr (FLIP_LEFT)
      UNROLL for (int i = 0; i < TILE_ROWS; i += 64)
        load_box(to.left.at(0, i), left, full, term, job.row + i);
    else load_box(to.left.at(0, 0), left, full, job.row, term);
    if constexpr (FLIP_RIGHT)
      UNROLL for (int i = 0; i < PAIRED_COLUMNS; i += 64) {
        if (!narrow || i == 64 * rank) load_box_for_pair(to.right.at(0, own + i), right, full, term, column + i);
      }
    else if (!narrow || step % 2 == rank) load_box_for_pair(to.right.at(own, 0), right, full, column, term);
  }
};

// If the last squares would leave half of the clusters idle, each becomes two narrow jobs.
template <class A>
struct Halving : Dense<A> {
  using Dense<A>::Dense;

  DEVICE Job job(u32 number) const {
    const u32 squares = this->down * u32(this->a.across), clusters = gridDim.x / 2, rest = squares % clusters;
    const u32 whole = 2 * rest <= clusters ? squares - rest : squares, halves = number - smaller(number, whole);
    Job job = Dense<A>::job(number - halves + halves / 2);
    job.narrow = number >= whole, job.column += halves % 2 * PAIRED_COLUMNS;
    return job;
  }

  template <class Stage>
  DEVICE void load(const Job& job, int step, Stage& to, Barrier& full) const {
    Dense<A>::load(job, step, to, full, job.narrow);
  }
};

template <class A> constexpr bool HALVES<Halving<A>> = true;

// y = the product + `addend`, which may be absent, y itself, or a bias with rows 0 apart. A
// float32 y has no addend but itself.
template <class A>
struct Storing : InRegisters {
  static constexpr bool WIDE = sizeof(ITEM(A::y)) == 4, ADDS = PRESENT(A::addend);

  const A& a;
  int row, column;
  Pack<typename A::T, 8> addend[2][8] = {};  // unset, it would hold registers throughout the kernel

  DEVICE Storing(const A& a, const Job& job, int row)
      : a(a), row(job.result_row + row), column(job.column) {}

  DEVICE int room(int h) const { return row + 8 * h < a.y.shape[0] ? a.y.shape[1] - column : 0; }

  DEVICE void early() {
    if constexpr (ADDS && !WIDE)
      UNROLL for (int h = 0; h < 2; ++h) UNROLL for (int run = 0; run < 8; ++run)
        if (const int own = 32 * run + threadIdx.x % 4 * 8; own < room(h))
          load_once(addend[h][run].word, a.addend.at(row + 8 * h, column + own));
  }

  DEVICE void late() {
    if constexpr (ADDS && !WIDE)
      UNROLL for (int i = 0; i < 16; ++i) transpose_in_fours(addend[i / 8][i % 8].word);
  }

  template <int N>
  DEVICE void finish(const Strip<N>& sums, int) const {
    UNROLL for (int h = 0; h < 2; ++h) {
      auto* const to = a.y.at(row + 8 * h, column);
      if constexpr (ADDS && WIDE) {
        UNROLL for (int i = 0; i < N; ++i)
          if (8 * i < room(h))
            add_pair(to + 8 * i + threadIdx.x % 4 * 2, sums[i][2 * h], sums[i][2 * h + 1]);
      } else {
        store_row<N>(to, room(h), [&](int i, int e) {
          return ADDS ? sums[i][2 * h + e] + addend[h][i / 4][i % 4 * 2 + e] : sums[i][2 * h + e];
        });
      }
    }
  }
};
