// The product (product.cuh) on Hopper.
//
// Work   Blocks are persistent, and their warpgroups have roles. The first announces each job and
//        fills a ring with its operands, 64 terms a step; it runs ahead into the next job. The next
//        two multiply 64 rows each. For a Staged epilogue they leave the rounded tile in shared
//        memory and go on, and the first warpgroup's three spare warps finish it beside the next
//        job's products. A fourth warpgroup would leave too few registers for the sums.
#include "pipeline.cuh"
#include "product.cuh"

constexpr int TERMS = 64;

// The base of an epilogue on rounded sums, which costs the tensor cores no time. Each finishing
// thread makes Epilogue(a, job) before the job. LANES lanes then share each row of the tile:
//
//   fetch(row)                       starts what loads it needs, a few rows ahead
//   finish(row, fetched, sums)       sums(column) is the Pack of 8 at that column of the tile
//
// With ADDS, addend(row, column) is the address of 8 values to add before rounding, or null.
struct Staged {
  static constexpr bool STAGED = true, ADDS = false;
  static constexpr int LANES = 32;

  // Lanes also run for rows past the end, so that they can shuffle. Those get the last one's index.
  struct Row { int index; bool exists; };
  struct Nothing {};
  DEVICE Nothing fetch(Row) const { return {}; }
};

// One step's operands. A FLIPped one has a row for each term.
template <class T, bool FLIP_LEFT, bool FLIP_RIGHT>
struct Operands {
  Panels<T, FLIP_LEFT ? TERMS : TILE_ROWS, FLIP_LEFT ? TILE_ROWS : TERMS> left;
  Panels<T, FLIP_RIGHT ? TERMS : TILE_COLUMNS, FLIP_RIGHT ? TILE_COLUMNS : TERMS> right;
};

// A Schedule has these constants, a constructor from `a`, and
//
//   job(number)                         the Job
//   load(job, step, operands, barrier)  starts the box copies of a step
//
// CLUSTER   1, or 2 if two blocks take each number together and share their right operand
// GATHERED  whether `left` comes by left_row(job, i), of `terms` values each, and not by `load`.
//           Such jobs differ in length, so blocks claim them from the counter `a.claims`.
template <class Schedule, class Epilogue, class A>
struct HopperProduct {
  using S = Schedule;
  using T = typename A::T;
  static constexpr bool STAGED = Epilogue::STAGED;
  static constexpr int STAGES = A::STAGES, JOBS = 4;
  static constexpr int LEAD = 2;   // steps before a job's last copy at which the next is claimed
  static constexpr int BATCH = 4;  // rows that a warp fetches for, and finishes, together
  static constexpr int SPARE = 3;  // warps that finish a staged tile

  Operands<T, S::FLIP_LEFT, S::FLIP_RIGHT> operands[STAGES];
  Panels<T, STAGED ? TILE_ROWS : 8, STAGED ? TILE_COLUMNS : 64> staged;
  Job jobs[JOBS];
  Pipeline<STAGES> ring;
  Pipeline<JOBS> announced;
  Barrier vacant, filled;  // of `staged`

  static DEVICE void run(const A& a) {
    static_assert(sizeof(HopperProduct) <= A::SHARED, "the launch must give this much memory");
    static_assert(A::THREADS == 384, "one warpgroup loads and two multiply");
    static_assert(!(STAGED && S::GATHERED), "gathering takes the spare warps");
    auto& s = *shared_memory<HopperProduct>();
    if (threadIdx.x == 0) {
      s.ring.init(1 + 128 * S::GATHERED, 8 * S::CLUSTER);
      s.announced.init(1, 8 + SPARE * STAGED + 4 * S::GATHERED);
      init_barrier(s.vacant, SPARE), init_barrier(s.filled, 8);
    }
    fence_shared();
    meet();
    const int warp = warp_index();
    if (warp >= 4) {
      if constexpr (!STAGED) raise_registers<216>();
      s.consume(a, (warp - 4) & 7);
    } else if (!STAGED || warp == 0) {
      if constexpr (!STAGED) lower_registers<72>();
      if (S::GATHERED || threadIdx.x == 0) s.produce(a);
      __syncwarp();
    } else if constexpr (STAGED) {
      s.finish_jobs(a, (warp - 1) & 3);
    }
    if constexpr (S::CLUSTER > 1) meet();  // the other block still signals this one's barriers
  }

  static DEVICE void meet() {
    if constexpr (S::CLUSTER > 1) cluster_arrive(), cluster_wait();
    else __syncthreads();
  }

  // A warp gets the block's job of this count.
  DEVICE Job take(u32 count) {
    announced.wait(count);
    Job job = jobs[count % JOBS];
    job.steps = shuffle(job.steps, 0), job.rows = shuffle(job.rows, 0);
    job.last = STAGED && shuffle(job.last, 0);
    announced.release(count);
    return job;
  }

  DEVICE void produce(const A& a) {
    const S schedule(a);
    const u32 takers = gridDim.x / S::CLUSTER;
    for (u32 count = 0, turn = 0, next = blockIdx.x / S::CLUSTER;; ++count) {
      Job job;
      if (threadIdx.x == 0) {
        job = schedule.job(next);
        Barrier& known = announced.acquire(count);
        jobs[count % JOBS] = job;
        arrive(known);
      }
      if constexpr (S::GATHERED) __syncwarp(), job = take(count);
      if (job.steps == 0) break;
      const int r = threadIdx.x / 8, own = threadIdx.x % 8 * 8;
      [[maybe_unused]] const T* rows[TILE_ROWS / 16];
      if constexpr (S::GATHERED)
        UNROLL for (int i = 0; i < TILE_ROWS / 16; ++i)
          rows[i] = schedule.left_row(job, smaller(16 * i + r, job.rows - 1));
      else next += takers;
      for (int step = 0; step < job.steps; ++step, ++turn) {
        Barrier& full = ring.acquire(turn);
        auto& to = operands[turn % STAGES];
        if (threadIdx.x == 0) {
          arrive_expecting(full, S::GATHERED ? sizeof(to.right) : sizeof(to));
          schedule.load(job, job.first_step + step, to, full);
          if constexpr (S::GATHERED)
            if (step == larger(job.steps - 1 - LEAD, 0)) next = takers + atomicAdd(a.claims.data, 1);
        }
        if constexpr (S::GATHERED) {
          const int term = step * TERMS + own, left = larger(schedule.terms - term, 0);
          const int bytes = smaller(left, 8) * sizeof(T);
          UNROLL for (int i = 0; i < TILE_ROWS / 16; ++i)
            copy_async(to.left.at(r, own) + 16 * i * TERMS, rows[i] + (left ? term : 0),
                       16 * i + r < job.rows ? bytes : 0);
          arrive_after_copies(full);
        }
      }
    }
    if constexpr (S::GATHERED) commit_copies(), wait_copies<0>();
  }

  DEVICE void release(u32 turn) {
    if constexpr (S::CLUSTER == 1) ring.release(turn);
    else if (threadIdx.x % 32 < 2) arrive_in_block(ring.empty[turn % STAGES], threadIdx.x % 32);
  }

  // A warpgroup's sums of a job, for the 64 rows from `top`.
  DEVICE void add_up(Strip<32>& sums, const Job& job, int top, u32& turn) {
    if (job.rows <= top) {
      for (int step = 0; step < job.steps; ++step, ++turn) {
        ring.wait(turn);
        __syncwarp();  // no lane may still wait when the buffer is filled again
        release(turn);
      }
      return;
    }
    for (int step = 0; step < job.steps; ++step, ++turn) {
      const auto& from = operands[turn % STAGES];
      ring.wait(turn);
      if constexpr (S::GATHERED) fence_shared();
      begin_products();
      UNROLL for (int k = 0; k < TERMS; k += 16)
        wgmma<S::FLIP_RIGHT, S::FLIP_LEFT>(
            T{}, sums, S::FLIP_LEFT ? from.left.operand(k, top) : from.left.operand(top, k),
            S::FLIP_RIGHT ? from.right.operand(k, 0) : from.right.operand(0, k), step > 0 || k > 0);
      commit_products();
      wait_products<1>();
      if (step > 0) release(turn - 1);
    }
    wait_products<0>();
    pin(sums);
    release(turn - 1);
  }

  DEVICE void consume(const A& a, int warp) {
    const int top = warp / 4 * 64, lane = threadIdx.x % 32;
    Strip<32> sums = {};
    for (u32 count = 0, turn = 0;; ++count) {
      const Job job = take(count);
      if (job.steps == 0) return;
      if constexpr (STAGED) {
        add_up(sums, job, top, turn);
        wait_phase(vacant, count & 1);
        stage(sums, 16 * warp + lane % 16, lane / 16 * 8);
        signal(filled);
        // With no products left to hide behind, these warps share in the last tile.
        if (job.last) return finish(Epilogue(a, job), job, count, SPARE + warp, SPARE + 8);
      } else {
        Epilogue epilogue(a, job, 16 * warp + lane / 4);
        add_up(sums, job, top, turn);
        if (job.rows > top) epilogue.finish(sums, job.column);
      }
    }
  }

  // Rounds a warp's sums into `staged`. The row and column are those that this lane points to.
  DEVICE void stage(const Strip<32>& sums, int row, int column) {
    UNROLL for (int i = 0; i < 32; i += 2) {
      T* const place = staged.at(row, 8 * i + column);
      Pack<T, 8> pack{};
      if constexpr (Epilogue::ADDS) load_matrices(pack.word, place);
      UNROLL for (int m = 0; m < 4; ++m) {
        const float low = sums[i + m / 2][m % 2 * 2], high = sums[i + m / 2][m % 2 * 2 + 1];
        pack.word[m] = Epilogue::ADDS ? round_pair(T{}, low + pack[2 * m], high + pack[2 * m + 1])
                                      : round_pair(T{}, low, high);
      }
      store_matrices(place, pack.word);
    }
  }

  static DEVICE void signal(Barrier& barrier) {
    __syncwarp();
    if (threadIdx.x % 32 == 0) arrive(barrier);
  }

  DEVICE void finish_jobs(const A& a, int warp) {
    for (u32 count = 0;; ++count) {
      const Job job = take(count);
      if (job.steps == 0) return;
      const Epilogue epilogue(a, job);
      if constexpr (Epilogue::ADDS) {  // into the rows that this warp has just finished
        const int column = threadIdx.x % 32 * 8;
        for (int top = BATCH * warp; top < TILE_ROWS; top += BATCH * SPARE)
          UNROLL for (int row = top; row < top + BATCH; ++row) {
            const T* from = row < job.rows ? epilogue.addend(job.result_row + row, column) : nullptr;
            if (from) copy_async(staged.at(row, column), from);
            else Pack<T, 8>{}.store(staged.at(row, column));
          }
        commit_copies(), wait_copies<0>();
      }
      signal(vacant);
      finish(epilogue, job, count, warp, SPARE + 8 * job.last);
      __syncwarp();
    }
  }

  // One of `warps` warps finishes its share of the staged tile, once that is there.
  DEVICE void finish(const Epilogue& epilogue, const Job& job, u32 count, int warp, int warps) {
    constexpr int AT_ONCE = 32 / Epilogue::LANES, PASSES = BATCH / AT_ONCE;
    static_assert(PASSES > 0, "at least 8 lanes share a row");
    const int own = threadIdx.x % 32 / Epilogue::LANES, rows = smaller(job.rows, TILE_ROWS);
    const auto row = [&](int top, int pass) { return (top + pass * AT_ONCE + own) & TILE_ROWS - 1; };
    const auto place = [&](int row) {
      return Staged::Row{job.result_row + smaller(row, rows - 1), row < rows};
    };
    struct { decltype(epilogue.fetch({})) of[PASSES]; } next;
    const auto fetch = [&](int top) {
      if (top < rows)
        UNROLL for (int pass = 0; pass < PASSES; ++pass)
          next.of[pass] = epilogue.fetch(place(row(top, pass)));
    };
    fetch(BATCH * warp);
    wait_phase(filled, count & 1);
    for (int top = BATCH * warp; top < rows; top += BATCH * warps) {
      const auto fetched = next;
      fetch(top + BATCH * warps);
      UNROLL for (int pass = 0; pass < PASSES; ++pass)
        epilogue.finish(place(row(top, pass)), fetched.of[pass], [&](u32 column) {
          return Pack<T, 8>::load(staged.at(row(top, pass), column % TILE_COLUMNS));
        });
    }
  }
};
