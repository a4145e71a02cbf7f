// Attention for many queries, on Hopper: out = softmax(cap(q k^T scale) + mask) v.
//
// Bytes  q in and out out once. k and v once for each task, mostly from L2.
// Work   A task is 64 tokens of one head for each consumer warpgroup. One block stays on each
//        multiprocessor, and producer warps feed it q, k, v and with MASK_TILES the mask. A step
//        starts the scores of one tile of keys and the mixing of the tile before, also from one
//        task to the next, and finds the weights while the tensor cores work. The warpgroups take
//        turns to start.
//
//        Three warpgroups' rows are not whole tiles of keys. So the task that lacks rows is a
//        sequence's first, which sees the fewest keys, and a warpgroup skips a last tile that it
//        can't see.
#include "pipeline.cuh"
#include "softmax.cuh"

template <class A>
struct Buffers {
  Panels<ITEM(A::q), 64 * A::GROUPS, A::DIM> q[A::Q_STAGES];
  Panels<ITEM(A::q), A::KEYS, A::DIM> k[A::STAGES];
  Panels<ITEM(A::q), A::KEYS, A::V_DIM> v[A::STAGES];
  Several<Panels<ITEM(A::q), 64 * A::GROUPS, A::KEYS>, A::MASK_TILES ? A::STAGES : 0> mask;
  Pipeline<A::Q_STAGES> q_ring;
  Pipeline<A::STAGES> k_ring, v_ring, mask_ring;
};

// The sections' tasks rise and fall in length in turn, and blocks are dealt them back and forth,
// which evens out their work.
template <class A>
struct Task {
  static constexpr int ROWS = 64 * A::GROUPS;
  static constexpr bool RAGGED = ROWS % A::KEYS;
  Span span;
  int head;

  static DEVICE u32 index(u32 round) {
    return round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
  }

  static DEVICE bool exists(const A& a, u32 round) {
    return index(round) < u32(a.all_heads) * Span::tiles(a);
  }

  static DEVICE Task of(const A& a, u32 round) {
    const u32 tiles = Span::tiles(a), heads = a.q.shape[2];
    const Turn turn = Turn::of(index(round), tiles, a.section, a.all_heads);
    const u32 rank = (u32(a.sections) - turn.section) % 2 ? turn.rank : tiles - 1 - turn.rank;
    return {Span::ranked(a, turn.head / heads, rank), int(turn.head % heads)};
  }

  // It may be negative.
  DEVICE int row() const {
    const int lacking = A::GROUPS - 1 - u32(span.tokens - 1) / 64 % A::GROUPS;
    return span.tile * ROWS - RAGGED * 64 * lacking;
  }

  DEVICE Queries<A> queries(const A& a) const { return {span, a, head, 1}; }

  // What the warpgroups from `first` to `last` see. One before row 0 counts as the next.
  DEVICE Range range(const A& a, int first = 0, int last = A::GROUPS - 1) const {
    if constexpr (!RAGGED) return queries(a).range(row(), ROWS);
    const int top = larger(row() + 64 * first, 0);
    return queries(a).range(top, larger(row() + 64 * last, 0) + 64 - top);
  }
};

// Calls load(task, turn, key) for each tile of keys. Even a task that sees nothing has one.
template <class A, class Load>
DEVICE void each_tile(const A& a, Load load) {
  for (u32 round = 0, turn = 0; Task<A>::exists(a, round); ++round) {
    const Task<A> task = Task<A>::of(a, round);
    const Range range = task.range(a);
    int key = range.begin / A::KEYS * A::KEYS;
    do load(task, turn++, key);
    while ((key += A::KEYS) < range.end);
  }
}

template <class A>
DEVICE void produce(const A& a, Buffers<A>& buffers, int warp) {
  const auto load_keys = [&](auto& tiles, const TensorMap& map, auto& ring) {
    each_tile(a, [&](const Task<A>& task, u32 turn, int key) {
      tiles[turn % A::STAGES].load(map, ring.acquire(turn), 0, task.span.batch,
                                   task.span.first_key + key, u32(task.head) / u32(a.group));
    });
  };
  if (warp == 0) for (u32 round = 0; Task<A>::exists(a, round); ++round) {
    const Task<A> task = Task<A>::of(a, round);
    buffers.q[round % A::Q_STAGES].load(a.q_map, buffers.q_ring.acquire(round), 0, task.span.batch,
                                        task.span.first_token + task.row(), task.head);
  }
  if (warp == 1) load_keys(buffers.k, a.k_map, buffers.k_ring);
  if (warp == 2) load_keys(buffers.v, a.v_map, buffers.v_ring);
  if constexpr (A::MASK_TILES) if (warp == 3) each_tile(a, [&](const auto& task, u32 turn, int key) {
    buffers.mask[turn % A::STAGES].load(a.mask_map, buffers.mask_ring.acquire(turn), key,
                                        a.mask.stride[0] ? task.span.batch : 0, task.row(),
                                        a.mask.stride[2] ? task.head : 0);
  });
}

template <class A>
struct Consumer {
  using T = ITEM(A::q);
  using Scores = float[A::KEYS / 8][4];

  const A& a;
  Buffers<A>& buffers;
  const int warp;   // among the consumers
  u32 turn = 0;     // of the tile whose scores come next
  u32 skipped = 0;  // tiles since the one that `weights` belong to
  Softmax<A> softmax = {};
  u32 q[A::HOLD_Q ? A::DIM / 16 : 1][4] = {}, weights[A::KEYS / 16][4] = {};
  float o[A::V_DIM / 8][4] = {};

  DEVICE void take_queries(u32 round) {
    buffers.q_ring.wait(round);
    if constexpr (A::HOLD_Q) buffers.q[round % A::Q_STAGES].read(q, 16 * warp);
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
    if constexpr (PRESENT(a.lengths) || PRESENT(a.table))
      if (live < A::KEYS) buffers.v[turn % A::STAGES].clear_from(live, 1 + A::GROUPS + warp / 4);
  }

  // `Softmax::adjust`, with the mask from shared memory.
  DEVICE void adjust(Scores& s) {
    buffers.mask_ring.wait(turn);
    UNROLL for (int k = 0; k < A::KEYS / 16; ++k) {
      Pack<T, 8> mask;
      buffers.mask[turn % A::STAGES].read(mask.word, 16 * warp, 16 * k);
      UNROLL for (int j = 0; j < 8; ++j) {
        float& x = s[2 * k + j / 4][j % 4];
        x = masked(score_of(a, x), mask[j]);
      }
    }
    buffers.mask_ring.release_after_reads(turn);
  }

  DEVICE void start_mixing() {
    const auto& v = buffers.v[(turn - 1 - skipped) % A::STAGES];
    begin_products();
    UNROLL for (int k = 0; k < A::KEYS / 16; ++k)
      wgmma<true>(T{}, o, weights[k], v.operand(16 * k, 0));
    commit_products();
  }

  DEVICE void wait_for_turn() const { sync_at(1 + warp / 4, 256); }
  DEVICE void pass_turn() const { arrive_at(1 + (warp / 4 + 1) % A::GROUPS, 256); }

  // Finds the weights of the keys from `key` on and, if MIX, adds the tile before to `o`. Says
  // whether `o` then needs rescaling.
  template <bool MIX>
  DEVICE bool step(const Queries<A>& queries, int row, int key, bool cut, u32 round, bool frees_q) {
    Scores scores[1], &s = scores[0];
    buffers.k_ring.wait(turn);
    wait_for_turn();
    pin(o);
    start_scores(s, round);
    if constexpr (MIX) start_mixing();
    pass_turn();
    wait_products<MIX>();
    pin(s);
    buffers.k_ring.release(turn);
    if (frees_q) buffers.q_ring.release(round);
    if constexpr (A::MASK_TILES) adjust(s);
    else softmax.adjust(scores, queries, row, key);
    if (cut) softmax.hide(scores, queries, row, key);
    const bool rose = softmax.raise_seldom(a, s);
    softmax.weigh(a, s);
    pin(s);
    // The branch in this wait also stops the assembler from lifting the next above the weighing.
    wait_for_values(queries.length - key);
    if constexpr (MIX) {
      wait_products<0>();
      pin(o);
      buffers.v_ring.release(turn - 1 - skipped);
    }
    UNROLL for (int k = 0; k < A::KEYS / 16; ++k) as_operand<T>(weights[k], s, k);
    UNROLL for (auto& operand : weights) UNROLL for (u32& word : operand) forget(word);
    ++turn, skipped = 0;
    return rose;
  }

  DEVICE void skip() {
    static_assert(A::STAGES > 2 && !A::MASK_TILES, "the tile before stays until the next has come");
    buffers.k_ring.wait(turn), buffers.v_ring.wait(turn);
    wait_for_turn(), pass_turn();
    buffers.k_ring.release(turn), buffers.v_ring.release(turn);
    ++turn, skipped = 1;
  }

  DEVICE void run() {
    if (warp / 4 == A::GROUPS - 1) pass_turn();
    Task<A> task = {};
    for (u32 round = 0; Task<A>::exists(a, round); ++round) {
      const Task<A> before = task;
      const Softmax<A> sums = softmax;
      task = Task<A>::of(a, round), softmax = {};
      const Queries<A> queries = task.queries(a);
      const Range range = task.range(a, warp / 4, warp / 4);
      const int row = task.row() + 16 * warp;
      int key = task.range(a).begin / A::KEYS * A::KEYS;
      const auto last = [&] { return key + A::KEYS >= range.end; };
      const auto cut = [&] { return range.cuts(key, A::KEYS); };
      take_queries(round);
      if (round == 0) {
        step<false>(queries, row, key, cut(), round, A::HOLD_Q || last());
      } else {
        step<true>(queries, row, key, cut(), round, A::HOLD_Q || last());
        sums.finish(o, before.queries(a), before.row() + 16 * warp);
        UNROLL for (auto& part : o) UNROLL for (float& x : part) x = 0;
      }
      for (key += A::KEYS; key < range.end; key += A::KEYS) {
        const bool rose = step<true>(queries, row, key, cut(), round, !A::HOLD_Q && last());
        if (lanes_where(rose)) softmax.rescale(o);
      }
      if constexpr (Task<A>::RAGGED) if (shuffle(int(key < task.range(a).end), 0)) skip();
    }
    pin(o);
    start_mixing();
    wait_products<0>();
    pin(o);
    softmax.finish(o, task.queries(a), task.row() + 16 * warp);
  }
};

KERNEL(attention_prefill_hopper) {
  Buffers<A>& buffers = *shared_memory<Buffers<A>>();
  const int warp = warp_index();
  if constexpr (PRESENT(a.table)) if (!Task<A>::exists(a, 0)) return;
  if (threadIdx.x == 0) {
    buffers.q_ring.init(1, 4 * A::GROUPS);
    buffers.k_ring.init(1, 4 * A::GROUPS);
    buffers.v_ring.init(1, 4 * A::GROUPS);
    buffers.mask_ring.init(1, 4 * A::GROUPS);
    fence_shared();
  }
  __syncthreads();
  if (warp < 4) {
    lower_registers<A::GROUPS == 2 ? 24 : 32>();
    if (threadIdx.x % 32 == 0) produce(a, buffers, warp);
  } else {
    raise_registers<A::GROUPS == 2 ? 240 : 160>();
    Consumer<A>{a, buffers, warp - 4}.run();
  }
}
