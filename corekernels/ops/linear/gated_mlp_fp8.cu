// What a gated MLP (gated_mlp.cu) does between its products in FP8: it hands them codes.
#include "fp8_tiles.cuh"
#include "gating.cuh"
#include "product_fp8.cuh"

// A tile's 128 columns of h are one block of the next product's left operand.
template <class A>
struct GatingToCodes : InRegisters {
  using P = Pack<typename A::T, 8>;

  const A& a;
  int row;

  DEVICE GatingToCodes(const A& a, const Job& job, int row) : a(a), row(job.row + row) {}

  DEVICE void finish(const Strip<32>& sums, int first, AtOnce&) const {
    UNROLL for (int half = 0; half < 2; ++half) {
      const int own = row + 8 * half;
      const auto column = [&](int run) { return first + 32 * run + int(threadIdx.x % 4 * 8); };
      const auto exists = [&](int run) { return own < a.rows && column(run) < a.codes.shape[1]; };
      P h[4];
      float peak = 0.0f;
      UNROLL for (int run = 0; run < 4; ++run) {
        const auto rounded_from = [&](int start) {
          P pack = own_pairs<typename A::T>(start + 4 * run, [&](int i, int e) { return sums[i][2 * half + e]; });
          return transpose_in_fours(pack.word), pack;
        };
        const P gate = rounded_from(0), up = rounded_from(16);
        h[run] = gated<typename A::GATE>(gate, up);
        UNROLL for (int j = 0; j < 8; ++j) peak = raised_peak(peak, h[run][j]);
        if constexpr (PRESENT(a.h)) store_once(exists(run), a.h.at(own, column(run)), h[run].word);
        if constexpr (PRESENT(a.gate)) {
          store_once(exists(run), a.gate.at(own, column(run)), gate.word);
          store_once(exists(run), a.up.at(own, column(run)), up.word);
        }
      }
      const float scale = power_for(warp_reduce<4>(peak, Max())), inverse = inverse_of_power(scale);
      if (own < a.rows && threadIdx.x % 4 == 0) *a.scales.at(own, first / FP8_BLOCK) = scale;
      UNROLL for (int run = 0; run < 4; ++run) {
        const auto codes = Codes<8>::of([&](int j) { return finite_or_nan(h[run][j]) * inverse; });
        if (exists(run)) codes.store(a.codes, a.codes.at(own, column(run)), 8);
      }
    }
  }
};

KERNEL(gate_and_up_fp8) { HopperProduct<Scaled<A>, GatingToCodes<A>, A>::run(a); }

// dgate, dup and h, in that order: as they are if WIDE, the first two as codes for the gradient of
// x if STRAIGHT, and all for those of the weights if FLIPPED. `h` holds dh at first.
//
// Bytes  With B the size of h in 16 bits: 3B in, and 3B, B and 1.5B out.
KERNEL(gated_gradients_to_codes) {
  using T = ITEM(a.h);
  Patches<A> own(a);
  const auto gates = own.in(a.gate);
  const auto ups = own.in(a.up);
  const auto dhs = own.in(a.h);
  UNROLL for (int first = 0; first < 8; first += 4) {
    Pack<T, 8> gate[4], up[4], dh[4];
    UNROLL for (int i = 0; i < 4; ++i)
      gate[i] = gates.load(first + i), up[i] = ups.load(first + i), dh[i] = dhs.load(first + i);
    Pack<T, 8> packs[3][4];
    UNROLL for (int i = 0; i < 4; ++i) {
      const auto found = ungated<typename A::GATE>(gate[i], up[i], dh[i]);
      packs[0][i] = found.dgate, packs[1][i] = found.dup, packs[2][i] = found.h;
    }
    UNROLL for (int n = 0; n < 3; ++n) {
      if (n < 2 || A::FLIPPED) UNROLL for (int i = 0; i < 4; ++i) packs[n][i].store(own.template staged<T>(n, first + i));
      if constexpr (A::WIDE) {
        const auto to = own.in(a.wide[n]);
        UNROLL for (int i = 0; i < 4; ++i) to.store(first + i, packs[n][i]);
      }
    }
  }
  if constexpr (A::STRAIGHT)
    _Pragma("unroll 1") for (int n = 0; n < 2; ++n) own.template cast_staged<T, false, false>(n, a.codes[n], a.scales[n]);
  if constexpr (A::FLIPPED) {
    __syncthreads();
    _Pragma("unroll 1") for (int n = 0; n < 2; ++n)
      own.template cast_staged<T, true, false>(n, a.flipped_codes[n], a.flipped_scales[n]);
    own.template cast_staged<T, true, true>(2, a.flipped_codes[2], a.flipped_scales[2]);
  }
}
