// The q, k and v projections as one product. Its epilogue is qk_norm_rope.cu on the rounded sums.
//
// Bytes  q, k and v out. With NORMED in training, also q and k as they were before the norm.
// Work   A warp takes a row of the tile, and DIM / 8 of its lanes share a head.
#include "product_dense.cuh"

template <class A>
struct Rotating : Staged {
  using P = Pack<typename A::T, 8>;
  using Table = Pack<ITEM(A::cos), 8>;
  struct Fetched { Table cos, sin; };
  static constexpr bool ADDS = A::BIASED;
  static constexpr int V = 2;

  const A& a;
  int part, first, own, channel;
  int partner;  // how far on the channel is that this one turns with: 0 if none
  float gains[2][8];  // of both

  DEVICE Rotating(const A& a, const Job& job)
      : a(a), part(job.part), first(job.column), own(threadIdx.x % 32 * 8), channel(own % A::DIM) {
    partner = part == V || channel >= 2 * a.pairs ? 0 : channel < a.pairs ? a.pairs : -a.pairs;
    if constexpr (A::NORMED)
      UNROLL for (int side = 0; side < 2; ++side) UNROLL for (int j = 0; j < 8; ++j)
        gains[side][j] = to_float(*a.norms[part % V].at(channel + side * partner + j));
  }

  DEVICE const typename A::T* addend(int, int column) const {
    if constexpr (ADDS)
      if (first + column < a.y[part].shape[1]) return a.biases[part].at(first + column);
    return nullptr;
  }

  DEVICE Fetched fetch(Row row) const {
    if (!partner) return {};
    const u32 token = u32(row.index) % u32(a.cos.shape[0]);
    const int column = A::TABLE_SIDES == 1 && partner < 0 ? channel + partner : channel;
    return {Table::load(a.cos.at(token, column)), Table::load(a.sin.at(token, column))};
  }

  template <class Sums>
  DEVICE void finish(Row row, const Fetched& angle, Sums sums) const {
    const bool exists = row.exists && first + own < a.y[part].shape[1];
    P x = sums(own);
    if (part != V) {
      const P other = sums(own + partner);
      float rstd = 1.0f, y[8];
      if constexpr (A::NORMED) {
        float squares = 0.0f;
        UNROLL for (int j = 0; j < 8; ++j) squares = fmaf(x[j], x[j], squares);
        rstd = rsqrtf(fmaf(warp_reduce<A::DIM / 8>(squares), 1.0f / A::DIM, a.eps));
        if constexpr (A::KEEPS)
          if (exists) x.store(a.raw[part].at(row.index, first + own));
      }
      UNROLL for (int j = 0; j < 8; ++j) {
        const float n = A::NORMED ? x[j] * (rstd * gains[0][j]) : x[j];
        const float m = A::NORMED ? other[j] * (rstd * gains[1][j]) : other[j];
        y[j] = partner ? fmaf(n, angle.cos[j], (partner > 0 ? -m : m) * angle.sin[j]) : n;
      }
      x = P::of(y);
    }
    if (exists) x.store(a.y[part].at(row.index, first + own));
  }
};

KERNEL(project_and_rotate) { HopperProduct<Dense<A>, Rotating<A>, A>::run(a); }
