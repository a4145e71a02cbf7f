// A grouped product (grouped.cuh) for experts with many tokens each.
//
// Work   A block multiplies a tile of 128 slots with 256 weight rows: 256 columns of y, or 128 of
//        `w` and 128 of `up`. Each of 8 warps has 64 slots and 64 rows. The operands pass through
//        STAGES buffers in shared memory, 128 bytes of every row at a time. float32 uses plain
//        multiply-adds on the same layout.
#include "grouped.cuh"
#include "ptx/mma.cuh"

constexpr int SLOTS = 128, WEIGHT_ROWS = 256, LINE = 128;
constexpr int STAGE_BYTES = (SLOTS + WEIGHT_ROWS) * LINE;

// Where the 16 bytes `chunk` of a row lie in a stage, so that 8 rows share no bank.
DEVICE int swizzled(int row, int chunk) { return row * LINE + (chunk ^ row % 8) * 16; }

// Copies one chunk of every 32nd row. Each 32 weight rows are permuted so that a thread's sums are
// 8 neighbouring columns, and come from `w` and `up` in turn.
template <class A>
struct Loader {
  using G = Group<A>;
  using T = typename G::T;

  const T* rows[(SLOTS + WEIGHT_ROWS) / 32];
  int count;

  DEVICE Loader(const A& a, const G& group, i64 first) : count(group.count) {
    const int r = threadIdx.x / 8, permuted = r % 8 / 2 * 8 + r / 8 * 2 + r % 2;
    UNROLL for (int i = 0; i < SLOTS / 32; ++i)
      rows[i] = group.x_row(a, smaller(32 * i + r, count - 1));
    UNROLL for (int i = 0; i < WEIGHT_ROWS / 32; ++i) {
      const i64 row = smaller(first + 32 * (i >> G::GATED) + permuted, a.w.shape[1] - 1);
      rows[SLOTS / 32 + i] = i % 2 ? G::second(a).at(group.expert, row) : a.w.at(group.expert, row);
    }
  }

  // Starts the copies of one of PARTS parts of a stage.
  template <int PARTS = 1>
  DEVICE void copy(const A& a, u8* stage, int step, int part = 0) const {
    constexpr int EACH = (SLOTS + WEIGHT_ROWS) / 32 / PARTS;
    const int r = threadIdx.x / 8, chunk = threadIdx.x % 8;
    const int column = step * (LINE / sizeof(T)) + chunk * (16 / sizeof(T));
    const int left = larger(int(a.w.shape[2]) - column, 0);
    const int bytes = smaller<int>(left, 16 / sizeof(T)) * sizeof(T), offset = left ? column : 0;
    UNROLL for (int i = part * EACH; i < (part + 1) * EACH; ++i) {
      const bool live = i >= SLOTS / 32 || 32 * i + r < count;
      copy_async(stage + 32 * i * LINE + swizzled(r, chunk), rows[i] + offset, live ? bytes : 0);
    }
  }
};

// Adds a quarter of a stage to a warp's sums, which are 4 x 8 of the D matrices of `mma`.
template <class T>
DEVICE void multiply(float (&sums)[4][8][4], const u8* x, const u8* w, int quarter) {
  const int lane = threadIdx.x % 32;
  if constexpr (same<T, float>) {
    using P = Pack<float, 4>;
    const auto read = [](const u8* from) { return P::load(reinterpret_cast<const float*>(from)); };
    _Pragma("unroll 1") for (int chunk = 2 * quarter; chunk < 2 * quarter + 2; ++chunk) {
      P xs[8];
      UNROLL for (int i = 0; i < 8; ++i) xs[i] = read(x + 8 * i * LINE + swizzled(lane / 4, chunk));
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

KERNEL(moe_prefill) {
  using G = Group<A>;
  using T = typename G::T;
  const u32 tile = blockIdx.x / u32(a.bands);
  const G group = G::of(a, tile);
  if (group.count == 0) return;
  const i64 first = (blockIdx.x - tile * a.bands) * (WEIGHT_ROWS >> G::GATED);
  const Loader<A> loader(a, group, first);
  const int steps = (a.w.shape[2] * sizeof(T) + LINE - 1) / LINE;
  const auto stage = [](u32 step) { return shared_memory<u8>() + step % A::STAGES * STAGE_BYTES; };
  UNROLL for (int step = 0; step < A::STAGES - 1; ++step) {
    if (step < steps) loader.copy(a, stage(step), step);
    commit_copies();
  }

  // Each scheduler has one warp of either half of the slots, so a half-empty tile takes less time.
  const int lane = threadIdx.x % 32, top = threadIdx.x / 128 * 64, quarter = threadIdx.x / 32 % 4;
  float sums[4][8][4] = {};
  for (int step = 0; step < steps; ++step) {
    wait_copies<A::STAGES - 2>();
    __syncthreads();
    const int ahead = step + A::STAGES - 1;
    if (top < group.count) {
      UNROLL for (int k = 0; k < 4; ++k) {
        multiply<T>(sums, stage(step) + top * LINE, stage(step) + (SLOTS + 64 * quarter) * LINE, k);
        if (ahead < steps) loader.template copy<4>(a, stage(ahead), ahead, k);
      }
    } else if (ahead < steps) {
      loader.copy(a, stage(ahead), ahead);
    }
    commit_copies();
  }

  UNROLL for (int i = 0; i < 8; ++i) {
    if (top + 8 * i + lane / 4 >= group.count) break;
    T* row = a.y.at(group.y_index(a, top + 8 * i + lane / 4));
    UNROLL for (int run = 0; run < 2 - G::GATED; ++run) {
      const i64 column = first + (quarter * (2 - G::GATED) + run) * 32 + lane % 4 * 8;
      float values[8];
      UNROLL for (int j = 0; j < 8; ++j) {
        const auto sum = [&](int run) { return sums[i / 2][4 * run + j / 2][i % 2 * 2 + j % 2]; };
        values[j] = group.finish(a, column + j, sum(run), sum(1));
      }
      if (column < a.y.shape[1]) Pack<T, 8>::of(values).store(row + column);
    }
  }
}
