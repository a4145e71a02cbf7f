// The thin products of LoRA. Each launch serves several parts, whose blocks `a.sizes` counts.
#include "warp_products.cuh"

struct Place { int part; i64 block; };

template <class A>
DEVICE Place place(const A& a) {
  Place at{0, blockIdx.x};
  while (at.block >= a.sizes[at.part]) at.block -= a.sizes[at.part++];
  return at;
}

// to = from * scale, starting at the column `first`, with zeros all around.
KERNEL(lay_out_factors) {
  const auto [part, block] = place(a);
  const auto& from = a.from[part];
  const auto& to = a.to[part];
  const u32 packs = (to.shape[1] + 7) / 8;
  const i64 index = block * A::THREADS + threadIdx.x, row = index / packs, column = index % packs * 8;
  if (row >= to.shape[0]) return;
  float values[8];
  UNROLL for (int j = 0; j < 8; ++j) {
    const i64 own = column + j - a.first[part];
    const bool inside = row < from.shape[0] && own >= 0 && own < from.shape[1];
    values[j] = inside ? to_float(*from.at(row, own)) * a.scale[part] : 0.0f;
  }
  Pack<typename A::T, 8>::of(values).store(to.at(row, column));
}

// A tile in shared memory. Eight rows of a column lie in different banks: wide rows are swizzled,
// since copies to padded ones are slower.
template <class T, int OUTER, int TERMS, bool FLIPPED>
struct Slab {
  static constexpr int ROWS = FLIPPED ? TERMS : OUTER, COLUMNS = FLIPPED ? OUTER : TERMS;
  static constexpr bool SWIZZLED = COLUMNS % 64 == 0;
  T items[ROWS][COLUMNS + 8 * !SWIZZLED];

  static DEVICE int place(int row, int column) { return column ^ SWIZZLED * (row % 8 * 8); }

  // 16 x 16 values, whose second quarter lies 8 further along the outer axis, or along the terms.
  DEVICE void read(u32 (&to)[4], int outer, int term, bool outer_first) const {
    const int lane = threadIdx.x % 32, second = lane / 8 % 2 * 8, third = lane / 16 * 8;
    outer += outer_first ? second : third, term += outer_first ? third : second;
    if constexpr (FLIPPED) load_matrices_transposed(to, &items[term + lane % 8][place(lane, outer)]);
    else load_matrices(to, &items[outer + lane % 8][place(lane, term)]);
  }

  // A thread's part in copying a matrix into such tiles, along its terms. Outside it are zeros.
  template <int THREADS>
  struct Copier {
    static constexpr int LANES = COLUMNS / 8, PASS = THREADS / LANES;
    static_assert(PASS % 8 == 0, "a thread's rows have the same swizzle");
    const int row = threadIdx.x / LANES, column = threadIdx.x % LANES * 8;
    const T* from;
    i64 pitch;
    int rows, columns;  // from this thread's place on

    template <class Matrix>
    DEVICE Copier(const Matrix& matrix, i64 first) : pitch(matrix.stride[0]) {
      const i64 top = row + first * !FLIPPED, left = column + first * FLIPPED;
      from = matrix.at(top, left), rows = matrix.shape[0] - top, columns = matrix.shape[1] - left;
    }

    DEVICE void next(Slab& to) {
      UNROLL for (int i = 0; i < ROWS; i += PASS)
        if (ROWS % PASS == 0 || row + i < ROWS)
          copy_async(&to.items[row + i][place(row, column)], from + i * pitch, i < rows && columns > 0 ? 16 : 0);
      from += FLIPPED ? TERMS * pitch : TERMS, (FLIPPED ? rows : columns) -= TERMS;
    }
  };
};

// out[outer, ranks] (+)= wide[outer, terms] thin[ranks, terms]^T. If FLIPPED, both operands are
// stored with a row for each term.
//
// Bytes  The wide matrix of each part, once.
// Work   A block takes OUTER places of it. Its warps share each step's terms, and their results
//        are added in their own order.
KERNEL(thin_product) {
  using T = typename A::T;
  constexpr int OUTER = A::OUTER, RANKS = A::RANKS, TERMS = A::TERMS, STAGES = A::STAGES;
  constexpr int STRIPS = OUTER / 32, SLICES = A::THREADS / 32 / STRIPS;
  using Wide = Slab<T, OUTER, TERMS, A::FLIPPED>;
  using Thin = Slab<T, RANKS, TERMS, A::FLIPPED>;
  struct Stage { Wide wide; Thin thin; };
  using Totals = float[SLICES][RANKS][OUTER + 4];
  static_assert(STAGES * sizeof(Stage) <= A::SHARED && sizeof(Totals) <= A::SHARED && TERMS % (16 * SLICES) == 0);
  Stage* const stages = shared_memory<Stage>();

  const auto [part, block] = place(a);
  const int steps = (a.wide[part].shape[!A::FLIPPED] + TERMS - 1) / TERMS;
  typename Wide::template Copier<A::THREADS> wide(a.wide[part], block * OUTER);
  typename Thin::template Copier<A::THREADS> thin(a.thin[part], 0);
  const auto fetch = [&](u32 step) {
    if (step < steps) wide.next(stages[step % STAGES].wide), thin.next(stages[step % STAGES].thin);
    commit_copies();
  };

  const int strip = threadIdx.x / 32 % STRIPS * 32, slice = threadIdx.x / 32 / STRIPS;
  float sums[2][RANKS / 8][4] = {};
  for (int step = 0; step < STAGES - 1; ++step) fetch(step);
  for (u32 step = 0; step < steps; ++step) {
    wait_copies<STAGES - 2>();
    __syncthreads();
    fetch(step + STAGES - 1);
    const Stage& from = stages[step % STAGES];
    UNROLL for (int k = 0; k < TERMS; k += 16 * SLICES) {
      u32 left[2][4], right[4];
      UNROLL for (int m = 0; m < 2; ++m) from.wide.read(left[m], strip + 16 * m, k + 16 * slice, true);
      UNROLL for (int n = 0; n < RANKS / 8; n += 2)
        from.thin.read(right, 8 * n, k + 16 * slice, false), multiply<T>(sums, n, left, right);
    }
  }

  Totals& totals = *shared_memory<Totals>();
  __syncthreads();
  UNROLL for (int m = 0; m < 2; ++m) UNROLL for (int n = 0; n < RANKS / 8; ++n)
    UNROLL for (int e = 0; e < 4; ++e)
      totals[slice][8 * n + own_column() + e % 2][strip + 16 * m + own_row() + e / 2 * 8] = sums[m][n][e];
  __syncthreads();
  const auto out = a.out[part];
  const bool by_ranks = out.stride[1] == 1;
  UNROLL for (int i = 0; i < OUTER * RANKS; i += A::THREADS) {
    const int at = i + threadIdx.x;
    const int rank = by_ranks ? at % RANKS : at / OUTER, outer = by_ranks ? at / RANKS : at % OUTER;
    if (at >= OUTER * RANKS || rank >= out.shape[1] || block * OUTER + outer >= out.shape[0]) continue;
    auto* const to = out.at(block * OUTER + outer, rank);
    float sum = 0;
    UNROLL for (const auto& own : totals) sum += own[rank][outer];
    store_float(to, sum + (A::ADDS ? to_float(*to) : 0.0f));
  }
}
