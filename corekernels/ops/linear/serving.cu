// y = rms_norm(x) weight^T + bias + residual, for at most 8 rows of 16-bit x, on Hopper. If GATED,
// y is the SiLU of the weight's first half of results times its second half, each rounded first.
//
// Bytes  The weights, once. They are constants, so they stream into shared memory while earlier
//        kernels still run. A block leaves room for the next kernel's. Asking L2 for more is slower.
// Work   A block takes `each` tiles of 8 weight rows, or pairs of tiles. One warp fills a ring with
//        pieces of them. The others share a piece's columns, and add their sums in a fixed order.
//        FP8 weights are multiplied as float16, by an x that a power of two brings into its range.
#include "fp8.cuh"
#include "gates.cuh"
#include "pipeline.cuh"
#include "reduce.cuh"

#undef WAITS_ITSELF
#define WAITS_ITSELF true

#define ROLLED _Pragma("unroll 1")  // two blocks must fit in the registers

constexpr int TILE = 8, WARPS = 8, WORKERS = 32 * WARPS;
constexpr int RUN = 128, PIECE = 2 * RUN * WARPS;  // bytes of a row: with one scale, and in a piece

template <class A>
struct Serving {
  using T = ITEM(A::x);
  using P = Pack<T, 8>;
  static constexpr bool CODED = PRESENT(A::scales), RESCALED = CODED && same<T, bf16>;
  static constexpr bool MEASURED = PRESENT(A::norm) || RESCALED;
  static constexpr int SIZE = CODED ? 1 : 2, SIDES = 1 + A::GATED;

  using Row = u8[PIECE + 64];  // two rows are read at once, from different banks
  struct Measures { float squares, peak; };
  struct alignas(16) Shared {
    Row pieces[A::STAGES][TILE];
    Pipeline<A::STAGES> ring;
    Measures measures[TILE][WARPS];
    float factors[TILE];
  };

  const A& a;
  Shared& shared = *shared_memory<Shared>();
  const int lane = threadIdx.x % 32, warp = warp_index(), rows = a.x.shape[0], ins = a.x.shape[1];
  const int outs = a.y.shape[1], first = blockIdx.x * int(a.each) * TILE;
  const int columns = smaller(int(a.each) * TILE, outs - first), tiles = columns / TILE * SIDES;

  // After `shared` come the rows of x, the norm's weight, each warp's sums, and the scales.
  DEVICE T* x_row(int row) const { return reinterpret_cast<T*>(&shared + 1) + row * int(a.pitch); }
  DEVICE T* gains() const { return x_row(rows); }
  DEVICE float* sums(int tile, int row, int whose) const {
    return reinterpret_cast<float*>(x_row(rows + PRESENT(a.norm))) +
           ((tile * WARPS + whose) * rows + row) * TILE;
  }

  DEVICE float* scales(int tile, int run) const {
    return sums(tiles, 0, 0) + (tile * (ins / RUN) + run) * TILE;
  }
  DEVICE int first_row(int tile) const { return first + tile / SIDES * TILE + tile % SIDES * outs; }

  // By one thread. More pieces in flight would only lengthen the queues, in which the loads of the
  // running kernel wait too.
  DEVICE void produce() {
    u32 turn = 0;
    ROLLED for (int tile = 0; tile < tiles; ++tile)
      ROLLED for (int at = 0; at < ins * SIZE; at += PIECE, ++turn) {
        const int bytes = smaller(ins * SIZE - at, PIECE);
        const auto* const from = a.weight.at(first_row(tile), at / SIZE);
        const u32 flying = turn < A::STAGES ? 2 : 4;
        if (turn >= flying && flying < A::STAGES) shared.ring.wait(turn - flying);
        Barrier& full = shared.ring.acquire(turn);
        arrive_expecting(full, TILE * bytes);
        UNROLL for (int row = 0; row < TILE; ++row)
          load_constants(shared.pieces[turn % A::STAGES][row], from + row * a.weight.stride[0], bytes, full);
      }
  }

  // A thread fetches, measures and changes the same columns of every row.
  template <class Visit>
  DEVICE void each_vector(Visit visit) const {
    ROLLED for (int at = 8 * threadIdx.x; at < ins; at += 8 * WORKERS) visit(at);
  }

  DEVICE float gain(const P& gains, int j) const { return PRESENT(a.norm) ? gains[j] : 1.0f; }
  DEVICE P gains_at(int at) const { return PRESENT(a.norm) ? P::load(gains() + at) : P{}; }

  DEVICE void measure(int row) {
    Measures own = {};
    each_vector([&](int at) {
      const P x = P::load(x_row(row) + at), gains = gains_at(at);
      UNROLL for (int j = 0; j < 8; ++j) {
        if constexpr (PRESENT(a.norm)) own.squares = fmaf(x[j], x[j], own.squares);
        if constexpr (RESCALED) own.peak = fmaxf(own.peak, fabsf(x[j] * gain(gains, j)));
      }
    });
    own = warp_reduce(own, joined);
    if (lane == 0) shared.measures[row][warp] = own;
  }

  static DEVICE Measures joined(Measures one, Measures other) {
    return {one.squares + other.squares, fmaxf(one.peak, other.peak)};
  }

  DEVICE void prepare(int row) {
    Measures all = {};
    if constexpr (MEASURED) UNROLL for (const Measures& part : shared.measures[row]) all = joined(all, part);
    const float rstd = PRESENT(a.norm) ? rsqrtf(fmaf(all.squares, a.per_column, a.eps)) : 1.0f;
    const u32 exponent = smaller(larger(__float_as_uint(all.peak * rstd) >> 23 & 255, 32u), 254u);
    const float factor = __uint_as_float((267 - exponent) << 23);  // the peak becomes 2^13 or so
    if (RESCALED && threadIdx.x == 0) shared.factors[row] = __uint_as_float((exponent - 13) << 23);
    each_vector([&](int at) {
      const P x = P::load(x_row(row) + at), gains = gains_at(at);
      float y[8];
      UNROLL for (int j = 0; j < 8; ++j) {
        const int from = j % 2 + j / 4 * 2 + j / 2 % 2 * 4;  // the middle words trade places
        y[j] = PRESENT(a.norm) ? rounded<T>(x[from] * rstd) * gains[from] : x[from];
        if constexpr (RESCALED) y[j] = (PRESENT(a.norm) ? rounded<T>(y[j]) : y[j]) * factor;
      }
      if constexpr (RESCALED) Pack<half, 8>::of(y).store(reinterpret_cast<half*>(x_row(row) + at));
      else P::of(y).store(x_row(row) + at);
    });
  }

  // Of one run, for this lane's two weight rows. Eight values of x are a whole left operand, whose
  // upper rows meet the first four weights in one product, and its lower rows the others in another.
  static DEVICE Sums<2> multiply(const u8* x, const u8* weights) {
    float upper[4] = {}, lower[4] = {};
    UNROLL for (int at = 0; at < RUN; at += 64) {
      const Words<4> w = *reinterpret_cast<const Words<4>*>(weights + at);
      UNROLL for (int i = 0; i < 2 / SIZE; ++i) {
        const Words<4> left = *reinterpret_cast<const Words<4>*>(x + 2 / SIZE * at + 16 * i);
        if constexpr (CODED) {
          const Words<2> one = e4m3_word_to_halves(w.word[2 * i]), other = e4m3_word_to_halves(w.word[2 * i + 1]);
          mma(half{}, upper, left.word, one.word[0], one.word[1]);
          mma(half{}, lower, left.word, other.word[0], other.word[1]);
        } else {
          mma(T{}, upper, left.word, w.word[0], w.word[1]), mma(T{}, lower, left.word, w.word[2], w.word[3]);
        }
      }
    }
    return {upper[0] + lower[2], upper[1] + lower[3]};
  }

  DEVICE void consume() {
    const int g = lane / 4, c = lane % 4, runs = ins * SIZE / RUN;
    u8* const base = shared_memory<u8>();
    const auto offset = [&](const void* place) {  // one that the compiler keeps, and does not work out again
      u32 bytes = static_cast<const u8*>(place) - base;
      return forget(bytes), bytes;
    };
    const u32 x = offset(x_row(smaller(g, rows - 1)) + (2 * warp * RUN + 16 * c) / SIZE);
    const u32 own = offset(shared.pieces[0][g] + 2 * warp * RUN + 16 * c);
    u32 stage = 0, parity = 0, scale = offset(scales(0, 2 * warp) + 2 * c), total = offset(sums(0, g, warp) + 2 * c);
    ROLLED for (int tile = 0; tile < tiles; ++tile) {
      Sums<2> totals = {};
      ROLLED for (int start = 0; start < runs; start += 2 * WARPS) {
        wait_phase(shared.ring.full[stage], parity);
        UNROLL for (int half = 0; half < 2; ++half) {
          const int run = start + half;
          if (!A::WHOLE && run + 2 * warp >= runs) break;
          Sums<2> part = multiply(base + x + run * (2 / SIZE * RUN), base + own + stage * TILE * sizeof(Row) + half * RUN);
          const auto by = CODED ? Pack<float, 2>::load(reinterpret_cast<float*>(base + scale) + run * TILE) : Pack<float, 2>{};
          UNROLL for (int j = 0; j < 2; ++j) totals[j] = fmaf(part[j], CODED ? by[j] : 1.0f, totals[j]);
        }
        arrive(shared.ring.empty[stage]);
        if (++stage == A::STAGES) stage = 0, parity ^= 1;
      }
      if (g < rows) Pack<float, 2>::of(totals.value).store(reinterpret_cast<float*>(base + total));
      scale += 4 * TILE * runs, total += 4 * TILE * WARPS * rows;
    }
  }

  // Output i of this block is in row i / columns.
  struct Addends { float bias[SIDES], residual; };
  DEVICE Addends addends(int i) const {
    Addends own = {};
    if (i >= rows * columns) return own;
    const int row = i / columns, column = first + i % columns;
    UNROLL for (int side = 0; side < SIDES; ++side) own.bias[side] = value_or(a.bias, column + side * outs, 0.0f);
    if constexpr (PRESENT(a.residual)) own.residual = to_float(*a.residual.at(row, column));
    return own;
  }

  DEVICE void finish(int i, const Addends& own) const {
    const int row = i / columns, column = i % columns;
    float y[SIDES] = {};
    UNROLL for (int side = 0; side < SIDES; ++side) {
      UNROLL for (int whose = 0; whose < WARPS; ++whose)
        y[side] += sums(column / TILE * SIDES + side, row, whose)[column % TILE];
      y[side] = rounded<T>(fmaf(y[side], RESCALED ? shared.factors[row] : 1.0f, own.bias[side]));
    }
    if constexpr (A::GATED) y[0] = rounded<T>(Silu::at(y[0]).value * y[1]);
    store_float(a.y.at(row, first + column), y[0] + own.residual);
  }

  DEVICE void work() {
    if constexpr (PRESENT(a.norm)) each_vector([&](int at) { copy_async(gains() + at, a.norm.at(at)); });
    if constexpr (CODED) for (int row = threadIdx.x / 16; row < tiles * TILE; row += WORKERS / 16)
      ROLLED for (int run = threadIdx.x % 16; run < ins / RUN; run += 16)
        copy_few_async<4>(scales(row / TILE, run) + row % TILE,
                          a.scales.at(first_row(row / TILE) + row % TILE, run * RUN >> a.width_bits));
    wait_for_previous_kernel();
    ROLLED for (int row = 0; row < rows; ++row)
      each_vector([&](int at) { copy_async(x_row(row) + at, a.x.at(row, at)); });
    Addends own = addends(threadIdx.x);
    commit_copies(), wait_copies<0>();
    if constexpr (MEASURED) {
      ROLLED for (int row = 0; row < rows; ++row) measure(row);
      sync_at(1, WORKERS);
    }
    ROLLED for (int row = 0; row < rows; ++row) prepare(row);
    sync_at(1, WORKERS);
    consume();
    sync_at(1, WORKERS);
    ROLLED for (int i = threadIdx.x; i < rows * columns; own = addends(i += WORKERS)) finish(i, own);
  }
};

KERNEL(serving_linear) {
  using S = Serving<A>;
  static_assert(A::THREADS == WORKERS + 32 && sizeof(typename S::Shared) <= A::FIXED_BYTES);
  S block{a};
  if (threadIdx.x == 0) block.shared.ring.init(1, WORKERS), fence_shared();
  __syncthreads();
  start_next_kernel();
  if (block.warp < WARPS) block.work();
  else if (block.lane == 0) block.produce();
}
