// RMSNorm of each head of q and k [batch, tokens, heads, dim], then rotary embedding.
//
//   n = x / sqrt(mean(x^2) + eps) * weight, or x if there is no weight
//   y[i] = n[i] cos[i] - n[j] sin[i],  y[j] = n[j] cos[j] + n[i] sin[j],  i < pairs, j = i + pairs
//
// Bytes  q and k in and out. A token's threads are neighbours, so its tables are read once.
// Work   LANES lanes share HEADS heads. Each holds ITEMS vectors from the first half and their
//        partners; past the rotated channels, the partners alone.
#include "pack.cuh"
#include "reduce.cuh"

template <class A, class T>
DEVICE Pack<T, A::VEC> load_if(bool wanted, const T* from) {
  return wanted ? Pack<T, A::VEC>::load(from) : Pack<T, A::VEC>{};
}

KERNEL(qk_norm_rope) {
  using Index = typename A::INDEX;
  using P = Pack<ITEM(a.q), A::VEC>;
  const Index slot = (Index(blockIdx.x) * A::THREADS + threadIdx.x) / A::LANES;
  const Index position = slot / Index(a.groups), batch = position / Index(a.tokens);
  const Index token = position - batch * Index(a.tokens);
  const int group = int(slot - position * Index(a.groups)), pairs = a.pairs, dim = a.q.shape[3];

  // A warp may hold heads of both q and k, so one path serves both.
  const bool is_q = group < a.q_groups;
  const int head = (is_q ? group : group - int(a.q_groups)) * A::HEADS;
  const int heads = i64(slot) < a.count ? int(is_q ? a.q.shape[2] : a.k.shape[2]) - head : 0;
  const int lane = threadIdx.x % A::LANES;
  const auto column_of = [&](int item) { return (item * A::LANES + lane) * A::VEC; };
  const auto live = [&](int column, int side) { return column < (side ? dim - pairs : pairs); };
  const auto either = [&](const auto& q, const auto& k, int h, int column) {
    return is_q ? q.at(batch, token, head + h, column) : k.at(batch, token, head + h, column);
  };

  P x[A::HEADS][A::ITEMS][2] = {};
  float rstd[A::HEADS];
  UNROLL for (int h = 0; h < A::HEADS; ++h) UNROLL for (int i = 0; i < 2 * A::ITEMS; ++i) {
    const int column = column_of(i / 2);
    if (h < heads && live(column, i % 2))
      x[h][i / 2][i % 2] = P::load(either(a.q, a.k, h, column + i % 2 * pairs));
  }
  const bool normed = is_q ? PRESENT(a.q_weight) : PRESENT(a.k_weight);

  UNROLL for (int item = 0; item < A::ITEMS; ++item) {
    const int column = column_of(item);
    const bool turns = column < pairs;
    Pack<ITEM(a.cos), A::VEC> cos[2];
    Pack<ITEM(a.sin), A::VEC> sin[2];
    float weight[2][A::VEC];
    UNROLL for (int side = 0; side < 2; ++side) {
      const int at = column + side * pairs;
      cos[side] = load_if<A>(turns && heads > 0, a.cos.at(batch, token, at));
      sin[side] = load_if<A>(turns && heads > 0, a.sin.at(batch, token, at));
      const auto q = load_if<A>(normed && is_q && live(column, side), a.q_weight.at(at));
      const auto k = load_if<A>(normed && !is_q && live(column, side), a.k_weight.at(at));
      UNROLL for (int j = 0; j < A::VEC; ++j) weight[side][j] = !normed ? 1.0f : is_q ? q[j] : k[j];
    }
    UNROLL for (int h = 0; h < A::HEADS; ++h) {
      if (item == 0) {
        float squares = 0;
        UNROLL for (const auto& pair : x[h]) UNROLL for (const P& pack : pair)
          UNROLL for (int j = 0; j < A::VEC; ++j) squares = fmaf(pack[j], pack[j], squares);
        squares = warp_reduce<A::LANES>(squares);
        rstd[h] = normed ? rsqrtf(fmaf(squares, a.per_channel, is_q ? a.q_eps : a.k_eps)) : 1.0f;
      }
      float y[2][A::VEC];
      UNROLL for (int j = 0; j < A::VEC; ++j) {
        const float low = x[h][item][0][j] * rstd[h] * weight[0][j];
        const float high = x[h][item][1][j] * rstd[h] * weight[1][j];
        y[0][j] = fmaf(low, cos[0][j], -high * sin[0][j]);
        y[1][j] = turns ? fmaf(high, cos[1][j], low * sin[1][j]) : high;
      }
      UNROLL for (int side = 0; side < 2; ++side)
        if (h < heads && live(column, side))
          P::of(y[side]).store(either(a.q_out, a.k_out, h, column + side * pairs));
    }
  }
}
