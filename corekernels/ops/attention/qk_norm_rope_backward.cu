// The gradients of qk_norm_rope.cu, for q or for k. With h = x * rstd, i < pairs and j = i + pairs:
//
//   dn[i] = dy[i] cos[i] + dy[j] sin[j],  dn[j] = dy[j] cos[j] - dy[i] sin[i]
//   m = dn * weight,  dx = rstd * (m - h * mean(m * h)),  dweight = the sum over heads of dn * h
//
// With no weight, dx = dn.
//
// Bytes  dy in and dx out; with a weight, x in too.
// Work   Lanes share heads as in the forward. For dweight, blocks are persistent, and each leaves a
//        row of `partials`.
#include "pack.cuh"
#include "reduce.cuh"

template <int N, class Source, class... Index>
DEVICE auto load(bool wanted, const Source& array, Index... index) {
  using P = Pack<typename Source::Item, N>;
  if constexpr (Source::access == Access::absent) return P{};
  else return wanted ? P::load(array.at(index...)) : P{};
}

KERNEL(qk_norm_rope_backward) {
  using Index = typename A::INDEX;
  constexpr bool NORMED = PRESENT(a.weight);
  constexpr int N = A::VEC, SLOTS = A::THREADS / A::LANES;
  const int pairs = a.pairs, dim = a.dy.shape[3];
  const auto column = [&](int item, int side) {
    return (item * A::LANES + int(threadIdx.x % A::LANES)) * N + side * pairs;
  };
  const auto live = [&](int item, int side) {
    return A::WHOLE || column(item, side) < (side ? dim : pairs);
  };

  float dweight[A::ITEMS][2][N] = {};
  for (Index first = Index(blockIdx.x) * SLOTS; first < Index(a.count); first += gridDim.x * SLOTS) {
    const Index slot = first + threadIdx.x / A::LANES, position = slot / Index(a.groups);
    const Index batch = position / Index(a.tokens), token = position - batch * Index(a.tokens);
    const int head = int(slot - position * Index(a.groups)) * A::HEADS;
    const int heads = slot < Index(a.count) ? int(a.dy.shape[2]) - head : 0;

    Pack<ITEM(a.dy), N> dy[A::HEADS][A::ITEMS][2];
    Pack<ITEM(a.x), N> x[A::HEADS][A::ITEMS][2];
    Pack<ITEM(a.cos), N> cos[A::ITEMS][2];
    Pack<ITEM(a.sin), N> sin[A::ITEMS][2];
    Pack<ITEM(a.weight), N> weight[A::ITEMS][2];
    UNROLL for (int item = 0; item < A::ITEMS; ++item) UNROLL for (int side = 0; side < 2; ++side) {
      const int at = column(item, side), angle = column(item, side % A::TABLE_SIDES);
      UNROLL for (int h = 0; h < A::HEADS; ++h) {
        const bool wanted = h < heads && live(item, side);
        dy[h][item][side] = load<N>(wanted, a.dy, batch, token, head + h, at);
        x[h][item][side] = load<N>(wanted, a.x, batch, token, head + h, at);
      }
      cos[item][side] = load<N>(heads > 0 && live(item, 0), a.cos, batch, token, angle);
      sin[item][side] = load<N>(heads > 0 && live(item, 0), a.sin, batch, token, angle);
      weight[item][side] = load<N>(live(item, side), a.weight, at);
    }

    UNROLL for (int h = 0; h < A::HEADS; ++h) {
      float dn[A::ITEMS][2][N];
      Sums<2> sums{};  // of x^2 and of m * x
      UNROLL for (int item = 0; item < A::ITEMS; ++item) UNROLL for (int j = 0; j < N; ++j) {
        const float low = dy[h][item][0][j], high = dy[h][item][1][j];
        dn[item][0][j] = live(item, 0) ? fmaf(low, cos[item][0][j], high * sin[item][1][j]) : 0.0f;
        dn[item][1][j] = live(item, 0) ? fmaf(high, cos[item][1][j], -low * sin[item][0][j]) : high;
        UNROLL for (int side = 0; side < 2; ++side) {
          const float value = x[h][item][side][j];
          sums[0] = fmaf(value, value, sums[0]);
          sums[1] = fmaf(dn[item][side][j] * weight[item][side][j], value, sums[1]);
        }
      }
      if constexpr (NORMED) sums = warp_reduce<A::LANES>(sums);
      const float rstd = rsqrtf(fmaf(sums[0], a.per_channel, a.eps));
      const float mean = sums[1] * rstd * a.per_channel;
      UNROLL for (int item = 0; item < A::ITEMS; ++item) UNROLL for (int side = 0; side < 2; ++side) {
        if (h >= heads || !live(item, side)) continue;
        float(&dx)[N] = dn[item][side];
        if constexpr (NORMED) UNROLL for (int j = 0; j < N; ++j) {
          const float n = x[h][item][side][j] * rstd;
          dweight[item][side][j] = fmaf(dx[j], n, dweight[item][side][j]);
          dx[j] = rstd * fmaf(n, -mean, dx[j] * weight[item][side][j]);
        }
        if constexpr (PRESENT(a.dx))
          Pack<ITEM(a.dx), N>::of(dx).store(a.dx.at(batch, token, head + h, column(item, side)));
      }
    }
  }

  if constexpr (PRESENT(a.partials)) {
    float* const shares = shared_memory<float>();  // [SLOTS][LANES * N]
    UNROLL for (int item = 0; item < A::ITEMS; ++item) UNROLL for (int side = 0; side < 2; ++side) {
      __syncthreads();
      UNROLL for (int j = 0; j < N; ++j) shares[threadIdx.x * N + j] = dweight[item][side][j];
      __syncthreads();
      const int at = item * A::LANES * N + side * pairs + threadIdx.x;
      if (threadIdx.x >= A::LANES * N || at >= (side ? dim : pairs)) continue;
      float sum = 0.0f;
      for (int slot = 0; slot < SLOTS; ++slot) sum += shares[slot * A::LANES * N + threadIdx.x];
      *a.partials.at(blockIdx.x, at) = sum;
    }
  }
}
