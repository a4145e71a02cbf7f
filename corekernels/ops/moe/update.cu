// AdamW on a stack of experts' weights, as the epilogue of the product that gives their gradients
// (moe_weight_gradient_hopper in backward.cu). The results have the bits of the two kernels in turn.
//
// Bytes  w, m and v in and out: 12 for a weight, against 16 with the gradient written and read.
// Work   A busy expert's tile takes the tensor cores, and an idle one's only memory. So half of the
//        blocks claim tiles from the busiest expert on, while the others start from the idlest.
//        Stores by box copies, and L2 hints or prefetches for w, m and v, are no faster.
#include "adamw.cuh"
#include "grouped.cuh"
#include "product_hopper.cuh"

// A job's `result_row` holds its expert's number of slots. The bits of `last` say whether it is the
// last to read its left and its right operand.
template <class A>
struct FromBothEnds {
  using Gatherer = NoGatherer;
  static constexpr int CLUSTER = 1;
  static constexpr bool GATHERED = false, CLAIMED = true, PACED = false, FLIP_LEFT = true, FLIP_RIGHT = true;

  const A& a;

  DEVICE FromBothEnds(const A& a) : a(a) {}

  DEVICE Job job(u32 number) const {
    const u32 down = tiles(a.w.shape[1], TILE_ROWS), across = tiles(a.w.shape[2], TILE_COLUMNS);
    const u32 each = down * across, all = each * u32(a.w.shape[0]);
    if (number >= all || reinterpret_cast<const Factors*>(a.factors.data)->skip) return {};
    const bool back = 2 * blockIdx.x >= gridDim.x;
    const u32 nth = atomicAdd(a.claims.data + 1 + back, 1), tile = back ? all - 1 - nth : nth;
    Job job{};
    const Run run = Run::of(a, job.part = *a.ranked.at(tile / each));
    job.steps = larger(tiles(run.count, TERMS), 1), job.first_step = run.count ? run.padded / TERMS : 0;
    job.result_row = run.count;
    // Long sums go down the columns, so that the wider operand is read again sooner.
    const bool long_sum = job.steps > 4;
    const u32 row = long_sum ? tile % down : tile % each / across, column = long_sum ? tile % each / down : tile % across;
    job.row = row * TILE_ROWS, job.rows = a.w.shape[1] - job.row, job.column = column * TILE_COLUMNS;
    job.last = (column == (back ? 0 : across - 1)) + 2 * (row == (back ? 0 : down - 1));
    return job;
  }

  template <class Stage>
  DEVICE void load(const Job& job, int step, Stage& to, Barrier& full) const {
    for (int i = 0; i < smaller(job.rows, TILE_ROWS); i += 64)
      load_box(Eviction::last(!(job.last & 1)), to.left.at(0, i), a.left, full, step * TERMS, job.row + i);
    UNROLL for (int i = 0; i < TILE_COLUMNS; i += 64)
      load_box(Eviction::last(!(job.last & 2)), to.right.at(0, i), a.right, full, step * TERMS, job.column + i);
  }
};

// The three arrays are laid out alike, without gaps.
template <class A>
struct Updating : Streamed {
  using T = typename A::T;
  using P = Pack<T, 8>;

  const A& a;
  Factors f;

  DEVICE Updating(const A& a) : a(a), f(*reinterpret_cast<const Factors*>(a.factors.data)) {}

  DEVICE void finish(const Job& job, int row, int column, P sums, const P (&old)[ARRAYS]) const {
    const bool exists = row < int(a.w.shape[1]) && column < int(a.w.shape[2]);
    const i64 at = (i64(job.part) * a.w.shape[1] + row) * int(a.w.shape[2]) + column;
    const u64 noise = f.noise<8>(at);
    float w[8], m[8], v[8];
    // Without slots, the box copies brought the rows of some other expert.
    UNROLL for (u32& pair : sums.word) pair = job.result_row ? pair : 0;
    f.advance_moments<A::STOCHASTIC>(sums, old[1], old[2], m, v);
    f.advance_weights<A::STOCHASTIC>(old[0], m, v, w);
    store_once(exists, a.m.data + at, P::of(m).word);
    store_once(exists, a.v.data + at, rounded<A::STOCHASTIC, T>(v, u32(noise >> 32)).word);
    store_once(exists, a.w.data + at, rounded<A::STOCHASTIC, T>(w, u32(noise)).word);
  }
};

KERNEL(moe_adamw) { HopperProduct<FromBothEnds<A>, Updating<A>, A>::run(a); }
