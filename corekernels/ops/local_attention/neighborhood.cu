// Neighborhood attention: each query sees the keys in a window around it.
//
//   forward   p = softmax(scale * q k^T) over the window,  y = p v,  lse = log2 of p's divisor
//   backward  dp = dy v^T,  dot = sum(p * dp),  ds = p * (dp - dot)
//             dq = scale * ds k,  dk = scale * ds^T q,  dv = p^T dy
//
// Bytes  With B the size of q: forward 4B; backward 5B for dq and 6B for dk and dv.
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
  band.walk(a.key, a.value, Absent{}, [&](const auto* keys, const auto* values, int from) {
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

// The two launches mirror each other:
//
//                own  own_values  other  other_values  down  down_values
//   by queries   q    dy          k      v             dq
//   by keys      k    v           q      dy            dk    dv
//
// The first leaves each query's lse and dot in `stats_out`, which the second gets as `stats`.
KERNEL(neighborhood_attention_backward) {
  constexpr bool BY_KEYS = PRESENT(a.stats), NEEDS_DP = PRESENT(a.down) || !BY_KEYS;
  const Band<A> band(a);
  if (band.first >= band.length) return;
  band.fetch_own(0, a.own);
  if constexpr (NEEDS_DP) band.fetch_own(1, a.own_values);
  float lse[2] = {}, dot[2] = {};
  if constexpr (!BY_KEYS) UNROLL for (int h = 0; h < 2; ++h)
    lse[h] = *band.token(a.lse, smaller(band.row(2 * h), band.length - 1));

  Scores p, dp = {};
  const auto recompute = [&](const auto* other, const auto* other_values, int from) {
    band.dots(p, band.own_rows(0), other);
    if constexpr (NEEDS_DP) band.dots(dp, band.own_rows(1), other_values);
    UNROLL for (int n = 0; n < STEP / 8; ++n) UNROLL for (int e = 0; e < 4; ++e) {
      const float shift = BY_KEYS ? band.stats(other, n, e)[0] : lse[e / 2];
      const bool seen = band.sees(band.row(e), from + band.column(n, e));
      p[n][e] = seen ? fast_exp2(p[n][e] * (a.scale * LOG2_E) - shift) : 0.0f;
      dp[n][e] = seen ? dp[n][e] : 0.0f;
    }
  };
  const auto add_to_dot = [&] {
    UNROLL for (int n = 0; n < STEP / 8; ++n) UNROLL for (int e = 0; e < 4; ++e)
      dot[e / 2] = fmaf(p[n][e], dp[n][e], dot[e / 2]);
  };
  const auto finish_dot = [&] {
    UNROLL for (int h = 0; h < 2; ++h) {
      dot[h] = warp_reduce<4>(dot[h]);
      if (PRESENT(a.stats_out) && band.lane % 4 == 0 && band.row(2 * h) < band.length)
        Pack<float, 4>::of({lse[h], dot[h]}).store(band.token(a.stats_out, band.row(2 * h)));
    }
  };
  // A narrow window is a single step. A wide one is walked once more for its dots, because
  // sum(dy * y) would bring y's rounding into every gradient.
  if constexpr (!BY_KEYS && !A::NARROW) {
    band.walk(a.other, a.other_values, a.stats, [&](auto... step) {
      recompute(step...), add_to_dot();
    });
    finish_dot();
    if constexpr (!PRESENT(a.down)) return;
  }

  typename Band<A>::Features down = {}, down_values = {};
  band.walk(a.other, a.other_values, a.stats, [&](auto* other, auto* other_values, int from) {
    recompute(other, other_values, from);
    if constexpr (!BY_KEYS && A::NARROW) add_to_dot(), finish_dot();
    UNROLL for (int n = 0; n < STEP / 8; ++n) UNROLL for (int e = 0; e < 4; ++e)
      dp[n][e] = p[n][e] * (dp[n][e] - (BY_KEYS ? band.stats(other, n, e)[1] : dot[e / 2]));
    if constexpr (PRESENT(a.down_values)) band.mix(down_values, p, other_values);
    if constexpr (PRESENT(a.down)) band.mix(down, dp, other);
  });
  if constexpr (PRESENT(a.down)) band.store(a.down, 0, down, a.scale, a.scale);
  if constexpr (PRESENT(a.down_values)) band.store(a.down_values, 1, down_values, 1.0f, 1.0f);
}
