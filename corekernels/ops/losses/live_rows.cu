// The fused linear cross entropy on Hopper, for live rows only. The tokens are put in order, live
// ones first, and each product reads on the device how many rows of its chunk are live.
#include "pack.cuh"
#include "pipeline.cuh"
#include "reduce.cuh"

// order = the live tokens in their own order, then the ignored ones; *count = how many are live.
KERNEL(order_live_rows) {
  int* slots = shared_memory<int>();
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  static_assert(A::THREADS == 32 * 32, "one lane for each warp's count");
  int before = 0;
  for (int first = 0; first < a.order.shape[0]; first += A::THREADS) {
    const int token = first + threadIdx.x;
    const bool exists = token < a.order.shape[0];
    const bool live = exists && *a.target.element(token) != a.ignore_index;
    const u32 votes = ballot(live);
    if (lane == 0) slots[warp] = __popc(votes);
    __syncthreads();
    const int count = slots[lane];
    const int rank = before + warp_reduce(lane < warp ? count : 0) + __popc(votes & ((1u << lane) - 1));
    if (exists) *a.order.at(live ? rank : a.order.shape[0] - 1 - (token - rank)) = token;
    before += warp_reduce(count);
    __syncthreads();
  }
  if (threadIdx.x == 0) *a.count.data = before;
}

template <class A>
DEVICE int live_rows(const A& a) { return larger(smaller(*a.count.data - a.first_row, a.height), i64(0)); }

// chunk = the live rows of x, then zeros.
KERNEL(gather_live_rows) {
  using P = Pack<ITEM(a.x), 8>;
  const bool live = blockIdx.x < u32(live_rows(a));
  const auto* from = a.x.at(*a.order.at(a.first_row + blockIdx.x));
  for (int column = 8 * threadIdx.x; column < a.x.shape[1]; column += 8 * A::THREADS)
    (live ? P::load(from + column) : P{}).store(a.chunk.at(blockIdx.x, column));
}

// A job of a product is a TILE x TILE square of its result, or a share of that square's terms.
constexpr int TILE = 256, TERMS = 64, STAGES = 4;

DEVICE int tiles(i64 size, int tile = TILE) { return int((size + tile - 1) / tile); }

// Into how many shares the terms of dx go. It has few squares with very long sums, so a partly
// live chunk would leave most of the card idle. Each share takes `down` squares' rows of `sums`.
template <class A>
DEVICE int shares_of_dx(const A& a, int down) {
  const int squares = down * tiles(a.sums.shape[1]), room = tiles(a.sums.shape[0]) / larger(down, 1);
  const auto time = [&](int shares) { return float(tiles(squares * shares, a.clusters)) / shares; };
  int best = 1;
  for (int shares = 2; shares <= smaller(room, tiles(a.terms, TERMS)); ++shares)
    if (time(shares) < 0.95f * time(best)) best = shares;
  return best;
}

// dx[token] = the sum of its shares, or zero for an ignored token.
KERNEL(scatter_live_rows) {
  const int live = live_rows(a), down = tiles(live);
  const int shares = blockIdx.x < u32(live) ? shares_of_dx(a, down) : 0;
  auto* to = a.dx.at(*a.order.at(a.first_row + blockIdx.x));
  for (int column = 4 * threadIdx.x; column < a.dx.shape[1]; column += 4 * A::THREADS) {
    float sums[4] = {};
    for (int share = 0; share < shares; ++share) {
      const auto part = Pack<float, 4>::load(a.sums.at(share * down * TILE + blockIdx.x, column));
      UNROLL for (int j = 0; j < 4; ++j) sums[j] += part[j];
    }
    Pack<ITEM(a.dx), 4>::of(sums).store(to + column);
  }
}

// sums = left right, or sums += left right, in one of three roles:
//
//   LOGITS    x[live, hidden] weight[classes, hidden]^T
//   DX        g[live, classes] weight[classes, hidden]
//   DWEIGHT   g[live, classes]^T x[live, hidden]
//
// Work   A persistent cluster of two blocks takes a square, and each block half of its rows. One
//        thread fills a ring with boxes of 64 x 64, and sends its half of `right` to both blocks.
//        Two warpgroups multiply 64 rows each.
enum { LOGITS, DX, DWEIGHT };

template <class A>
struct Stages {
  using T = typename A::T;
  static constexpr bool FLIP_LEFT = A::ROLE == DWEIGHT, FLIP_RIGHT = A::ROLE != LOGITS;

  Panels<T, 64> left[STAGES][2];
  Panels<T, FLIP_RIGHT ? TERMS : TILE, FLIP_RIGHT ? TILE : TERMS> right[STAGES];
  Pipeline<STAGES> ring;
};

// Calls work(first row, first column, first term, end of the terms, first row in `sums`). Jobs
// that run together share the operand that does not fit in L2.
template <class A, class Work>
DEVICE void each_job(const A& a, Work work) {
  // The first chunk always has a row, of zeros if need be, so that dweight gets written.
  const int live = larger(live_rows(a), int(a.first_row == 0 && A::ROLE != DX));
  const int down = tiles(A::ROLE == DWEIGHT ? a.sums.shape[0] : live), across = tiles(a.sums.shape[1]);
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
        load_box(&s.left[stage][box], a.left, full, S::FLIP_LEFT ? term : m, S::FLIP_LEFT ? m : term);
        if constexpr (S::FLIP_RIGHT) load_box_for_pair(s.right[stage].at(0, own), a.right, full, term, n);
        else load_box_for_pair(s.right[stage].at(own, 0), a.right, full, n, term);
      }
    }
  });
}

template <class A>
DEVICE void consume(const A& a, Stages<A>& s, int warp) {
  using S = Stages<A>;
  using T = typename A::T;
  constexpr bool NARROW = same<ITEM(a.sums), T>;
  const int lane = threadIdx.x % 32, half_block = warp / 4;
  const auto release = [&](u32 turn) {
    if (lane < 2) arrive_in_block(s.ring.empty[turn % STAGES], lane);
  };
  u32 turn = 0;
  float sums[TILE / 8][4] = {};
  each_job(a, [&](int, int left_column, int first, int end, int top) {
    const int row = top + 16 * warp + lane / 4, column = left_column + lane % 4 * (NARROW ? 8 : 2);
    const auto inside = [&](int h, int offset) {
      return row + 8 * h < a.sums.shape[0] && column + offset < a.sums.shape[1];
    };
    auto* const corner = a.sums.at(row, column);
    const auto place = [&](int h, int offset) { return corner + 8 * h * a.sums.stride[0] + offset; };
    Pack<T, 8> before[TILE / 32][2];
    if constexpr (NARROW && A::ADD) {
      UNROLL for (int run = 0; run < TILE / 32; ++run)
        UNROLL for (int h = 0; h < 2; ++h)
          before[run][h] = inside(h, 32 * run) ? Pack<T, 8>::load(place(h, 32 * run)) : Pack<T, 8>{};
    }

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

    UNROLL for (int run = 0; run < TILE / 32; ++run)
      UNROLL for (int h = 0; h < 2; ++h) {
        if constexpr (NARROW) {
          Pack<T, 8> pack{};
          if constexpr (A::ADD) pack = before[run][h], transpose_in_fours(pack.word);
          UNROLL for (int i = 0; i < 4; ++i) {
            const float low = sums[4 * run + i][2 * h], high = sums[4 * run + i][2 * h + 1];
            pack.word[i] = A::ADD ? round_pair(T{}, low + pack[2 * i], high + pack[2 * i + 1])
                                  : round_pair(T{}, low, high);
          }
          transpose_in_fours(pack.word);
          if (inside(h, 32 * run)) pack.store(place(h, 32 * run));
        } else {
          UNROLL for (int i = 4 * run; i < 4 * run + 4; ++i) {
            if (!inside(h, 8 * i)) continue;
            const float pair[2] = {sums[i][2 * h], sums[i][2 * h + 1]};
            if constexpr (A::ADD) add_pair(place(h, 8 * i), pair[0], pair[1]);
            else Pack<float, 2>::of(pair).store(place(h, 8 * i));
          }
        }
      }
  });
}

KERNEL(product_of_live_rows) {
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
    consume(a, s, warp - 4);
  }
  cluster_arrive(), cluster_wait();  // the other block still signals this one's barriers
}
