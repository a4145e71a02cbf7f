// y = rms_norm(x) weight^T + bias + residual, for at most 8 rows of 16-bit x, on Hopper. If GATED,
// y is the SiLU of the weight's first half of results times its second half, each rounded first.
//
// Bytes  The weights, once. They are constants, so they stream into shared memory while earlier
//        kernels still run. A block leaves room for the next kernel's. Asking L2 for more is slower.
// Work   A block takes `each` tiles of 8 weight rows, or pairs of tiles. One warp fills a ring with
//        pieces of them. The others share a piece's columns, and add their sums in a fixed order.
//        FP8 weights are multiplied as float16, by an x that a power of two brings into its range.
//
//        The stream stands still for each instruction after the wait. So the width is compiled in,
//        and addresses are found before. Watching x in place of the wait is no faster.
#include "fp8.cuh"
#include "gating.cuh"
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
  static constexpr bool CODED = PRESENT(A::scales), RESCALED = CODED && same<T, bf16>, NORMED = PRESENT(A::norm);
  static constexpr int SIZE = CODED ? 1 : 2, SIDES = 1 + A::GATED, RUNS = A::INS * SIZE / RUN;
  static constexpr int HEIGHT = A::HEIGHT, FOURS = (HEIGHT + 3) / 4;

  // Two rows of either kind are read at once, from different banks.
  struct alignas(16) Shared {
    u8 pieces[A::STAGES][TILE][PIECE + 64];
    T x[HEIGHT + NORMED][A::INS + (CODED ? 8 : 32)];  // and the norm's weight
    float squares[HEIGHT][WARPS], factors[HEIGHT][WARPS];
    Pipeline<A::STAGES> ring;
  };
  // One for each tile follows.
  struct Results { float sums[WARPS][HEIGHT][TILE], scales[RUNS * CODED + 1][TILE]; };

  const A& a;
  Shared& shared = *shared_memory<Shared>();
  Results* const results = reinterpret_cast<Results*>(&shared + 1);
  const int lane = threadIdx.x % 32, warp = warp_index(), rows = HEIGHT > 2 ? a.x.shape[0] : HEIGHT;
  const int outs = a.y.shape[1], first = blockIdx.x * int(a.each) * TILE;
  const int tiles = smaller(int(a.each), (outs - first) / TILE) * SIDES;
  u32 stage = 0, parity = 0;

  DEVICE int first_row(int tile) const { return first + tile / SIDES * TILE + tile % SIDES * outs; }
  DEVICE void advance() { if (++stage == A::STAGES) stage = 0, parity ^= 1; }

  // By one thread. More pieces in flight would only lengthen the queues, in which the loads of the
  // running kernel wait too.
  DEVICE void produce() {
    u32 turn = 0;
    ROLLED for (int at = 0; at < RUNS * RUN; at += PIECE)
      ROLLED for (int tile = 0; tile < tiles; ++tile, ++turn, advance()) {
        const int bytes = RUNS * RUN % PIECE ? smaller(RUNS * RUN - at, PIECE) : PIECE;
        const auto* const from = a.weight.at(first_row(tile), at / SIZE);
        const u32 flying = turn < A::STAGES ? 2 : 4;
        if (turn >= flying && flying < A::STAGES)
          wait_phase(shared.ring.full[stage - flying + (stage < flying) * A::STAGES], parity ^ (stage < flying));
        wait_phase(shared.ring.empty[stage], parity ^ 1);
        arrive_expecting(shared.ring.full[stage], TILE * bytes);
        UNROLL for (int row = 0; row < TILE; ++row)
          load_constants(shared.pieces[stage][row], from + row * a.weight.stride[0], bytes, shared.ring.full[stage]);
      }
  }

  // A thread fetches, measures and changes the same columns of every row, which its warp multiplies.
  u32 own = lane / (32 / SIZE) * (PIECE / SIZE) + 8 * (warp * (32 / SIZE) + lane % (32 / SIZE));

  // Calls visit(how far a vector lies beyond `own`).
  template <class Visit>
  DEVICE void each_vector(Visit visit) const {
    _Pragma("unroll 4") for (int at = 0; at < A::INS; at += 8 * WORKERS)
      if (A::INS % (8 * WORKERS) == 0 || own + at < A::INS) visit(at);
  }

  DEVICE void fetch(int row, const T* from) const {
    each_vector([&](int at) { copy_async(shared.x[row] + own + at, from + at); });
  }

  DEVICE P x_at(int row, int at) const { return P::load(shared.x[row] + own + at); }

  DEVICE P gained(P x, int at) const {
    if constexpr (NORMED) x = times(x, x_at(HEIGHT, at));
    return x;
  }

  // Shares the warps' sums of squares, and gives this warp's peak.
  DEVICE float measure(int row) {
    float squares = 0.0f;
    u32 peaks = 0;
    each_vector([&](int at) {
      const P x = x_at(row, at), scaled = gained(x, at);
      UNROLL for (int w = 0; w < 4; ++w) {
        squares += fmaf(x[2 * w], x[2 * w], x[2 * w + 1] * x[2 * w + 1]);
        peaks = larger_magnitudes(T{}, peaks, scaled.word[w]);
      }
    });
    const u32 peak = RESCALED ? warp_max(larger(peaks, peaks << 16)) : 0;
    if constexpr (NORMED) {
      squares = warp_reduce(squares);
      if (lane == 0) shared.squares[row][warp] = squares;
      sync_at(1, WORKERS);
    }
    return __uint_as_float(peak);
  }

  DEVICE void prepare(int row) {
    float peak = measure(row), rstd = 1.0f;
    if constexpr (NORMED) {
      const auto parts = Pack<float, WARPS>::load(shared.squares[row]);
      const auto four = [&](int i) { return (parts[i] + parts[i + 1]) + (parts[i + 2] + parts[i + 3]); };
      peak *= rstd = rsqrtf(fmaf(four(0) + four(4), 1.0f / A::INS, a.eps));
    }
    const u32 exponent = smaller(larger(__float_as_uint(peak) >> 23, 32u), 254u);
    const float factor = __uint_as_float((267 - exponent) << 23);  // the peak becomes 2^13 or so
    if (RESCALED && lane == 0) shared.factors[row][warp] = __uint_as_float((exponent - 13) << 23);
    each_vector([&](int at) {
      const P x = NORMED ? gained(multiplied<T>(x_at(row, at), rstd), at) : x_at(row, at);
      if constexpr (RESCALED) multiplied<half>(x, factor).store(reinterpret_cast<half*>(shared.x[row] + own + at));
      else x.store(shared.x[row] + own + at);
    });
  }

  template <class U>
  static DEVICE Pack<U, 8> multiplied(const P& x, float factor) {
    float y[8];
    UNROLL for (int j = 0; j < 8; ++j) y[j] = x[j] * factor;
    return Pack<U, 8>::of(y);
  }

  // Eight weights of row lane / 4 are a lane's whole left operand. Its upper rows have their even
  // words and meet the right one's even columns. So two columns hold a row of x, and a product four.
  static constexpr int PRODUCTS = 8 / SIZE;  // of a warp for a piece, in two runs
  struct Taken { Words<4> vectors[4]; };
  struct Lefts { Words<4> of[PRODUCTS]; };
  u32 in_piece = lane / 4 * sizeof(shared.pieces[0][0]) + 2 * RUN * warp + lane % 4 * 16;
  int refills = tiles * ((RUNS * RUN + PIECE - 1) / PIECE) - A::STAGES;

  DEVICE Taken take() {
    Taken taken;
    wait_phase(shared.ring.full[stage], parity);
    UNROLL for (int i = 0; i < 4; ++i)
      taken.vectors[i] = *reinterpret_cast<const Words<4>*>(&shared.pieces[stage][0][0] + in_piece + 64 * i);
    // `release_after_reads`, but by each lane, or racecheck objects.
    if (refills-- > 0) fence_shared(), arrive(shared.ring.empty[stage]);
    advance();
    return taken;
  }

  static DEVICE Lefts widened(const Taken& taken) {
    Lefts lefts;
    UNROLL for (int i = 0; i < 2 * PRODUCTS; ++i) {
      const u32* const from = taken.vectors[i * SIZE / 4].word;
      Words<2> two = {{from[i % 2 * 2], from[i % 2 * 2 + 1]}};
      if constexpr (CODED) two = e4m3_word_to_halves(from[i % 4]);
      UNROLL for (int j = 0; j < 2; ++j) lefts.of[i / 2].word[i % 2 * 2 + j] = two.word[j];
    }
    return lefts;
  }

  DEVICE void consume(Taken next) {
    ROLLED for (int start = 0; start < RUNS; start += 2 * WARPS) {
      const int run = start + 2 * warp;
      const auto exists = [&](int half) { return RUNS % (2 * WARPS) == 0 || run + half < RUNS; };
      u32 x[FOURS][2 * PRODUCTS] = {};
      UNROLL for (int four = 0; four < FOURS; ++four) {
        const T* const from = shared.x[smaller(4 * four + lane / 8, rows - 1)] + (run * RUN + lane % 4 * 16) / SIZE + lane / 4 % 2 * 2;
        UNROLL for (int i = 0; i < 2 * PRODUCTS; ++i)
          if (exists(i / PRODUCTS))
            x[four][i] = *reinterpret_cast<const u32*>(from + (i * SIZE / 4 * 64 + i * SIZE % 4 * 4) / SIZE);
      }
      ROLLED for (int tile = 0; tile < tiles; ++tile) {
        const Lefts lefts = widened(next);
        const auto wanted = [&](int four) { return 4 * four + lane % 4 < HEIGHT; };
        float* const total = &results[tile].sums[warp][0][0] + lane % 4 * TILE + lane / 4;
        float by[2], sums[FOURS];
        UNROLL for (int half = 0; half < 2; ++half)
          by[half] = CODED && exists(half) ? results[tile].scales[run + half][lane / 4] : 1.0f;
        UNROLL for (int four = 0; four < FOURS; ++four) sums[four] = start && wanted(four) ? total[4 * TILE * four] : 0.0f;
        if (tile + 1 < tiles || start + 2 * WARPS < RUNS) next = take();
        UNROLL for (int four = 0; four < FOURS; ++four) {
          UNROLL for (int half = 0; half < 2; ++half) {
            if (!exists(half)) break;
            float d[4] = {};
            UNROLL for (int i = half * PRODUCTS / 2; i < (half + 1) * PRODUCTS / 2; ++i)
              mma(Either<CODED, ::half, T>{}, d, lefts.of[i].word, x[four][2 * i], x[four][2 * i + 1]);
            sums[four] = fmaf(d[0] + d[3], by[half], sums[four]);
          }
          if (wanted(four)) total[4 * TILE * four] = sums[four];
        }
      }
    }
  }

  // A thread has at most one of the block's results.
  const int row = threadIdx.x / TILE % HEIGHT, tile = threadIdx.x / TILE / HEIGHT * SIDES;
  const int column = first_row(tile) + threadIdx.x % TILE;
  const bool writes = row < rows && tile < tiles;

  DEVICE float result(const float (&bias)[SIDES]) const {
    float y[SIDES] = {};
    UNROLL for (int side = 0; side < SIDES; ++side) {
      UNROLL for (int whose = 0; whose < WARPS; ++whose)
        y[side] = fmaf(results[tile + side].sums[whose][row][threadIdx.x % TILE],
                       RESCALED ? shared.factors[row][whose] : 1.0f, y[side]);
      y[side] = rounded<T>(y[side] + bias[side]);
    }
    return A::GATED ? rounded<T>(Silu::at(y[0]).value * y[SIDES - 1]) : y[0];
  }

  DEVICE void work() {
    if constexpr (NORMED) fetch(HEIGHT, a.norm.at(own));
    if constexpr (CODED) ROLLED for (int i = lane / 2; i < tiles * TILE; i += 16)
      ROLLED for (int run = 2 * warp + lane % 2; run < RUNS; run += 2 * WARPS)
        copy_few_async<4>(&results[i / TILE].scales[run][i % TILE],
                          a.scales.at(first_row(i / TILE) + i % TILE, run * RUN >> a.width_bits));
    float bias[SIDES] = {}, residual = 0.0f;
    if (writes) UNROLL for (int side = 0; side < SIDES; ++side) bias[side] = value_or(a.bias, column + side * outs, 0.0f);
    const T* x = a.x.at(0, own);
    auto* y = a.y.at(row, column);
    auto* added = PRESENT(a.residual) ? a.residual.data : nullptr;
    if constexpr (PRESENT(a.residual)) added = a.residual.at(row, column), forget(added);
    forget(x), forget(y), forget(own), forget(in_piece);
    const Taken taken = tiles > 0 ? take() : Taken{};  // a block may only keep a place

    wait_for_previous_kernel();
    ROLLED for (int i = 0; i < rows; ++i) fetch(i, x + i * a.x.stride[0]);
    if (PRESENT(a.residual) && writes) residual = to_float(*added);
    commit_copies(), wait_copies<0>();
    if constexpr (NORMED || RESCALED) ROLLED for (int i = 0; i < rows; ++i) prepare(i);
    __syncwarp();
    consume(taken);
    sync_at(1, WORKERS);
    if (writes) store_float(y, result(bias) + residual);
  }
};

KERNEL(serving_linear) {
  using S = Serving<A>;
  static_assert(A::THREADS == WORKERS + 32);
  static_assert(sizeof(typename S::Shared) <= A::FIXED_BYTES && sizeof(typename S::Results) == A::TILE_BYTES);
  S block{a};
  if (threadIdx.x == 0) block.shared.ring.init(1, WORKERS), fence_shared();
  __syncthreads();
  start_next_kernel();
  if (block.warp < WARPS) block.work();
  else if (elected()) block.produce();
}
