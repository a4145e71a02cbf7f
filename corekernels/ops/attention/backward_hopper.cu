// The gradients of attention, on Hopper. gradients.cuh has the formulas.
//
// Bytes  Each pass reads its own rows once, and the others once for each task, mostly from L2.
// Work   One block stays on each multiprocessor, and draws a pass's tasks by tickets until none
//        is left. A task is 64 rows for each of two consumer warpgroups. One producer warp
//        streams the others to both, and each has another that brings its own rows. A warpgroup
//        skips the tiles that it can't see, and does its arithmetic between products in flight.
#include "gradients.cuh"
#include "pipeline.cuh"

constexpr int GROUPS = 2;

template <class A, class Task>
struct Pass {
  using T = ITEM(A::q);
  static constexpr int TILE = Task::TILE, SIGNAL_BYTES = 1024;
  static constexpr bool BY_KEYS = Task::BY_KEYS, DX = Task::DX, DY = Task::DY;
  static constexpr bool HOLD = BY_KEYS ? A::HOLD_KEYS : A::HOLD_QUERIES;  // own rows in registers

  // The rings take the shared memory that the own rows leave. X' is needed for longer than Y'.
  static constexpr int OWN_BYTES = GROUPS * 128 * (A::DIM + DX * A::V_DIM);
  static constexpr int ROOM = A::SHARED - SIGNAL_BYTES - OWN_BYTES;
  static constexpr int X_BYTES = TILE * (2 * A::DIM + 4 * PLANES<A>), Y_BYTES = TILE * 2 * A::V_DIM;
  static constexpr int PAIRS = ROOM / (X_BYTES + Y_BYTES), MOST = A::STAGES;
  static constexpr int Y_STAGES = PAIRS < MOST ? PAIRS : MOST;
  static constexpr int FITTING = (ROOM - Y_STAGES * Y_BYTES) / X_BYTES;
  static constexpr int X_STAGES = FITTING < MOST ? FITTING : MOST;
  static_assert(X_STAGES >= 2 && Y_STAGES >= 1, "a tile of X' is released after the next has come");

  // Each pass has its own signals, and all share the buffers.
  struct Signals {
    Task tasks[2];
    Pipeline<2> task_ring;
    Pipeline<1> own_rings[GROUPS];
    Pipeline<X_STAGES> x_ring;
    Pipeline<Y_STAGES> y_ring;
  };
  struct Buffers {
    Panels<T, TILE, A::DIM> x[X_STAGES];
    Panels<T, TILE, A::V_DIM> y[Y_STAGES];
    Panels<T, 64, A::DIM> own_x[GROUPS];
    Several<Panels<T, 64, A::V_DIM>, DX ? GROUPS : 0> own_y;
    ColumnTerms<A, TILE> terms[X_STAGES];
  };
  static_assert(sizeof(Signals) <= 336 && SIGNAL_BYTES + sizeof(Buffers) <= A::SHARED);

  const A& a;
  const int number;
  Signals& signals = *reinterpret_cast<Signals*>(shared_memory<u8>() + 336 * number);
  Buffers& buffers = *reinterpret_cast<Buffers*>(shared_memory<u8>() + SIGNAL_BYTES);

  DEVICE void init() {
    signals.task_ring.init(1, 5 * GROUPS);
    for (auto& ring : signals.own_rings) ring.init(1, 4);
    signals.x_ring.init(BY_KEYS ? 33 : 1, 4 * GROUPS);
    signals.y_ring.init(1, 4 * GROUPS);
  }

  DEVICE Walk walk_of(const Task& task) const {
    return Walk::over<TILE>(task.range(a, task.tile * 64 * GROUPS, 64 * GROUPS));
  }

  // Queries are walked from the last, which all tasks of a head see, so they meet in L2.
  static DEVICE int tile_at(const Walk& walk, int i) {
    return BY_KEYS ? walk.first + walk.count - 1 - i : walk.first + i;
  }

  // Calls work(task, round) for each of the block's tasks. One with no head ends them.
  template <class Work>
  DEVICE void each_task(Work work) {
    for (u32 round = 0;; ++round) {
      signals.task_ring.wait(round);
      const Task& task = signals.tasks[round % 2];
      if (shuffle(task.head, 0) < 0) return;
      work(task, round);
      __syncwarp();
      signals.task_ring.release(round);
    }
  }

  DEVICE Task draw() const {
    const u32 tiles = Span::tiles<BY_KEYS>(a), heads = Task::heads(a);
    const u32 all_heads = u32(a.q.shape[0]) * heads;
    const u32 ticket = shuffle(threadIdx.x == 0 ? atomicAdd(a.tickets.at(number), 1) : 0, 0);
    if (ticket >= all_heads * tiles) return {{}, -1};
    const Turn turn = Turn::of(ticket, tiles, a.sections[BY_KEYS], all_heads);
    return {Span::ranked<BY_KEYS>(a, turn.head / heads, turn.rank), int(turn.head % heads)};
  }

  DEVICE void stream() {
    for (u32 round = 0, turn = 0;; ++round) {
      Barrier& told = signals.task_ring.acquire(round);
      const Task task = draw();
      if (threadIdx.x == 0) signals.tasks[round % 2] = task, arrive(told);
      if (task.head < 0) return;
      const Walk walk = walk_of(task);
      for (int i = 0; i < walk.count; ++i)
        for (int which = 0; which < task.other_heads(a); ++which, ++turn)
          stream_tile(task, tile_at(walk, i) * TILE, which, turn);
    }
  }

  DEVICE void stream_tile(const Task& task, int other, int which, u32 turn) {
    const int token = task.first_other() + other, head = task.other_head(a, which);
    Barrier& x_full = signals.x_ring.acquire(turn);
    __syncwarp();
    if (threadIdx.x == 0)
      buffers.x[turn % X_STAGES].load(BY_KEYS ? a.q_tiles : a.k_tiles, x_full, 0, task.batch, token,
                                      head);
    if constexpr (BY_KEYS) {
      task.template fetch_terms<32>(a, buffers.terms[turn % X_STAGES], other, which);
      arrive_after_copies(x_full);
    }
    if (threadIdx.x == 0)
      buffers.y[turn % Y_STAGES].load(BY_KEYS ? a.dout_tiles : a.v_tiles,
                                      signals.y_ring.acquire(turn), 0, task.batch, token, head);
    __syncwarp();
  }

  DEVICE void bring_own_rows(int group) {
    each_task([&](const Task& task, u32 round) {
      if (threadIdx.x % 32) return;
      const int token = task.first_own() + (task.tile * GROUPS + group) * 64;
      Barrier& full = signals.own_rings[group].acquire(round);
      arrive_expecting(full, OWN_BYTES / GROUPS);
      buffers.own_x[group].start(BY_KEYS ? a.k_rows : a.q_rows, full, 0, task.batch, token, task.head);
      if constexpr (DX)
        buffers.own_y[group].start(BY_KEYS ? a.v_rows : a.dout_rows, full, 0, task.batch, token,
                                   task.head);
    });
  }

  DEVICE void skip(u32& turn, int steps) {
    for (; steps > 0; --steps, ++turn) {
      signals.x_ring.wait(turn), signals.y_ring.wait(turn);
      __syncwarp();
      signals.x_ring.release(turn), signals.y_ring.release(turn);
    }
  }

  // A weight of 0 would not cancel a NaN beyond the sequence, so each warpgroup clears those rows.
  template <class Ring, class Tile>
  DEVICE void wait_for(Ring& ring, Tile& tile, u32 turn, int live, int group) {
    ring.wait(turn);
    if constexpr (PRESENT(a.table) || (PRESENT(a.lengths) && !BY_KEYS))
      if (live < TILE) tile.clear_from(live, 1 + group);
  }

  // d = own others^T
  template <int DIM, class Own, class Held>
  static DEVICE void start_products(float (&d)[TILE / 8][4], const Own& own, const Held& held,
                                    const Panels<T, TILE, DIM>& others) {
    begin_products();
    UNROLL for (int c = 0; c < DIM; c += 16) {
      if constexpr (HOLD) wgmma(T{}, d, held[c / 16], others.operand(0, c), c > 0);
      else wgmma(T{}, d, own.operand(0, c), others.operand(0, c), c > 0);
    }
    commit_products();
  }

  // sums += weights others
  template <int N, class Others>
  static DEVICE void start_mixing(float (&sums)[N][4], u32 (&weights)[TILE / 16][4],
                                  const Others& others) {
    UNROLL for (auto& operand : weights) UNROLL for (u32& word : operand) forget(word);
    begin_products();
    UNROLL for (int k = 0; k < TILE / 16; ++k)
      wgmma<true>(T{}, sums, weights[k], others.operand(16 * k, 0));
    commit_products();
  }

  DEVICE void release_tiles(u32 turn) {
    signals.x_ring.release(turn);
    if constexpr (DY) signals.y_ring.release(turn);
  }

  DEVICE void consume(const Task& task, u32 round, u32& turn, int warp) {
    const int group = warp / 4, row = task.tile * 64 * GROUPS + 16 * warp;
    const int heads = task.other_heads(a);
    const Range range = task.range(a, row - 16 * (warp % 4), 64);
    const Band band = task.band(a);
    const Walk all = walk_of(task), walk = Walk::over<TILE>(range);
    const int unseen = BY_KEYS ? tile_at(all, 0) - tile_at(walk, 0) : walk.first - all.first;
    const int before = shuffle(walk.count ? unseen * heads : 0, 0);
    const int steps = shuffle(walk.count * heads, 0);
    const int after = shuffle(all.count * heads, 0) - before - steps;
    const RowTerms<A> row_terms = task.row_terms(a, row);

    u32 held_x[A::DIM / 16][4], held_y[A::V_DIM / 16][4], weights[TILE / 16][4], ds[TILE / 16][4];
    float dx[A::DIM / 8][4] = {}, dy[A::V_DIM / 8][4] = {};
    signals.own_rings[group].wait(round);
    if constexpr (HOLD) {
      buffers.own_x[group].read(held_x, 16 * (warp % 4));
      if constexpr (DX) buffers.own_y[group].read(held_y, 16 * (warp % 4));
      __syncwarp();
      signals.own_rings[group].release(round);
    }
    skip(turn, before);
    if constexpr (DX) pin(dx);
    if constexpr (DY) pin(dy);
    int other = shuffle(tile_at(walk, 0) * TILE, 0), which = 0;
    _Pragma("unroll 1") for (int step = 0; step < steps; ++step, ++turn) {
      auto& x = buffers.x[turn % X_STAGES];
      auto& y = buffers.y[turn % Y_STAGES];
      const auto& terms = either<BY_KEYS>(buffers.terms[turn % X_STAGES], row_terms);
      float s[TILE / 8][4], dp[TILE / 8][4];
      wait_for(signals.x_ring, x, turn, band.others - other, group);
      start_products(s, buffers.own_x[group], held_x, x);
      wait_products<1>();
      if (step) release_tiles(turn - 1);
      wait_for(signals.y_ring, y, turn, band.others - other, group);
      if constexpr (DX) start_products(dp, buffers.own_y[group], held_y, y);
      wait_products<DX>();
      pin(s);
      const auto take = [&](int k, const float (&some)[2][4]) {
        if constexpr (DY) as_operand<T>(weights[k], some, 0);
      };
      if (range.cuts(other, TILE)) task.template weigh<true>(a, s, terms, band, row, other, which, take);
      else task.template weigh<false>(a, s, terms, band, row, other, which, take);
      if constexpr (DY) start_mixing(dy, weights, y);
      if constexpr (DX) {
        pin(s);
        wait_products<DY>();
        pin(dp);
        if constexpr (!DY) signals.y_ring.release(turn);
        task.differentiate(s, dp, terms);
        UNROLL for (int k = 0; k < TILE / 16; ++k) as_operand<T>(ds[k], s, k);
        start_mixing(dx, ds, x);
      }
      if (++which == heads) which = 0, other += BY_KEYS ? -TILE : TILE;
    }
    __syncwarp();
    if constexpr (!HOLD) signals.own_rings[group].release(round);
    wait_products<0>();
    if constexpr (DX) pin(dx);
    if constexpr (DY) pin(dy);
    if (steps) release_tiles(turn - 1);
    skip(turn, after);
    task.finish(a, dx, dy, row);
  }
};

KERNEL(attention_backward_hopper) {
  const int warp = warp_index();
  if (threadIdx.x == 0) {
    each_pass<A>([&](auto task, int number) { Pass<A, decltype(task)>{a, number}.init(); });
    fence_shared();
  }
  __syncthreads();
  if (warp < 4) {
    lower_registers<A::PRODUCER_REGISTERS>();
    each_pass<A>([&](auto task, int number) {
      Pass<A, decltype(task)> pass{a, number};
      if (warp == 0) pass.stream();
      else if (warp <= GROUPS) pass.bring_own_rows(warp - 1);
      sync_at(1 + GROUPS, A::THREADS);
    });
  } else {
    raise_registers<252 - A::PRODUCER_REGISTERS / 2>();
    each_pass<A>([&](auto kind, int number) {
      Pass<A, decltype(kind)> pass{a, number};
      u32 turn = 0;
      pass.each_task([&](const auto& task, u32 round) { pass.consume(task, round, turn, warp - 4); });
      fence_shared();
      sync_at(1 + GROUPS, A::THREADS);
    });
  }
}
