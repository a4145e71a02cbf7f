// The product (product.cuh) for any card, with an epilogue InRegisters.
//
// Work   A block does the job of its own number. Each of 8 warps has 64 rows and 64 columns. The
//        operands pass through STAGES buffers in shared memory, 128 bytes of every row at a time.
//        float32 uses plain multiply-adds on the same layout.
#include "product.cuh"
#include "ptx/mma.cuh"

// Beside job(number), the Schedule gives the operands as aligned rows of `terms` values:
// left_row(job, i), and right_row(job, half, i) for column i of either half of the tile. A flipped
// operand has an aligned row for each term instead: line<LEFT>(job, term).
template <class Schedule, class Epilogue, class A>
struct PortableProduct {
  using T = typename A::T;
  static constexpr int LINE = 128, ROWS = TILE_ROWS + TILE_COLUMNS;

  static constexpr int VEC = 16 / sizeof(T), STEP = 8 * VEC;
  static constexpr bool FLIP_LEFT = Schedule::FLIP_LEFT, FLIP_RIGHT = Schedule::FLIP_RIGHT;

  const Schedule& schedule;
  const Job& job;
  const T* rows[ROWS / 32];  // this thread copies one chunk of every 32nd row

  // Where the 16 bytes `chunk` of a row lie in a stage, so that 8 rows share no bank.
  static DEVICE int swizzled(int row, int chunk) { return row * LINE + (chunk ^ row % 8) * 16; }

  // The same for an element of a flipped operand with WIDTH rows or columns.
  template <int WIDTH>
  static DEVICE int flipped(int term, int at) {
    return term * WIDTH * sizeof(T) + (at / VEC ^ term % 8) * 16 + at % VEC * sizeof(T);
  }

  static DEVICE u8* stage(u32 step) { return shared_memory<u8>() + step % A::STAGES * ROWS * LINE; }

  // In a PAIRED tile the halves take turns every 32 columns, so that each warp has both.
  DEVICE PortableProduct(const Schedule& schedule, const Job& job) : schedule(schedule), job(job) {
    const int r = threadIdx.x / 8;
    if constexpr (!FLIP_LEFT)
      UNROLL for (int i = 0; i < TILE_ROWS / 32; ++i)
        rows[i] = schedule.left_row(job, smaller(32 * i + r, job.rows - 1));
    if constexpr (!FLIP_RIGHT)
      UNROLL for (int i = 0; i < TILE_COLUMNS / 32; ++i)
        rows[TILE_ROWS / 32 + i] = Schedule::PAIRED ? schedule.right_row(job, i % 2, i / 2 * 32 + r)
                                                    : schedule.right_row(job, i / 4, i % 4 * 32 + r);
  }

  template <bool LEFT>
  DEVICE void copy_chunk(int step, int i) const {
    constexpr int WIDTH = LEFT ? TILE_ROWS : TILE_COLUMNS, FIRST = LEFT ? 0 : TILE_ROWS;
    u8* const to = stage(step) + FIRST * LINE;
    if constexpr (LEFT ? FLIP_LEFT : FLIP_RIGHT) {
      const int chunk = 256 * i + threadIdx.x, term = chunk / (WIDTH / VEC);
      const int at = chunk % (WIDTH / VEC) * VEC;
      const auto line = schedule.template line<LEFT>(job, step * STEP + term);
      const int count = smaller(larger(line.count - at, 0), VEC);
      copy_async(to + flipped<WIDTH>(term, at), line.from + (count ? at : 0), count * sizeof(T));
    } else {
      const int r = threadIdx.x / 8, chunk = threadIdx.x % 8, term = step * STEP + chunk * VEC;
      const int count = smaller(larger(schedule.terms - term, 0), VEC);
      copy_async(to + 32 * i * LINE + swizzled(r, chunk), rows[FIRST / 32 + i] + (count ? term : 0),
                 !LEFT || 32 * i + r < job.rows ? count * sizeof(T) : 0);
    }
  }

  // Starts the copies of one of PARTS parts of a step.
  template <int PARTS = 1>
  DEVICE void copy(int step, int part = 0) const {
    constexpr int EACH = ROWS / 32 / PARTS;
    UNROLL for (int i = part * EACH; i < (part + 1) * EACH; ++i) {
      if (i < TILE_ROWS / 32) copy_chunk<true>(step, i);
      else copy_chunk<false>(step, i - TILE_ROWS / 32);
    }
  }

  // The four float32 terms `chunk` of a row or column.
  template <bool FLIP, int WIDTH>
  static DEVICE Pack<float, 4> read(const u8* operand, int at, int chunk) {
    const auto address = [&](int offset) { return reinterpret_cast<const float*>(operand + offset); };
    if constexpr (FLIP) {
      float terms[4];
      UNROLL for (int k = 0; k < 4; ++k) terms[k] = *address(flipped<WIDTH>(4 * chunk + k, at));
      return Pack<float, 4>::of(terms);
    } else {
      return Pack<float, 4>::load(address(swizzled(at, chunk)));
    }
  }

  // Four matrices of 8 x 8. This lane's starts at the row or column `at`, and at the term 8 chunk.
  template <bool FLIP, int WIDTH>
  static DEVICE void read(u32 (&words)[4], const u8* operand, int at, int chunk) {
    const int own = threadIdx.x % 8;
    if constexpr (FLIP) load_matrices_transposed(words, operand + flipped<WIDTH>(8 * chunk + own, at));
    else load_matrices(words, operand + at * LINE + swizzled(own, chunk));
  }

  // Adds a quarter of a step to the sums of a warp, which start at (top, side).
  static DEVICE void add(Strip<8> (&sums)[4], const u8* x, int top, int side, int quarter) {
    const int lane = threadIdx.x % 32;
    const u8* const w = x + TILE_ROWS * LINE;
    if constexpr (same<T, float>) {
      _Pragma("unroll 1") for (int chunk = 2 * quarter; chunk < 2 * quarter + 2; ++chunk) {
        Pack<float, 4> xs[8];
        UNROLL for (int i = 0; i < 8; ++i)
          xs[i] = read<FLIP_LEFT, TILE_ROWS>(x, top + 8 * i + lane / 4, chunk);
        UNROLL for (int j = 0; j < 16; ++j) {
          const auto ws = read<FLIP_RIGHT, TILE_COLUMNS>(w, side + j / 2 * 8 + lane % 4 * 2 + j % 2, chunk);
          UNROLL for (int k = 0; k < 4; ++k)
            UNROLL for (int i = 0; i < 8; ++i) {
              float& sum = sums[i / 2][j / 2][i % 2 * 2 + j % 2];
              sum = fmaf(xs[i][k], ws[k], sum);
            }
        }
      }
    } else {
      u32 xs[4][4], ws[4][4];
      const int odd = lane / 8 % 2, late = lane / 16;
      UNROLL for (int i = 0; i < 4; ++i) {
        read<FLIP_LEFT, TILE_ROWS>(xs[i], x, top + 16 * i + 8 * odd, 2 * quarter + late);
        read<FLIP_RIGHT, TILE_COLUMNS>(ws[i], w, side + 16 * i + 8 * late, 2 * quarter + odd);
      }
      UNROLL for (int i = 0; i < 4; ++i)
        UNROLL for (int j = 0; j < 8; ++j)
          mma(T{}, sums[i][j], xs[i], ws[j / 2][j % 2 * 2], ws[j / 2][j % 2 * 2 + 1]);
    }
  }

  static DEVICE void run(const A& a) {
    static_assert(A::STAGES * ROWS * LINE <= A::SHARED, "the launch must give this much memory");
    const Schedule schedule(a);
    const Job job = schedule.job(blockIdx.x);
    if (job.steps == 0) return;
    const PortableProduct loader(schedule, job);
    UNROLL for (int step = 0; step < A::STAGES - 1; ++step) {
      if (step < job.steps) loader.copy(step);
      commit_copies();
    }

    // Each scheduler has one warp of either half of the rows, so a half-empty tile takes less time.
    const int top = threadIdx.x / 128 * 64, quarter = threadIdx.x / 32 % 4;
    Strip<8> sums[4] = {};
    for (int step = 0; step < job.steps; ++step) {
      wait_copies<A::STAGES - 2>();
      __syncthreads();
      const int ahead = step + A::STAGES - 1;
      if (top < job.rows) {
        UNROLL for (int k = 0; k < 4; ++k) {
          add(sums, stage(step), top, 64 * quarter, k);
          if (ahead < job.steps) loader.template copy<4>(ahead, k);
        }
      } else if (ahead < job.steps) {
        loader.copy(ahead);
      }
      commit_copies();
    }

    AtOnce out;
    UNROLL for (int i = 0; i < 4; ++i)
      if (top + 16 * i < job.rows)
        Epilogue(a, job, top + 16 * i + threadIdx.x % 32 / 4)
            .finish(sums[i], job.column + quarter * (64 >> Schedule::PAIRED), out);
  }
};
