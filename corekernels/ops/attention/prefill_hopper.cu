// Attention for many queries, on Hopper: out = softmax(cap(q k^T scale) + mask) v.
//
// Bytes  q in and out out once. k and v once for each task, mostly from L2.
// Work   A task is 64 tokens of one head for each consumer warpgroup. One block stays on each
//        multiprocessor, and three producer warps feed it q, k and v. A step starts the scores
//        of one tile of keys and the mixing of the tile before, also from one task to the next,
//        and finds the weights while the tensor cores work. The warpgroups take turns to start.
#include "pipeline.cuh"
#include "softmax.cuh"

template <class A>
struct Buffers {
  Panels<ITEM(A::q), 64 * A::GROUPS, A::DIM> q[A::Q_STAGES];
  Panels<ITEM(A::q), A::KEYS, A::DIM> k[A::STAGES], v[A::STAGES];
  Pipeline<A::Q_STAGES> q_ring;
  Pipeline<A::STAGES> k_ring, v_ring;
};

// Heads go in sections whose keys fit in L2. Within a section tasks are sorted by length, rising
// and falling in turn, and blocks are dealt them back and forth, which evens out their work.
template <class A>
struct Task {
  static constexpr int ROWS = 64 * A::GROUPS;
  int batch, head, row;

  static DEVICE u32 index(u32 round) {
    return round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
  }

  static DEVICE bool exists(const A& a, u32 round) {
    return index(round) < u32(a.all_heads) * u32(a.tiles);
  }

  static DEVICE Task of(const A& a, u32 round) {
    const u32 tiles = a.tiles, size = u32(a.section) * tiles, heads = a.q.shape[2];
    const u32 section = index(round) / size, within = index(round) - section * size;
    const u32 first = section * u32(a.section);
    const u32 count = smaller(u32(a.section), u32(a.all_heads) - first);
    const u32 level = within / count, head = first + within % count;
    const u32 tile = (u32(a.sections) - section) % 2 ? tiles - 1 - level : level;
    return {int(head / heads), int(head % heads), int(tile * ROWS)};
  }

  DEVICE Queries<A> queries(const A& a) const { return Queries<A>(a, batch, head, 1); }
};

template <class A>
DEVICE void produce(const A& a, Buffers<A>& buffers, int warp) {
  const auto load = [](auto& tile, const TensorMap& map, Barrier& full, auto... index) {
    arrive_expecting(full, sizeof(tile));
    UNROLL for (int i = 0; i < A::DIM / 64; ++i)
      load_box(tile.panel[i], map, full, index..., 64 * i);
  };
  auto& ring = warp == 1 ? buffers.k_ring : buffers.v_ring;
  auto* tiles = warp == 1 ? buffers.k : buffers.v;
  for (u32 round = 0, turn = 0; Task<A>::exists(a, round); ++round) {
    const Task<A> task = Task<A>::of(a, round);
    if (warp == 0) {
      load(buffers.q[round % A::Q_STAGES], a.q_map, buffers.q_ring.acquire(round), task.batch,
           task.row, task.head);
      continue;
    }
    const KeyRange range = task.queries(a).range(task.row, task.ROWS);
    const int head = u32(task.head) / u32(a.group);
    int key = range.begin / A::KEYS * A::KEYS;
    do {  // even a task that sees nothing has one tile
      load(tiles[turn % A::STAGES], warp == 1 ? a.k_map : a.v_map, ring.acquire(turn), task.batch,
           key, head);
      ++turn, key += A::KEYS;
    } while (key < range.end);
  }
}

template <class A>
struct Consumer {
  using T = ITEM(A::q);
  using Scores = float[A::KEYS / 8][4];

  const A& a;
  Buffers<A>& buffers;
  const int warp;  // among the consumers
  u32 turn = 0;    // of the tile whose scores come next
  Softmax<A> softmax = {};
  u32 q[A::HOLD_Q ? A::DIM / 16 : 1][4] = {}, weights[A::KEYS / 16][4] = {};
  float o[A::DIM / 8][4] = {};

  DEVICE void take_queries(u32 round) {
    buffers.q_ring.wait(round);
    if constexpr (A::HOLD_Q) {
      const int row = 16 * warp + threadIdx.x % 16, column = threadIdx.x % 32 / 16 * 8;
      UNROLL for (int d = 0; d < A::DIM / 16; ++d)
        load_matrices(q[d], buffers.q[round % A::Q_STAGES].at(row, 16 * d + column));
    }
  }

  DEVICE void start_scores(Scores& s, u32 round) {
    const auto& shared_q = buffers.q[round % A::Q_STAGES];
    const auto& k = buffers.k[turn % A::STAGES];
    begin_products();
    UNROLL for (int d = 0; d < A::DIM; d += 16) {
      if constexpr (A::HOLD_Q) wgmma(T{}, s, q[d / 16], k.operand(0, d), d > 0);
      else wgmma(T{}, s, shared_q.operand(warp / 4 * 64, d), k.operand(0, d), d > 0);
    }
    commit_products();
  }

  // A weight of 0 would not cancel a NaN beyond the length, so each warpgroup clears those values.
  DEVICE void wait_for_values(int live) {
    buffers.v_ring.wait(turn);
    if constexpr (PRESENT(a.lengths)) if (live < A::KEYS) {
      for (auto& panel : buffers.v[turn % A::STAGES].panel)
        for (int i = 8 * live + threadIdx.x % 128; i < 8 * A::KEYS; i += 128)
          Pack<T, 8>{}.store(panel + 8 * i);
      fence_shared();
      sync_at(1 + A::GROUPS + warp / 4, 128);
    }
  }

  DEVICE void start_mixing() {
    const auto& v = buffers.v[(turn - 1) % A::STAGES];
    begin_products();
    UNROLL for (int k = 0; k < A::KEYS / 16; ++k)
      wgmma<true>(T{}, o, weights[k], v.operand(16 * k, 0));
    commit_products();
  }

  DEVICE void pass_turn() const {
    if constexpr (A::TURNS) arrive_at(1 + (warp / 4 + 1) % A::GROUPS, 256);
  }

  // Finds the weights of the keys from `key` on and, if MIX, adds the tile before to `o`. Says
  // whether `o` then needs rescaling.
  template <bool MIX>
  DEVICE bool step(const Queries<A>& queries, int row, int key, bool cut, u32 round, bool frees_q) {
    Scores scores[1], &s = scores[0];
    buffers.k_ring.wait(turn);
    if constexpr (A::TURNS) sync_at(1 + warp / 4, 256);
    pin(o);
    start_scores(s, round);
    if constexpr (MIX) start_mixing();
    pass_turn();
    wait_products<MIX>();
    pin(s);
    buffers.k_ring.release(turn);
    if (frees_q) buffers.q_ring.release(round);
    softmax.hide(scores, queries, row, key, cut);
    const bool rose = softmax.raise(a, s);
    softmax.weigh(a, s);
    pin(s);
    // The branch in this wait also stops the assembler from lifting the next above the weighing.
    wait_for_values(queries.length - key);
    if constexpr (MIX) {
      wait_products<0>();
      pin(o);
      buffers.v_ring.release(turn - 1);
    }
    UNROLL for (int k = 0; k < A::KEYS / 16; ++k) as_operand<T>(weights[k], s, k);
    UNROLL for (auto& operand : weights) UNROLL for (u32& word : operand) forget(word);
    ++turn;
    return rose;
  }

  DEVICE void run() {
    if (warp / 4 == A::GROUPS - 1) pass_turn();
    Task<A> task = {};
    for (u32 round = 0; Task<A>::exists(a, round); ++round) {
      const Task<A> before = task;
      const Softmax<A> sums = softmax;
      task = Task<A>::of(a, round), softmax = {};
      const Queries<A> queries = task.queries(a);
      const KeyRange range = queries.range(task.row, task.ROWS);
      const int row = task.row + 16 * warp;
      int key = range.begin / A::KEYS * A::KEYS;
      const auto last = [&] { return key + A::KEYS >= range.end; };
      const auto cut = [&] { return range.cuts(key, A::KEYS); };
      take_queries(round);
      if (round == 0) {
        step<false>(queries, row, key, cut(), round, A::HOLD_Q || last());
      } else {
        step<true>(queries, row, key, cut(), round, A::HOLD_Q || last());
        sums.finish(o, before.queries(a), before.row + 16 * warp);
        UNROLL for (auto& part : o) UNROLL for (float& x : part) x = 0;
      }
      for (key += A::KEYS; key < range.end; key += A::KEYS) {
        const bool rose = step<true>(queries, row, key, cut(), round, !A::HOLD_Q && last());
        if (lanes_where(rose)) softmax.rescale(o);
      }
    }
    pin(o);
    start_mixing();
    wait_products<0>();
    pin(o);
    softmax.finish(o, task.queries(a), task.row + 16 * warp);
  }
};

KERNEL(attention_prefill_hopper) {
  Buffers<A>& buffers = *shared_memory<Buffers<A>>();
  const int warp = warp_index();
  if (threadIdx.x == 0) {
    buffers.q_ring.init(1, 4 * A::GROUPS);
    buffers.k_ring.init(1, 4 * A::GROUPS);
    buffers.v_ring.init(1, 4 * A::GROUPS);
    fence_shared();
  }
  __syncthreads();
  if (warp < 4) {
    lower_registers<A::GROUPS == 2 ? 24 : 32>();
    if (warp < 3 && threadIdx.x % 32 == 0) produce(a, buffers, warp);
  } else {
    raise_registers<A::GROUPS == 2 ? 240 : 160>();
    Consumer<A>{a, buffers, warp - 4}.run();
  }
}
