// Neighborhood attention: each query sees the keys in a window around it.
//
//   forward   p = softmax(scale * q k^T) over the window,  y = p v,  lse = log2 of p's divisor
//   backward  ds = p * (dy v^T - sum(dy * y)),  dq = scale * ds k,  dk = scale * ds^T q,
//             dv = p^T dy
//
// Bytes  With B the size of q: forward 4B; backward 6B for dq and 6B for dk and dv.
// Work   Scores exist only in registers, 16 x 32 at a time (band.cuh). Backward runs once with
//        blocks that own queries and once with blocks that own keys, so each gradient has one
//        writer and every run gives the same bits.
#include "band.cuh"

KERNEL(neighborhood_attention_forward) {
  const Band<A> band(a);
  if (band.first >= band.length) return;
  band.fetch_own(0, a.query);
  typename Band<A>::Features y = {};
  float peak[2] = {-FLOAT_MAX, -FLOAT_MAX}, total[2] = {};
  band.walk(a.key, a.value, Absent{}, [] {}, [&](const auto* keys, const auto* values, int from) {
    Scores p;
    band.dots(p, band.own_rows(0), keys);
    float higher[2] = {peak[0], peak[1]};
    UNROLL for (int n = 0; n < STEP / 8; ++n) UNROLL for (int e = 0; e < 4; ++e) {
      const bool seen = band.sees(band.row(e), from + band.column(n, e));
      p[n][e] = seen ? p[n][e] * (a.scale * LOG2_E) : -infinity();
      higher[e / 2] = fmaxf(higher[e / 2], p[n][e]);
    }
    UNROLL for (int h = 0; h < 2; ++h) {
      higher[h] = warp_reduce<4>(higher[h], Max{});
      if constexpr (!A::NARROW) {
        const float shrink = fast_exp2(peak[h] - higher[h]);
        total[h] *= shrink;
        UNROLL for (auto& part : y) part[2 * h] *= shrink, part[2 * h + 1] *= shrink;
      }
      peak[h] = higher[h];
    }
    UNROLL for (int n = 0; n < STEP / 8; ++n) UNROLL for (int e = 0; e < 4; ++e)
      total[e / 2] += p[n][e] = fast_exp2(p[n][e] - peak[e / 2]);
    band.mix(y, p, values);
  });
  UNROLL for (int h = 0; h < 2; ++h) {
    total[h] = warp_reduce<4>(total[h]);
    if constexpr (PRESENT(a.lse))
      if (band.lane % 4 == 0 && band.row(2 * h) < band.length)
        *band.token(a.lse, band.row(2 * h)) = peak[h] + fast_log2(total[h]);
  }
  band.store(a.y, 0, y, 1.0f / total[0], 1.0f / total[1]);
}

// A query's lse and sum(dy * y), which its four lanes work out and leave for the keys' launch.
template <class A>
DEVICE Pack<float, 2> query_statistics(const A& a, const Band<A>& band, int row) {
  using P = typename Band<A>::P;
  constexpr int VEC = Band<A>::VEC;
  const int nearest = smaller(row, band.length - 1);
  const float lse = *band.token(a.lse, nearest);
  float dot = 0.0f;
  UNROLL for (int done = 0; done < A::DIM; done += 4 * VEC) {
    const int c = done + band.lane % 4 * VEC, left = int(a.dim) - c;
    const auto load = [&](const auto* from) {
      return A::WHOLE || left >= VEC ? P::load(from + c) : P::gather(from + c, 1, left);
    };
    const P y = load(band.token(a.y, nearest)), dy = load(band.token(a.own_values, nearest));
    UNROLL for (int j = 0; j < VEC; ++j) dot = fmaf(y[j], dy[j], dot);
  }
  dot = warp_reduce<4>(dot);
  if constexpr (PRESENT(a.stats_out))
    if (band.lane % 4 == 0 && row == nearest)
      Pack<float, 4>::of({lse, dot, 0.0f, 0.0f}).store(band.token(a.stats_out, row));
  return Pack<float, 2>::of({lse, dot});
}

// The two launches mirror each other:
//
//                own  own_values  other  other_values  down  down_values
//   by queries   q    dy          k      v             dq
//   by keys      k    v           q      dy            dk    dv
KERNEL(neighborhood_attention_backward) {
  constexpr bool BY_KEYS = PRESENT(a.stats);
  const Band<A> band(a);
  if (band.first >= band.length) return;
  band.fetch_own(0, a.own);
  if constexpr (PRESENT(a.down)) band.fetch_own(1, a.own_values);
  typename Band<A>::Features down = {}, down_values = {};
  Pack<float, 2> own_stats[2] = {};
  band.walk(a.other, a.other_values, a.stats, [&] {
    if constexpr (!BY_KEYS)
      UNROLL for (int h = 0; h < 2; ++h) own_stats[h] = query_statistics(a, band, band.row(2 * h));
  }, [&](const auto* other, const auto* other_values, int from) {
    Scores p, ds = {};
    band.dots(p, band.own_rows(0), other);
    if constexpr (PRESENT(a.down)) band.dots(ds, band.own_rows(1), other_values);
    UNROLL for (int n = 0; n < STEP / 8; ++n) UNROLL for (int e = 0; e < 4; ++e) {
      const void* spare = other + band.column(n, e) * Band<A>::PITCH + A::DIM;
      const auto stats =
          BY_KEYS ? Pack<float, 2>::load(static_cast<const float*>(spare)) : own_stats[e / 2];
      const bool seen = band.sees(band.row(e), from + band.column(n, e));
      p[n][e] = seen ? fast_exp2(p[n][e] * (a.scale * LOG2_E) - stats[0]) : 0.0f;
      ds[n][e] = seen ? p[n][e] * (ds[n][e] - stats[1]) : 0.0f;
    }
    if constexpr (PRESENT(a.down_values)) band.mix(down_values, p, other_values);
    if constexpr (PRESENT(a.down)) band.mix(down, ds, other);
  });
  if constexpr (PRESENT(a.down)) band.store(a.down, 0, down, a.scale, a.scale);
  if constexpr (PRESENT(a.down_values)) band.store(a.down_values, 1, down_values, 1.0f, 1.0f);
}
