// The products of the fused linear cross entropy on Hopper, which read on the device how many rows
// of their chunk are live. Each is left right, in one of three roles:
//
//   LOGITS    x[live, hidden] weight[classes, hidden]^T
//   DX        g[live, classes] weight[classes, hidden]
//   DWEIGHT   g[live, classes]^T x[live, hidden]
//
// Work   A persistent cluster of two blocks takes a square, and each block half of its rows. One
//        thread fills a ring with boxes of 64 x 64, and sends its half of `right` to both blocks.
//        Two warpgroups multiply 64 rows each.
#include "pack.cuh"
#include "pipeline.cuh"
#include "reduce.cuh"

enum { LOGITS, DX, DWEIGHT };

template <class A>
DEVICE int live_rows(const A& a) {
  return larger(smaller(*a.count.data - a.first_row, a.height), i64(0));
}

// A job of a product is a TILE x TILE square of its result, or a share of that square's terms.
constexpr int TILE = 256, TERMS = 64, STAGES = 4;

// A thread's part of a square: columns 8 i + 2 (lane % 4) + e of two rows h, at [i][2 h + e].
using Square = float[TILE / 8][4];

DEVICE int tiles(i64 size, int tile = TILE) { return int((size + tile - 1) / tile); }

// Into how many shares the terms of dx go. It has few squares with very long sums, so a partly
// live chunk would leave most of the card idle. Each share takes `down` rows of squares.
template <class A>
DEVICE int shares_of_dx(const A& a, int down) {
  const int squares = down * tiles(a.columns), room = tiles(a.rows) / larger(down, 1);
  const auto time = [&](int shares) { return float(tiles(squares * shares, a.clusters)) / shares; };
  int best = 1;
  for (int shares = 2; shares <= smaller(room, tiles(a.terms, TERMS)); ++shares)
    if (time(shares) < 0.95f * time(best)) best = shares;
  return best;
}

template <class A>
struct Stages {
  using T = typename A::T;
  static constexpr bool FLIP_LEFT = A::ROLE == DWEIGHT, FLIP_RIGHT = A::ROLE != LOGITS;

  Panels<T, 64> left[STAGES][2];
  Panels<T, FLIP_RIGHT ? TERMS : TILE, FLIP_RIGHT ? TILE : TERMS> right[STAGES];
  Pipeline<STAGES> ring;
};

// Calls work(first row, first column, first term, end of the terms, first row of the result).
// Jobs that run together share the operand that does not fit in L2.
template <class A, class Work>
DEVICE void each_job(const A& a, Work work) {
  const int live = larger(live_rows(a), int(a.least_rows));
  const int down = tiles(A::ROLE == DWEIGHT ? a.rows : live), across = tiles(a.columns);
  const int steps = tiles(A::ROLE == DWEIGHT ? live : a.terms, TERMS);
  const int shares = steps == 0 ? 0 : A::ROLE == DX ? shares_of_dx(a, down) : 1;
  for (u32 job = blockIdx.x / 2; job < u32(down * across * shares); job += gridDim.x / 2) {
    const int share = job / u32(down * across), square = job % u32(down * across);
    const int m = A::ROLE == DWEIGHT ? square / across : square % down;
    const int n = A::ROLE == DWEIGHT ? square % across : square / down;
    const int row = m * TILE + blockIdx.x % 2 * (TILE / 2);
    work(row, n * TILE, steps * share / shares * TERMS, steps * (share + 1) / shares * TERMS,
         share * down * TILE + row);
  }
}

template <class A>
DEVICE void produce(const A& a, Stages<A>& s) {
  using S = Stages<A>;
  u32 turn = 0;
  each_job(a, [&](int row, int column, int first, int end, int) {
    for (int term = first; term < end; term += TERMS, ++turn) {
      Barrier& full = s.ring.acquire(turn);
      const int stage = turn % STAGES;
      arrive_expecting(full, sizeof(s.left[0]) + sizeof(s.right[0]));
      UNROLL for (int box = 0; box < 2; ++box) {
        const int m = row + 64 * box, own = 64 * (blockIdx.x % 2 * 2 + box), n = column + own;
        if constexpr (S::FLIP_LEFT) load_box(&s.left[stage][box], a.left, full, term, m);
        else load_box(&s.left[stage][box], a.left, full, m, term);
        auto& right = s.right[stage];
        if constexpr (S::FLIP_RIGHT) load_box_for_pair(right.at(0, own), a.right, full, term, n);
        else load_box_for_pair(right.at(own, 0), a.right, full, n, term);
      }
    }
  });
}

template <class Ending, class A>
DEVICE void consume(const A& a, Stages<A>& s, int warp) {
  using S = Stages<A>;
  using T = typename A::T;
  const int lane = threadIdx.x % 32, half_block = warp / 4;
  const auto release = [&](u32 turn) {
    if (lane < 2) arrive_in_block(s.ring.empty[turn % STAGES], lane);
  };
  u32 turn = 0;
  Square sums = {};
  each_job(a, [&](int, int left_column, int first, int end, int top) {
    Ending ending(a, top + 16 * warp + lane / 4, left_column);
    for (int term = first; term < end; term += TERMS, ++turn) {
      const int stage = turn % STAGES;
      s.ring.wait(turn);
      begin_products();
      UNROLL for (int k = 0; k < TERMS; k += 16)
        wgmma<S::FLIP_RIGHT, S::FLIP_LEFT>(
            T{}, sums, s.left[stage][half_block].operand(k * S::FLIP_LEFT, k * !S::FLIP_LEFT),
            s.right[stage].operand(k * S::FLIP_RIGHT, k * !S::FLIP_RIGHT), term > first || k > 0);
      commit_products();
      wait_products<1>();
      if (term > first) release(turn - 1);
    }
    wait_products<0>();
    pin(sums);
    release(turn - 1);
    ending.finish(sums);
  });
}

// Each thread makes an Ending(a, its first row, the square's first column) before a job, which can
// start loads, and calls its finish(Square&) after.
template <class Ending, class A>
DEVICE void multiply_live_rows(const A& a) {
  auto& s = *shared_memory<Stages<A>>();
  if (threadIdx.x == 0) s.ring.init(1, 2 * 8);
  fence_shared();
  cluster_arrive(), cluster_wait();
  const int warp = warp_index();
  if (warp < 4) {
    lower_registers<56>();
    if (threadIdx.x == 0) produce(a, s);
    __syncwarp();
  } else {
    raise_registers<224>();
    consume<Ending>(a, s, warp - 4);
  }
  cluster_arrive(), cluster_wait();  // the other block still signals this one's barriers
}
