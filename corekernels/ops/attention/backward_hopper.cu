// The gradients of attention, on Hopper. gradients.cuh has the formulas.
//
// Bytes  Each pass reads its own rows once, and the others once for each task, mostly from L2.
// Work   One block stays on each multiprocessor, and draws a pass's tasks by tickets until none
//        is left. A task is 64 rows for each of two consumer warpgroups. One producer warp
//        streams the others to both and one their terms, and each has one that brings its own
//        rows. A warpgroup skips the tiles that it can't see, and does its arithmetic between
//        products in flight. With `sums` there is one pass, by keys: see query_sums.cuh.
#include "query_sums.cuh"

constexpr int GROUPS = 2, MOST_STAGES = 4;
// The block's numbered barriers. The first two are followed by those of the other warpgroups.
enum { CLEARED = 1, TURN = CLEARED + GROUPS, PASS_ENDED = TURN + GROUPS };

template <class A, class Task>
struct Pass {
  using T = ITEM(A::q);
  static constexpr int TILE = Task::TILE, SIGNAL_BYTES = 1024;
  static constexpr bool BY_KEYS = Task::BY_KEYS, DX = Task::DX, DY = Task::DY;

  static constexpr bool SUMS = PRESENT(A::sums);
  using Sums = QuerySums<A, Task>;
  static constexpr int HELD = BY_KEYS && TILE == 64 ? 8 : 0;  // of HeldTerms, as registers allow

  // The rings take the shared memory that the rest leaves. X' is needed for longer than Y'.
  static constexpr int OWN_BYTES = GROUPS * 128 * (A::DIM + DX * A::V_DIM);
  static constexpr int SUM_BYTES = SUMS * sizeof(typename Sums::Buffers);
  static constexpr int ROOM = A::SHARED - SIGNAL_BYTES - SUM_BYTES - OWN_BYTES;
  static constexpr int X_BYTES = TILE * (2 * A::DIM + BY_KEYS * 4 * PLANES<A>);
  static constexpr int Y_BYTES = TILE * 2 * A::V_DIM;
  // Without DX, the empty own_y still takes 16 bytes, for the terms' alignment.
  static constexpr int PAIRS = (ROOM - 16 * !DX) / (X_BYTES + Y_BYTES);
  static constexpr int Y_STAGES = smaller(PAIRS, MOST_STAGES);
  static constexpr int X_STAGES =
      smaller((ROOM - 16 * !DX - Y_STAGES * Y_BYTES) / X_BYTES, MOST_STAGES);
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
    ColumnTerms<A, TILE> terms[BY_KEYS ? X_STAGES : 1];
  };
  static_assert(sizeof(Signals) <= 336 && SIGNAL_BYTES + SUM_BYTES + sizeof(Buffers) <= A::SHARED);

  const A& a;
  const int number;
  Signals& signals = *reinterpret_cast<Signals*>(shared_memory<u8>() + 336 * number);
  Buffers& buffers = *reinterpret_cast<Buffers*>(shared_memory<u8>() + SIGNAL_BYTES + SUM_BYTES);

  // With them this is the only pass, so they have the room of the next one's signals.
  DEVICE Sums sums() const {
    return {a, *reinterpret_cast<typename Sums::Signals*>(shared_memory<u8>() + 336),
            *reinterpret_cast<typename Sums::Buffers*>(shared_memory<u8>() + SIGNAL_BYTES)};
  }

  DEVICE void init() {
    signals.task_ring.init(1, 32 * (5 * GROUPS + BY_KEYS));
    for (auto& ring : signals.own_rings) ring.init(1, SUMS ? 4 * GROUPS : 4);
    if constexpr (SUMS) sums().signals.init();
    signals.x_ring.init(BY_KEYS ? 33 : 1, (BY_KEYS ? 128 : 4) * GROUPS);
    signals.y_ring.init(1, 4 * GROUPS);
  }

  DEVICE Walk walk_of(const Task& task) const {
    return Walk::over<TILE>(task.range(a, task.tile * 64 * GROUPS, 64 * GROUPS));
  }

  static DEVICE int first_own_row(const Task& task, int group) {
    return task.first_own() + (task.tile * GROUPS + group) * 64;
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
      signals.task_ring.release_by_lanes(round);
    }
  }

  DEVICE Task draw() const {
    const u32 tiles = Span::tiles<BY_KEYS>(a), heads = Task::heads(a);
    const u32 all_heads = u32(a.q.shape[0]) * heads;
    const u32 ticket = atomicAdd(a.tickets.at(number), 1);
    if (ticket >= all_heads * tiles) return {{}, -1};
    const Turn turn = Turn::of(ticket, tiles, a.sections[BY_KEYS], all_heads);
    Task task{Span::ranked<BY_KEYS>(a, turn.head / heads, turn.rank), int(turn.head % heads)};
    if constexpr (SUMS && PRESENT(a.table))  // which may list a document's tiles in any order
      if (task.tokens) task.tile = atomicAdd(a.counts.at(DRAWN, row_of_sums(a, task, task.head)), 1);
    return task;
  }

  // Calls work(first of the others, which of their heads) for each step of a task.
  template <class Work>
  DEVICE void each_step(const Task& task, u32& turn, Work work) const {
    const Walk walk = walk_of(task);
    const int end = tile_at(walk, walk.count) * TILE;
    _Pragma("unroll 1") for (int other = tile_at(walk, 0) * TILE; other != end; other += BY_KEYS ? -TILE : TILE)
      _Pragma("unroll 1") for (int which = 0; which < task.other_heads(a); ++which, ++turn)
        work(other, which);
  }

  DEVICE void prefetch_own_rows(const Task& task) const {
    _Pragma("unroll 1") for (int group = 0; group < GROUPS; ++group) {
      const auto ask = [&](const TensorMap& map, int column) {
        prefetch_box(map, task.batch, first_own_row(task, group), task.head, column);
      };
      UNROLL for (int c = 0; c < A::DIM; c += 64) ask(BY_KEYS ? a.k_rows : a.q_map, c);
      UNROLL for (int c = 0; c < DX * A::V_DIM; c += 64) ask(BY_KEYS ? a.v_rows : a.dout_map, c);
    }
  }

  // By one thread. It keeps the task in shared memory, since it has few registers.
  DEVICE void stream() {
    for (u32 round = 0, turn = 0;; ++round) {
      Barrier& told = signals.task_ring.acquire(round);
      const Task& task = signals.tasks[round % 2] = draw();
      arrive(told);
      if (task.head < 0) return;
      prefetch_own_rows(task);
      each_step(task, turn, [&](int other, int which) {
        const int token = task.first_other() + other, head = task.other_head(a, which);
        buffers.x[turn % X_STAGES].load(BY_KEYS ? a.q_map : a.k_tiles, signals.x_ring.acquire(turn),
                                        0, task.batch, token, head);
        buffers.y[turn % Y_STAGES].load(BY_KEYS ? a.dout_map : a.v_tiles,
                                        signals.y_ring.acquire(turn), 0, task.batch, token, head);
      });
    }
  }

  // With SUMS, the warps that would bring the own rows are the senders.
  DEVICE void bring_terms() {
    u32 turn = 0;
    each_task([&](const Task& task, u32 round) {
      if constexpr (SUMS) {
        _Pragma("unroll 1") for (int group = 0; group < GROUPS; ++group) bring_own_rows(task, round, group);
        __syncwarp();
      }
      each_step(task, turn, [&](int other, int which) {
        Barrier& full = signals.x_ring.acquire(turn);
        task.template fetch_terms<32>(a, buffers.terms[turn % X_STAGES], other, which);
        arrive_after_copies(full);
      });
    });
  }

  DEVICE void bring_own_rows(const Task& task, u32 round, int group) {
    if (threadIdx.x % 32) return;
    const int token = first_own_row(task, group);
    Barrier& full = signals.own_rings[group].acquire(round);
    arrive_expecting(full, OWN_BYTES / GROUPS);
    buffers.own_x[group].start(BY_KEYS ? a.k_rows : a.q_map, full, 0, task.batch, token, task.head);
    if constexpr (DX)
      buffers.own_y[group].start(BY_KEYS ? a.v_rows : a.dout_map, full, 0, task.batch, token, task.head);
  }

  // With four products in a step, the warpgroups do better by taking turns to start them.
  static DEVICE void wait_for_turn(int group) {
    if constexpr (BY_KEYS) sync_at(TURN + group, 256);
  }
  static DEVICE void pass_turn(int group) {
    if constexpr (BY_KEYS) arrive_at(TURN + 1 - group, 256);
  }

  // By keys, the ring also holds the terms.
  DEVICE void release_x(u32 turn) {
    if constexpr (BY_KEYS) signals.x_ring.release_by_lanes(turn);
    else signals.x_ring.release(turn);
  }

  // `first` is the task's first turn.
  DEVICE void skip(const Task& task, u32 first, u32& turn, int steps, int warp) {
    const int group = warp / 4;
    for (; steps > 0; --steps, ++turn) {
      signals.x_ring.wait(turn), signals.y_ring.wait(turn);
      __syncwarp();
      wait_for_turn(group), pass_turn(group);
      release_x(turn), signals.y_ring.release(turn);
      if constexpr (SUMS) {
        sums().await(turn), sums().put(turn, warp, {});
        if (turn != first) sums().multiply(task, turn - 1, group, buffers.own_x, [] {});
        sums().announce(turn, group, true, turn != first);
      }
    }
  }

  // A weight of 0 would not cancel a NaN beyond the sequence, so each warpgroup clears those rows.
  template <class Ring, class Tile>
  DEVICE void wait_for(Ring& ring, Tile& tile, u32 turn, int live, int group) {
    ring.wait(turn);
    if constexpr (PRESENT(a.table) || (PRESENT(a.lengths) && !BY_KEYS))
      if (live < TILE) tile.clear_from(live, CLEARED + group);
  }

  // d = own others^T
  template <int DIM>
  static DEVICE void start_products(float (&d)[TILE / 8][4], const Panels<T, 64, DIM>& own,
                                    const Panels<T, TILE, DIM>& others) {
    begin_products();
    UNROLL for (int c = 0; c < DIM; c += 16)
      wgmma(T{}, d, own.operand(0, c), others.operand(0, c), c > 0);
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
    release_x(turn);
    if constexpr (DY) signals.y_ring.release(turn);
  }

  DEVICE void consume(const Task& task, u32 round, u32& turn, int warp) {
    const int group = warp / 4, row = task.tile * 64 * GROUPS + 16 * warp;
    const int heads = task.other_heads(a);
    const int top = row - 16 * (warp % 4);
    Range range = task.range(a, top, 64);
    const Band band = task.band(a);
    const Walk all = walk_of(task), walk = Walk::over<TILE>(range);
    const int unseen = BY_KEYS ? tile_at(all, 0) - tile_at(walk, 0) : walk.first - all.first;
    const int before = shuffle(walk.count ? unseen * heads : 0, 0);
    const int steps = shuffle(walk.count * heads, 0);
    const int after = shuffle(all.count * heads, 0) - before - steps;
    const RowTerms<A> row_terms = task.row_terms(a, row);

    u32 weights[TILE / 16][4], ds[TILE / 16][4];
    float dx[A::DIM / 8][4] = {}, dy[A::V_DIM / 8][4] = {};
    const u32 first = turn;
    signals.own_rings[group].wait(round);
    if constexpr (SUMS) {
      signals.own_rings[1 - group].wait(round);
      if (const int live = shuffle(larger(task.length - top, 0), 0); live < 64) {
        range.common_end = 0;  // keys beyond the sequence must add nothing to dq
        if constexpr (PRESENT(a.table) || PRESENT(a.lengths))
          buffers.own_x[group].clear_from(live, CLEARED + group), buffers.own_y[group].clear_from(live, CLEARED + group);
      }
    }
    skip(task, first, turn, before, warp);
    if constexpr (DX) pin(dx);
    if constexpr (DY) pin(dy);
    int other = shuffle(tile_at(walk, 0) * TILE, 0), which = 0;
    _Pragma("unroll 1") for (int step = 0; step < steps; ++step, ++turn) {
      auto& x = buffers.x[turn % X_STAGES];
      auto& y = buffers.y[turn % Y_STAGES];
      const auto& terms = either<BY_KEYS>(buffers.terms[BY_KEYS * turn % X_STAGES], row_terms);
      float s[TILE / 8][4], dp[TILE / 8][4];
      wait_for(signals.x_ring, x, turn, band.others - other, group);
      wait_for_turn(group);
      start_products(s, buffers.own_x[group], x);
      wait_products<1>();
      if (step) release_tiles(turn - 1);
      wait_for(signals.y_ring, y, turn, band.others - other, group);
      auto shifts = holding<SHIFT, HELD>(terms);
      auto deltas = holding<DELTA, SUMS * HELD>(terms);
      UNROLL for (int n = 0; n < HELD; ++n) shifts.load(n);
      if constexpr (DX) start_products(dp, buffers.own_y[group], y);
      pass_turn(group);
      wait_products<DX>();
      pin(s);
      const auto take = [&](int k, const float (&some)[2][4]) {
        if constexpr (DY && !SUMS) as_operand<T>(weights[k], some, 0);
        deltas.load(2 * k), deltas.load(2 * k + 1);
      };
      const bool cut = range.cuts(other, TILE);
      if (cut) task.template weigh<true>(a, s, shifts, band, row, other, which, take);
      else task.template weigh<false>(a, s, shifts, band, row, other, which, take);
      if constexpr (DY && !SUMS) start_mixing(dy, weights, y);
      if constexpr (DX) {
        pin(s);
        wait_products<DY && !SUMS>();
        pin(dp);
        if constexpr (!DY) signals.y_ring.release(turn);
        UNROLL for (int k = 0; k < TILE / 16; ++k) {
          if constexpr (SUMS) as_operand<T>(weights[k], s, k);
          task.differentiate(s, dp, deltas, k), as_operand<T>(ds[k], s, k);
        }
        if constexpr (SUMS) {
          start_mixing(dy, weights, y);  // any earlier, the rounded weights would take the held terms' room
          // A branch around these products would make all run one at a time, so the first step
          // multiplies what the last task left, and drops the result.
          float share[8][4];
          sums().await(turn);
          sums().start(share, turn - 1, group, buffers.own_x);
          sums().put(turn, warp, ds);
          start_mixing(dx, ds, x);
          wait_products<1>();
          pin(share);
          if (turn != first) sums().deliver(task, share, turn - 1, group);
          sums().announce(turn, group, true, turn != first);
        } else {
          start_mixing(dx, ds, x);
        }
      }
#if __CUDACC_VER_MAJOR__ == 12 && __CUDACC_VER_MINOR__ < 4
      wait_products<0>();  // with some in flight across steps, these would run all one at a time
#endif
      if (++which == heads) which = 0, other += BY_KEYS ? -TILE : TILE;
    }
    __syncwarp();
    if constexpr (!SUMS) signals.own_rings[group].release(round);
    wait_products<0>();
    if constexpr (DX) pin(dx);
    if constexpr (DY) pin(dy);
    if (steps) release_tiles(turn - 1);
    skip(task, first, turn, after, warp);
    if constexpr (SUMS) {
      const auto release = [&] { for (auto& ring : signals.own_rings) ring.release(round); };
      if (turn == first) {
        release();
      } else {
        sums().await(turn), sums().multiply(task, turn - 1, group, buffers.own_x, release);
        sums().announce(turn, group, false, true);
      }
    }
    task.finish(a, dx, dy, row);
  }

  DEVICE void send_sums(int sender) {
    u32 turn = 0;
    each_task([&](const Task& task, u32) {
      if (threadIdx.x % 32) return;
      sums().begin_task(task, sender);
      each_step(task, turn, [&](int other, int which) {
        if (turn % 2 == sender) sums().send(task, turn, other, which);
      });
    });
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
    lower_registers<24>();
    each_pass<A>([&](auto task, int number) {
      Pass<A, decltype(task)> pass{a, number};
      if (warp > GROUPS) {
        if constexpr (decltype(task)::BY_KEYS) pass.bring_terms();
      } else if (warp > 0) {
        if constexpr (PRESENT(a.sums)) pass.send_sums(warp - 1);
        else pass.each_task([&](auto& task, u32 round) { pass.bring_own_rows(task, round, warp - 1); });
      } else if (threadIdx.x == 0) pass.stream();
      __syncwarp();
      sync_at(PASS_ENDED, A::THREADS);
    });
  } else {
    raise_registers<240>();
    if (warp >= 8) arrive_at(TURN, 256);
    each_pass<A>([&](auto kind, int number) {
      Pass<A, decltype(kind)> pass{a, number};
      u32 turn = 0;
      pass.each_task([&](auto& task, u32 round) { pass.consume(task, round, turn, warp - 4); });
      fence_shared();
      arrive_at(PASS_ENDED, A::THREADS);  // the next pass's first task comes only after it
    });
  }
}
