// A causal convolution of each channel of x[batch, length, channels] with its own TAPS weights.
//
//   p = the state, then b * x;  y[t] = c[t] * activation(bias + sum_j weight[j] * p[t + j])
//
// The final state is the last TAPS - 1 values of p. Absent, b and c are 1.
//
// Bytes  x, b and c in, y out. Backward, which has no b or c: x and dy in, dx out.
// Work   A thread slides a window along TILE tokens of VEC channels. Only a sequence's first tile
//        touches its state, and reads before it writes, so the state can be updated in place.
#include "gates.cuh"
#include "sequences.cuh"

template <class A>
struct Convolution {
  static constexpr int VEC = A::VEC, PAST = A::TAPS - 1;

  const A& a;
  const Sequence sequence;
  const i64 channel, count;  // this thread's first channel, and how many exist from there on

  template <class Source>
  DEVICE auto place(const Source& array, i64 token) const {
    if constexpr (Source::access == Access::absent) return nullptr;
    else return array.at(sequence.row, sequence.start + token, channel);
  }

  template <class Source>
  DEVICE auto load(const Source& array, i64 token) const {
    if constexpr (Source::access == Access::absent) return Pack<float, VEC>{};
    else return load_some<VEC>(array, place(array, token), count);
  }

  // p at a token, which counts back into the state if it is negative.
  DEVICE void recall(float (&p)[VEC], i64 token) const {
    if (token >= 0) {
      const auto x = load(a.x, token);
      const auto b = load(a.b, token);
      UNROLL for (int e = 0; e < VEC; ++e) p[e] = PRESENT(a.b) ? x[e] * b[e] : x[e];
      return;
    }
    UNROLL for (int e = 0; e < VEC; ++e) {
      p[e] = 0.0f;
      if constexpr (PRESENT(a.state))
        if (e < count) p[e] = to_float(*a.state.at(sequence.index, channel + e, PAST + token));
    }
  }

  DEVICE void write_state() const {
    float last[A::TAPS][VEC];
    UNROLL for (int j = 0; j < PAST; ++j) recall(last[j], sequence.length - PAST + j);
    UNROLL for (int e = 0; e < VEC; ++e)
      UNROLL for (int j = 0; j < PAST; ++j)
        if (e < count) store_float(a.final_state.at(sequence.index, channel + e, j), last[j][e]);
  }

  DEVICE void begin(i64 first, float (&window)[A::TAPS][VEC], float (&weight)[A::TAPS][VEC],
                    float (&bias)[VEC]) const {
    UNROLL for (int j = 0; j < PAST; ++j) recall(window[j], first - PAST + j);
    UNROLL for (int e = 0; e < VEC; ++e) {
      bias[e] = e < count ? value_or(a.bias, channel + e, 0.0f) : 0.0f;
      if constexpr (A::PACKED_TAPS) {
        const auto taps = Pack<ITEM(a.weight), A::TAPS>::load(a.weight.at(channel + smaller<i64>(e, count - 1)));
        UNROLL for (int j = 0; j < A::TAPS; ++j) weight[j][e] = taps[j];
      } else {
        UNROLL for (int j = 0; j < A::TAPS; ++j)
          weight[j][e] = e < count ? to_float(*a.weight.at(channel + e, j)) : 0.0f;
      }
    }
  }

  // Writes the gradient of p at a token, or within the state, to which the final state adds.
  DEVICE void put_gradient(i64 token, float (&dp)[VEC]) const {
    if constexpr (PRESENT(a.dfinal_state))
      if (const i64 j = token - sequence.length + PAST; j >= 0)
        UNROLL for (int e = 0; e < VEC; ++e)
          if (e < count) dp[e] += to_float(*a.dfinal_state.at(sequence.index, channel + e, j));
    if (token >= 0) {
      store_some(a.dx, place(a.dx, token), count, Pack<ITEM(a.dx), VEC>::of(dp));
    } else if constexpr (PRESENT(a.dstate)) {
      UNROLL for (int e = 0; e < VEC; ++e)
        if (e < count) store_float(a.dstate.at(sequence.index, channel + e, PAST + token), dp[e]);
    }
  }

  // A token's gradient is whole PAST tokens later, so the thread runs that far past its tile. It
  // leaves its tile's share of the parameters' gradients in the row `slot` of theirs.
  DEVICE void run_back(i64 first, u32 slot) const {
    float window[A::TAPS][VEC], weight[A::TAPS][VEC], bias[VEC];
    float dp[A::TAPS][VEC] = {}, dweight[A::TAPS][VEC] = {}, dbias[VEC] = {};
    const int left = int(smaller<i64>(sequence.length - first, A::TILE + PAST));
    const int own = smaller(left, A::TILE), steps = left > 0 || first == 0 ? own + PAST : 0;
    using X = decltype(load(a.x, 0));
    using Dy = decltype(load(a.dy, 0));
    struct { X x[A::AHEAD]; Dy dy[A::AHEAD]; } next;
    auto x_at = place(a.x, first);
    [[maybe_unused]] auto dy_at = place(a.dy, first);
    const auto fetch = [&](int from, bool inside) {
      next = {};
      UNROLL for (int i = 0; i < A::AHEAD; ++i) {
        if (inside || from + i < left) {
          next.x[i] = load_some<VEC>(a.x, x_at, count);
          if constexpr (PRESENT(a.dy)) next.dy[i] = load_some<VEC>(a.dy, dy_at, count);
        }
        x_at += a.x.stride[1];
        if constexpr (PRESENT(a.dy)) dy_at += a.dy.stride[1];
      }
    };
    // Most groups of tokens are `inside`, far from both ends, where no test is left to make.
    const auto take = [&](int done, bool inside) {
      const auto [x, dy] = next;
      fetch(done + A::AHEAD, inside);
      auto* dx_at = place(a.dx, first + done - PAST);
      UNROLL for (int i = 0; i < A::AHEAD; ++i, dx_at += a.dx.stride[1]) {
        if (!inside && done + i >= steps) break;
        UNROLL for (int e = 0; e < VEC; ++e) {
          window[PAST][e] = x[i][e];
          float g = bias[e];
          UNROLL for (int j = 0; j < A::TAPS; ++j) g = fmaf(weight[j][e], window[j][e], g);
          g = A::SILU ? dy[i][e] * Silu::at(g).slope : dy[i][e];
          const float counted = inside || done + i < own ? g : 0.0f;
          dbias[e] += counted;
          UNROLL for (int j = 0; j < A::TAPS; ++j) {
            dweight[j][e] = fmaf(counted, window[j][e], dweight[j][e]);
            dp[j][e] = j < PAST ? fmaf(g, weight[j][e], dp[(j + 1) % A::TAPS][e]) : g * weight[j][e];
          }
          UNROLL for (int j = 0; j < PAST; ++j) window[j][e] = window[j + 1][e];
        }
        if (inside) store_some(a.dx, dx_at, count, Pack<ITEM(a.dx), VEC>::of(dp[0]));
        else if (done + i >= PAST || first == 0) put_gradient(first + done + i - PAST, dp[0]);
      }
    };
    fetch(0, false);
    if (steps) begin(first, window, weight, bias);
    _Pragma("unroll 1") for (int done = 0; done < steps; done += A::AHEAD) {
      if (done >= PAST) _Pragma("unroll 1") for (; done + 2 * A::AHEAD <= own; done += A::AHEAD) take(done, true);
      take(done, false);
    }
    UNROLL for (int e = 0; e < VEC; ++e) {
      if (e >= count) continue;
      if constexpr (PRESENT(a.dbias)) *a.dbias.at(slot, channel + e) = dbias[e];
      if constexpr (PRESENT(a.dweight)) {
        float taps[A::TAPS], *const to = a.dweight.at(slot, (channel + e) * A::TAPS);
        UNROLL for (int j = 0; j < A::TAPS; ++j) taps[j] = dweight[j][e];
        if constexpr (A::TAPS == 4) Pack<float, 4>::of(taps).store(to);
        else UNROLL for (int j = 0; j < A::TAPS; ++j) to[j] = taps[j];
      }
    }
  }

  DEVICE void run(i64 first) const {
    float window[A::TAPS][VEC], weight[A::TAPS][VEC], bias[VEC];
    const i64 end = smaller(first + A::TILE, sequence.length);
    using X = decltype(load(a.x, 0));
    using B = decltype(load(a.b, 0));
    using C = decltype(load(a.c, 0));
    struct { X x[A::AHEAD]; B b[A::AHEAD]; C c[A::AHEAD]; } next = {};
    const auto fetch = [&](i64 from) {
      if (from < end) UNROLL for (int i = 0; i < A::AHEAD; ++i) {
        const i64 t = smaller(from + i, end - 1);
        next.x[i] = load(a.x, t), next.b[i] = load(a.b, t), next.c[i] = load(a.c, t);
      }
    };
    fetch(first);
    begin(first, window, weight, bias);
    if (first == 0) write_state();
    for (i64 token = first; token < end; token += A::AHEAD) {
      const auto [x, b, c] = next;
      fetch(token + A::AHEAD);
      UNROLL for (int i = 0; i < A::AHEAD; ++i) {
        float y[VEC];
        UNROLL for (int e = 0; e < VEC; ++e) {
          window[PAST][e] = PRESENT(a.b) ? x[i][e] * b[i][e] : x[i][e];
          y[e] = bias[e];
          UNROLL for (int j = 0; j < A::TAPS; ++j) y[e] = fmaf(weight[j][e], window[j][e], y[e]);
          UNROLL for (int j = 0; j < PAST; ++j) window[j][e] = window[j + 1][e];
          if constexpr (A::SILU) y[e] = Silu::at(y[e]).value;
          if constexpr (PRESENT(a.c)) y[e] *= c[i][e];
        }
        if (token + i < end) store_some(a.y, place(a.y, token + i), count, Pack<ITEM(a.y), VEC>::of(y));
      }
    }
  }
};

template <bool BACKWARD, class A>
DEVICE void convolve(const A& a) {
  static_assert(A::TILE >= A::TAPS - 1, "only the first tile may reach back into the state");
  const u32 slot = blockIdx.x / u32(a.parts), part = blockIdx.x % u32(a.parts);
  const Sequence sequence = Sequence::of_slot<A::TILE>(a, slot);
  const i64 first = (slot - sequence.first_slot) * A::TILE;
  const i64 channel = (i64(part) * A::THREADS + threadIdx.x) * A::VEC;
  const i64 count = a.x.shape[2] - channel;
  if (count <= 0) return;
  const Convolution<A> convolution{a, sequence, channel, A::WHOLE ? A::VEC : count};
  if constexpr (BACKWARD) convolution.run_back(first, slot);
  else if (first == 0 || first < sequence.length) convolution.run(first);
}

KERNEL(causal_conv) { convolve<false>(a); }
KERNEL(causal_conv_backward) { convolve<true>(a); }
