// dq within Hopper's pass by keys, which saves finding the weights again.
//
// Each task adds its share, ds k, to the float32 `sums` [panels, rows, 64]. The tiles of keys do so
// in their own order, so every run gives the same bits. The first only writes, and the last reads
// the sums back and rounds the total into dq. A task waits only for one that was drawn before it,
// which is running or done.
//
// A step's share is two pieces of 64 x 64. Each warpgroup makes one, a step late, from the ds of
// both. Two threads, the senders, take the steps in turn and do the waiting.
#include "gradients.cuh"
#include "pipeline.cuh"

// The planes of `counts` [planes, rows]. ADDED, at a tile's first query, is the next tile of keys to
// add to it. DRAWN, at a document's first query and the head of its keys, counts its tasks so far.
enum Count { ADDED, DRAWN };

template <class A>
DEVICE u32 row_of_sums(const A& a, const Span& span, int head) {
  return (span.batch * u32(a.q.shape[2]) + head) * u32(a.tokens) + span.first_token;
}

template <class A, class Task>
struct QuerySums {
  using T = ITEM(A::q);
  static constexpr int TILE = Task::TILE, PANELS = A::DIM / 64;
  static_assert(!PRESENT(A::sums) || TILE * PANELS == 128, "a piece for each warpgroup");

  // What a sender tells the warpgroups of its step.
  struct alignas(16) Step {
    int other, head;
    int earlier_end, later_begin;  // of the queries that the neighbouring tiles of keys walk

    DEVICE bool first() const { return other >= earlier_end; }
    DEVICE bool last() const { return other < later_begin; }
  };

  // Each sender has its own, and so sees every phase of their barriers. A piece's buffer is
  // `offered` once the last step's has been `sent` and this step is known, and then it is `filled`.
  struct Handover { Barrier offered, filled, sent; };
  struct Signals {
    Barrier announced[2];  // of `ds`
    Step steps[2];
    Handover pieces[2][2];

    DEVICE void init() {
      for (auto& barrier : announced) init_barrier(barrier, 8);
      for (auto& step : pieces)
        for (auto& piece : step) init_barrier(piece.offered, 2), init_barrier(piece.filled, 128), init_barrier(piece.sent, 1);
      for (auto& piece : pieces[0]) arrive(piece.offered);
    }
  };
  struct Buffers {
    Panels<T, 128, TILE> ds[2];
    float pieces[2][64 * 64];
  };

  const A& a;
  Signals& signals;
  Buffers& buffers;

  static DEVICE int top_of(int piece) { return piece / PANELS * 64; }
  static DEVICE int left_of(int piece) { return piece % PANELS * 64; }

  // Waits for all ds of the step before `turn`. The warps announced theirs when they had done with
  // that of the step before it, so this step's buffer is free too.
  DEVICE void await(u32 turn) { wait_phase(signals.announced[(turn - 1) % 2], (turn - 1) / 2 % 2); }

  // A warp writes the ds of its 16 keys.
  DEVICE void put(u32 turn, int warp, const u32 (&ds)[TILE / 16][4]) {
    const int lane = threadIdx.x % 32;
    UNROLL for (int k = 0; k < TILE / 16; ++k)
      store_matrices(buffers.ds[turn % 2].at(16 * warp + lane % 16, 16 * k + lane / 16 * 8), ds[k]);
  }

  template <class Keys>
  DEVICE void start(float (&share)[8][4], u32 turn, int piece, const Keys (&keys)[2]) {
    const u64 ds = buffers.ds[turn % 2].operand(0, top_of(piece)), k = keys[0].operand(0, left_of(piece));
    begin_products();
    UNROLL for (int key = 0; key < 128; key += 16)
      wgmma<true, true>(T{}, share, ds + 8 * key, k + key / 64 * sizeof(Keys) / 16 + key % 64 * 8, key > 0);
    commit_products();
  }

  // Once those products are done.
  DEVICE void deliver(const Task& task, float (&share)[8][4], u32 turn, int piece) {
    u32 thread = threadIdx.x;
    forget(thread);  // or its addresses would take registers throughout the task
    const int row = thread % 128 / 32 * 16 + thread % 32 / 4;
    // The place of this thread's columns 16 k... of its row r. Eight lanes' places meet all banks.
    const auto place = [&](int r, int k) {
      return buffers.pieces[piece] + (64 * row + 16 * (k % 2 ^ row % 2) + thread % 4 * 4) + 512 * r + k / 2 * 32;
    };
    auto& barriers = signals.pieces[turn % 2][piece];
    wait_phase(barriers.offered, turn / 2 % 2);
    const Step step = signals.steps[turn % 2];
    if (!shuffle(int(step.last()), 0)) {
      UNROLL for (int r = 0; r < 2; ++r) UNROLL for (int k = 0; k < 4; ++k) {
        const float *low = share[2 * k] + 2 * r, *high = share[2 * k + 1] + 2 * r;
        Pack<float, 4>::of({low[0], low[1], high[0], high[1]}).store(place(r, k));
      }
    } else {
      UNROLL for (int r = 0; r < 2; ++r) {
        float total[8][4] = {};
        UNROLL for (int k = 0; k < 4; ++k) {
          const auto sums = step.first() ? Pack<float, 4>{} : Pack<float, 4>::load(place(r, k));
          UNROLL for (int j = 0; j < 4; ++j) total[2 * k + j / 2][j % 2] = sums[j] + share[2 * k + j / 2][2 * r + j % 2];
        }
        const int token = step.other + top_of(piece) + row + 8 * r;
        store_row<true>(a.dq, a.dq.at(task.batch, task.first_token + token, step.head, left_of(piece)),
                        token < task.tokens ? int(a.dq.shape[3]) - left_of(piece) : 0, total, 0,
                        [&](float x) { return x * a.product_scale; });
      }
    }
  }

  // After `put` and `deliver`, which share this fence. The piece is that of the step before `turn`.
  DEVICE void announce(u32 turn, int piece, bool put, bool delivered) {
    fence_shared();
    if (delivered) arrive(signals.pieces[(turn - 1) % 2][piece].filled);
    if (put) arrive_as_warp(signals.announced[turn % 2]);
  }

  // Both in one go. It calls `between` once it has read the keys.
  template <class Keys, class Between>
  DEVICE void multiply(const Task& task, u32 turn, int piece, const Keys (&keys)[2], Between between) {
    float share[8][4];
    start(share, turn, piece, keys), wait_products<0>(), pin(share);
    between(), deliver(task, share, turn, piece);
  }

  // A sender has few registers, so its step stays in shared memory.
  DEVICE void begin_task(const Task& task, int sender) {
    const auto walk = [&](int tile) { return Walk::over<TILE>(task.range(a, 128 * tile, 128)); };
    const Walk earlier = walk(task.tile - 1), later = walk(task.tile + 1);
    signals.steps[sender].earlier_end = task.tile && earlier.count ? (earlier.first + earlier.count) * TILE : 0;
    signals.steps[sender].later_begin = later.count ? later.first * TILE : task.tokens;
  }

  DEVICE void send(const Task& task, u32 turn, int other, int which) {
    Step& step = signals.steps[turn % 2];
    Handover *const own = signals.pieces[turn % 2], *const others = signals.pieces[1 - turn % 2];
    step.other = other, step.head = task.other_head(a, which);
    const u32 row = row_of_sums(a, task, step.head) + other;
    const auto sums = [&](int piece) { return a.sums.at(piece % PANELS) + u64(row + top_of(piece)) * 64; };
    const auto count = [&](int piece) { return 64 * larger(smaller(task.tokens - other - top_of(piece), 64), 0); };
    const auto wait_for_buffer = [&](int piece) { wait_phase(others[piece].sent, (turn - 1) / 2 % 2); };
    const bool first = step.first(), last = step.last();
    if (first || !last) arrive(own[0].offered), arrive(own[1].offered);
    if (!first) wait_until(a.counts.at(ADDED, row), task.tile);
    if (!first && last) _Pragma("unroll 1") for (int piece = 0; piece < 2; ++piece) {
      wait_for_buffer(piece);
      arrive_expecting(own[piece].offered, 4 * count(piece));
      if (count(piece)) load_constants(buffers.pieces[piece], sums(piece), 4 * count(piece), own[piece].offered);
    }
    _Pragma("unroll 1") for (int piece = 0; piece < 2; ++piece) {
      float* const to = sums(piece);
      const int floats = last ? 0 : count(piece);
      wait_for_buffer(piece);  // `filled` implies it, but synccheck wants every phase waited for
      wait_phase(own[piece].filled, turn / 2 % 2);
      if (floats) send_floats(to, buffers.pieces[piece], floats, !first);
      arrive(own[piece].sent), arrive(others[piece].offered);
    }
    if (!last) publish_after_sending(a.counts.at(ADDED, row), task.tile + 1);
  }
};
