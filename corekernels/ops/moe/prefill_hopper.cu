// A grouped product (grouped.cuh) for experts with many tokens each, on Hopper, in 16 bits.
//
// Work   Blocks are persistent. A job is a tile of 128 slots times 256 weight rows: 256 columns of
//        y, or 128 of `w` and 128 of `up`. The first warpgroup fills a ring of buffers, 64 terms
//        of the sum at a time: weights by box copies, and the scattered rows of x by its threads.
//        It runs ahead into the next job, which it claims from a counter because jobs differ in
//        length. Each of the other two warpgroups multiplies 64 of the slots.
#include "grouped.cuh"
#include "pipeline.cuh"
#include "reduce.cuh"

constexpr int SLOTS = 128, WEIGHT_ROWS = 256, TERMS = 64, STAGES = 4;
constexpr int LEAD = 2;  // steps before a job's last copy at which the next job is claimed

template <class T>
struct Buffers {
  Panels<T, WEIGHT_ROWS> w[STAGES];
  Panels<T, SLOTS> x[STAGES];
  Pipeline<STAGES> ring;
  Pipeline<2> announced;
  Words<4> jobs[2];  // a group, and the first column
};

// Calls work(group, first column) for each of this block's jobs. Before each, `next` gets a
// function by which one thread announces the job's number to all warps. Neighbouring jobs have the
// same tile or expert, so L2 serves most of their reads.
template <class A, class T, class Next, class Work>
DEVICE void each_job(const A& a, Buffers<T>& s, Next next, Work work) {
  using G = Group<A>;
  for (u32 turn = 0;; ++turn) {
    next([&](u32 job) {
      const u32 tile = job / u32(a.bands), band = job % u32(a.bands);
      const G group = tile < a.tiles.shape[0] ? G::of(a, tile) : G{};
      Barrier& full = s.announced.acquire(turn);
      s.jobs[turn % 2] = {{u32(group.expert), u32(group.start), u32(group.count),
                           band * (WEIGHT_ROWS >> G::GATED)}};
      arrive(full);
    });
    s.announced.wait(turn);
    const Words<4> job = shuffle(s.jobs[turn % 2], 0);
    s.announced.release(turn);
    if (job.word[2] == 0) return;
    work(G{int(job.word[0]), int(job.word[1]), int(job.word[2])}, int(job.word[3]));
  }
}

template <class A, class T>
DEVICE void produce(const A& a, Buffers<T>& s) {
  using G = Group<A>;
  const int r = threadIdx.x / 8, own = threadIdx.x % 8 * 8, terms = a.w.shape[2];
  const int claim_at = larger((terms - 1) / TERMS - LEAD, 0) * TERMS;
  u32 turn = 0, claimed = blockIdx.x - gridDim.x;
  const auto next = [&](auto announce) {
    if (threadIdx.x == 0) announce(gridDim.x + claimed);
    __syncwarp();
  };
  each_job(a, s, next, [&](const G& group, int first) {
    const T* rows[SLOTS / 16];
    UNROLL for (int i = 0; i < SLOTS / 16; ++i)
      rows[i] = group.x_row(a, smaller(16 * i + r, group.count - 1));
    for (int term = 0; term < terms; term += TERMS, ++turn) {
      Barrier& full = s.ring.acquire(turn);
      if (threadIdx.x == 0) {
        auto& w = s.w[turn % STAGES];
        arrive_expecting(full, sizeof(w));
        load_box(w.at(0, 0), a.first_half, full, group.expert, first, term);
        load_box(w.at(WEIGHT_ROWS / 2, 0), a.second_half, full, group.expert,
                 first + (G::GATED ? 0 : WEIGHT_ROWS / 2), term);
        if (term == claim_at) claimed = atomicAdd(a.claims.data, 1);
      }
      const int left = larger(terms - term - own, 0), bytes = smaller(left, 8) * sizeof(T);
      T* to = s.x[turn % STAGES].at(r, own);
      UNROLL for (int i = 0; i < SLOTS / 16; ++i)
        copy_async(to + 16 * i * TERMS, rows[i] + (left ? term + own : 0),
                   16 * i + r < group.count ? bytes : 0);
      arrive_after_copies(full);
    }
  });
  commit_copies();
  wait_copies<0>();
}

template <class A, class T>
DEVICE void consume(const A& a, Buffers<T>& s, int warp) {
  using G = Group<A>;
  const int top = warp / 4 * 64, c = threadIdx.x % 4, slot = warp * 16 + threadIdx.x % 32 / 4;
  const int steps = (a.w.shape[2] + TERMS - 1) / TERMS;
  u32 turn = 0;
  float sums[WEIGHT_ROWS / 8][4] = {};
  each_job(a, s, [](auto) {}, [&](const G& group, int first) {
    if (group.count <= top) {
      for (int step = 0; step < steps; ++step, ++turn) {
        s.ring.wait(turn);
        __syncwarp();  // no lane may still wait when the buffer is filled again
        s.ring.release(turn);
      }
      return;
    }
    u32 rows[2];
    UNROLL for (int h = 0; h < 2; ++h)
      rows[h] = group.y_index(a, smaller(slot + 8 * h, group.count - 1));
    for (int step = 0; step < steps; ++step, ++turn) {
      s.ring.wait(turn);
      fence_shared();
      begin_products();
      UNROLL for (int k = 0; k < TERMS; k += 16)
        wgmma(T{}, sums, s.x[turn % STAGES].operand(top, k), s.w[turn % STAGES].operand(0, k),
              step > 0 || k > 0);
      commit_products();
      wait_products<1>();
      if (step > 0) s.ring.release(turn - 1);
    }
    wait_products<0>();
    pin(sums);
    s.ring.release(turn - 1);
    UNROLL for (u32& row : rows) forget(row);  // so that nothing waited for its load before now

    UNROLL for (int run = 0; run < (WEIGHT_ROWS >> G::GATED) / 32; ++run)
      UNROLL for (int h = 0; h < 2; ++h) {
        const auto value = [&](int tile, int e) {
          return group.finish(a, first + 8 * tile + 2 * c + e, sums[tile][2 * h + e],
                              sums[tile % 16 + 16][2 * h + e]);
        };
        Pack<T, 8> pack;
        UNROLL for (int i = 0; i < 4; ++i)
          pack.word[i] = round_pair(T{}, value(4 * run + i, 0), value(4 * run + i, 1));
        transpose_in_fours(pack.word);
        const int column = first + 32 * run + 8 * c;
        if (slot + 8 * h < group.count && column < a.y.shape[1])
          pack.store(a.y.at(rows[h], column));
      }
  });
}

KERNEL(moe_prefill_hopper) {
  auto& s = *shared_memory<Buffers<ITEM(a.x)>>();
  if (threadIdx.x == 0) s.ring.init(128 + 1, 8), s.announced.init(1, 12);
  fence_shared();
  __syncthreads();
  const int warp = warp_index();
  if (warp < 4) {
    lower_registers<72>();
    produce(a, s);
  } else {
    raise_registers<216>();
    consume(a, s, warp - 4);
  }
}
