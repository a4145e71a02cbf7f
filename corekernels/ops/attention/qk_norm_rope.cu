// RMSNorm of each head of q and k [batch, tokens, heads, dim], then rotary embedding.
//
//   n = x / sqrt(mean(x^2) + eps) * weight, or x if there is no weight
//   y[i] = n[i] cos[i] - n[j] sin[i],  y[j] = n[j] cos[j] + n[i] sin[j],  i < pairs, j = i + pairs
//
// With TABLE_SIDES = 1 the tables end at `pairs`, and column i serves as column j too.
//
// Bytes  q and k in and out. A token's threads are neighbours, so its tables are read once.
// Work   LANES lanes share HEADS heads. Each holds ITEMS vectors from the first half and their
//        partners; past the rotated channels, the partners alone.
#include "pack.cuh"
#include "reduce.cuh"

template <class P, class T>
DEVICE void load_if(bool wanted, P& pack, const T* from) { pack = wanted ? P::load(from) : P{}; }

// Unpacking it again for each head costs less than the registers to hold it as floats.
template <class P>
DEVICE void keep_packed(P& pack) { UNROLL for (u32& word : pack.word) forget(word); }

// This thread's heads. A warp may hold heads of both q and k, so one path serves both.
template <class A>
struct Part {
  typename A::INDEX batch, token;
  bool is_q;
  int head, heads;  // the first, and how many there are from it on
  const ITEM(A::q)* from;
  i64 from_step;

  DEVICE Part(const A& a) {
    using Index = typename A::INDEX;
    const Index slot = (Index(blockIdx.x) * A::THREADS + threadIdx.x) / A::LANES;
    const Index position = slot / Index(a.groups);
    const int group = int(slot - position * Index(a.groups));
    batch = position / Index(a.tokens), token = position - batch * Index(a.tokens);
    is_q = group < a.q_groups, head = (is_q ? group : group - int(a.q_groups)) * A::HEADS;
    heads = i64(slot) < a.count ? int(is_q ? a.q.shape[2] : a.k.shape[2]) - head : 0;
    from = is_q ? a.q.at(batch, token, head) : a.k.at(batch, token, head);
    from_step = is_q ? a.q.stride[2] : a.k.stride[2];
  }
};

template <class A>
DEVICE void prefetch_own_part(const A& a) {
  if (!A::WHOLE || A::VEC == 1 || blockIdx.x >= FIRST_BLOCKS) return;
  const Part<A> part(a);
  const auto* own = part.from + threadIdx.x % A::LANES * 2 * A::VEC;
  UNROLL for (int h = 0; h < A::HEADS; ++h)
    if (h < part.heads) prefetch_l2(own + h * part.from_step);
}

#undef BEFORE_WAITING
#define BEFORE_WAITING prefetch_own_part

KERNEL(qk_norm_rope) {
  using P = Pack<ITEM(a.q), A::VEC>;
  const Part<A> part(a);
  const bool is_q = part.is_q, normed = is_q ? A::NORM_Q : A::NORM_K;
  const int heads = part.heads, pairs = a.pairs, dim = a.q.shape[3];
  const i64 batch = part.batch, token = part.token;

  // Side 0 of an item is in the first half of the rotated channels. Side 1 is `pairs` further.
  const auto column = [&](int item, int side) {
    return (item * A::LANES + int(threadIdx.x % A::LANES)) * A::VEC + side * pairs;
  };
  const auto live = [&](int item, int side) {
    return A::WHOLE || column(item, side) < (side ? dim : pairs);
  };
  const auto offset = [&](const auto& q, const auto& k, int item, int side) {
    return column(item, side) * (is_q ? q.step(q.rank - 1) : k.step(k.rank - 1));
  };

  P x[A::HEADS][A::ITEMS][2];
  Pack<ITEM(a.cos), A::VEC> cos[A::ITEMS][2];
  Pack<ITEM(a.sin), A::VEC> sin[A::ITEMS][2];
  Pack<ITEM(a.q_weight), A::VEC> weight[A::ITEMS][2];
  UNROLL for (int item = 0; item < A::ITEMS; ++item) UNROLL for (int side = 0; side < 2; ++side) {
    UNROLL for (int h = 0; h < A::HEADS; ++h)
      load_if(h < heads && live(item, side), x[h][item][side],
              part.from + h * part.from_step + offset(a.q, a.k, item, side));
  }
  UNROLL for (int item = 0; item < A::ITEMS; ++item) UNROLL for (int side = 0; side < 2; ++side) {
    const bool turns = heads > 0 && live(item, 0);
    load_if(turns, cos[item][side], a.cos.at(batch, token, column(item, side % A::TABLE_SIDES)));
    load_if(turns, sin[item][side], a.sin.at(batch, token, column(item, side % A::TABLE_SIDES)));
    const auto* weights = is_q ? a.q_weight.data : a.k_weight.data;
    load_if(normed && live(item, side), weight[item][side],
            weights + offset(a.q_weight, a.k_weight, item, side));
  }

  auto* to = is_q ? a.q_out.at(batch, token, part.head) : a.k_out.at(batch, token, part.head);
  const i64 to_step = is_q ? a.q_out.stride[2] : a.k_out.stride[2];
  UNROLL for (int h = 0; h < A::HEADS; ++h) {
    float squares = 0;
    UNROLL for (const auto& pair : x[h]) UNROLL for (const P& pack : pair)
      UNROLL for (int j = 0; j < A::VEC; ++j) squares = fmaf(pack[j], pack[j], squares);
    squares = warp_reduce<A::LANES>(squares);
    const float rstd = rsqrtf(fmaf(squares, a.per_channel, is_q ? a.q_eps : a.k_eps));
    UNROLL for (int item = 0; item < A::ITEMS; ++item) {
      UNROLL for (int side = 0; side < 2; ++side)
        keep_packed(cos[item][side]), keep_packed(sin[item][side]), keep_packed(weight[item][side]);
      float y[2][A::VEC];
      UNROLL for (int j = 0; j < A::VEC; ++j) {
        float low = x[h][item][0][j], high = x[h][item][1][j];
        if (normed) low *= rstd * weight[item][0][j], high *= rstd * weight[item][1][j];
        y[0][j] = fmaf(low, cos[item][0][j], -high * sin[item][0][j]);
        y[1][j] = live(item, 0) ? fmaf(high, cos[item][1][j], low * sin[item][1][j]) : high;
      }
      UNROLL for (int side = 0; side < 2; ++side)
        if (h < heads && live(item, side))
          P::of(y[side]).store(to + h * to_step + offset(a.q_out, a.k_out, item, side));
    }
  }
}
