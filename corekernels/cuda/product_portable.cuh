// The product (product.cuh) for any card, with an epilogue InRegisters.
//
// Work   A block does the job of its own number. Each of 8 warps has 64 rows and 64 columns. The
//        operands pass through STAGES buffers in shared memory, 128 bytes of every row at a time.
//        float32 uses plain multiply-adds on the same layout.
#include "product.cuh"
#include "ptx/mma.cuh"

// Beside job(number), the Schedule gives the operands as aligned rows of `terms` values:
// left_row(job, i), and right_row(job, half, i) for column i of either half of the tile.
template <class Schedule, class Epilogue, class A>
struct PortableProduct {
  using T = typename A::T;
  static constexpr int LINE = 128, ROWS = TILE_ROWS + TILE_COLUMNS;

  const T* rows[ROWS / 32];  // this thread copies one chunk of every 32nd row
  int left_rows, terms;

  // Where the 16 bytes `chunk` of a row lie in a stage, so that 8 rows share no bank.
  static DEVICE int swizzled(int row, int chunk) { return row * LINE + (chunk ^ row % 8) * 16; }

  static DEVICE u8* stage(u32 step) { return shared_memory<u8>() + step % A::STAGES * ROWS * LINE; }

  // In a PAIRED tile the halves take turns every 32 columns, so that each warp has both.
  DEVICE PortableProduct(const Schedule& schedule, const Job& job)
      : left_rows(job.rows), terms(schedule.terms) {
    const int r = threadIdx.x / 8;
    UNROLL for (int i = 0; i < TILE_ROWS / 32; ++i)
      rows[i] = schedule.left_row(job, smaller(32 * i + r, job.rows - 1));
    UNROLL for (int i = 0; i < TILE_COLUMNS / 32; ++i)
      rows[TILE_ROWS / 32 + i] = Schedule::PAIRED ? schedule.right_row(job, i % 2, i / 2 * 32 + r)
                                                  : schedule.right_row(job, i / 4, i % 4 * 32 + r);
  }

  // Starts the copies of one of PARTS parts of a step.
  template <int PARTS = 1>
  DEVICE void copy(int step, int part = 0) const {
    constexpr int EACH = ROWS / 32 / PARTS;
    const int r = threadIdx.x / 8, chunk = threadIdx.x % 8;
    const int term = step * (LINE / sizeof(T)) + chunk * (16 / sizeof(T));
    const int left = larger(terms - term, 0);
    const int bytes = smaller<int>(left, 16 / sizeof(T)) * sizeof(T), offset = left ? term : 0;
    UNROLL for (int i = part * EACH; i < (part + 1) * EACH; ++i) {
      const bool live = i >= TILE_ROWS / 32 || 32 * i + r < left_rows;
      u8* const to = stage(step) + 32 * i * LINE + swizzled(r, chunk);
      copy_async(to, rows[i] + offset, live ? bytes : 0);
    }
  }

  // Adds a quarter of a step to a warp's sums.
  static DEVICE void add(Strip<8> (&sums)[4], const u8* x, const u8* w, int quarter) {
    const int lane = threadIdx.x % 32;
    if constexpr (same<T, float>) {
      using P = Pack<float, 4>;
      const auto read = [](const u8* at) { return P::load(reinterpret_cast<const float*>(at)); };
      _Pragma("unroll 1") for (int chunk = 2 * quarter; chunk < 2 * quarter + 2; ++chunk) {
        P xs[8];
        UNROLL for (int i = 0; i < 8; ++i)
          xs[i] = read(x + 8 * i * LINE + swizzled(lane / 4, chunk));
        UNROLL for (int j = 0; j < 16; ++j) {
          const P ws = read(w + j / 2 * 8 * LINE + swizzled(lane % 4 * 2 + j % 2, chunk));
          UNROLL for (int k = 0; k < 4; ++k)
            UNROLL for (int i = 0; i < 8; ++i) {
              float& sum = sums[i / 2][j / 2][i % 2 * 2 + j % 2];
              sum = fmaf(xs[i][k], ws[k], sum);
            }
        }
      }
    } else {
      u32 xs[4][4], ws[4][4];
      UNROLL for (int i = 0; i < 4; ++i) {
        load_matrices(xs[i], x + 16 * i * LINE + swizzled(lane % 16, 2 * quarter + lane / 16));
        load_matrices(ws[i], w + 16 * i * LINE +
                                 swizzled(lane / 16 * 8 + lane % 8, 2 * quarter + lane / 8 % 2));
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
          add(sums, stage(step) + top * LINE, stage(step) + (TILE_ROWS + 64 * quarter) * LINE, k);
          if (ahead < job.steps) loader.template copy<4>(ahead, k);
        }
      } else if (ahead < job.steps) {
        loader.copy(ahead);
      }
      commit_copies();
    }

    UNROLL for (int i = 0; i < 4; ++i)
      if (top + 16 * i < job.rows)
        Epilogue(a, job, top + 16 * i + threadIdx.x % 32 / 4)
            .finish(sums[i], job.column + quarter * (64 >> Schedule::PAIRED));
  }
};
