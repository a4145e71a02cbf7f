// PolyNorm over the last axis. With the powers p = 3, 2, 1 in the order of the weight:
//
//   forward   r_p = rsqrt(mean(x^2p) + eps),  y = sum_p(weight_p * r_p * x^p) + bias
//   backward  dweight_p = sum_rows(d_p),  with d_p = r_p * sum(dy * x^p);  dbias = sum(dy)
//             dx = sum_p(p * weight_p * r_p * x^(p-1) * (dy - x^p * r_p * d_p / cols))
//
// Bytes  With B the size of x: forward 2B, backward 3B.
// Work   The three norms share one reduction. Backward leaves d_p and sum(dy) of each row in
//        partials[4, rows].
#include "rows.cuh"

KERNEL(poly_norm_forward) {
  for (Row<A> row(a); row.more(); row.next()) {
    auto x = row.read(a.x);
    const float bias = value_or(a.bias, 0, 0.0f);
    float factor[3];
    UNROLL for (int i = 0; i < 3; ++i) factor[i] = value_or(a.weight, i, 0.0f);
    Sums<3> sums{};
    row.each([&](float x) {
      const float square = x * x, cube = square * x;
      sums[0] = fmaf(cube, cube, sums[0]), sums[1] = fmaf(square, square, sums[1]);
      sums[2] += square;
    }, x);
    sums = row.reduce(sums);
    UNROLL for (int i = 0; i < 3; ++i) {
      const float r = rsqrtf(fmaf(sums[i], a.inverse_cols, a.eps));
      if (PRESENT(a.rstd) && row.leads()) *a.rstd.element(3 * row.index + i) = r;
      factor[i] *= r;
    }
    row.each([&](float x, float& y) {
      y = fmaf(fmaf(fmaf(factor[0], x, factor[1]), x, factor[2]), x, bias);
    }, x, row.write(a.y));
  }
}

KERNEL(poly_norm_backward) {
  for (Row<A> row(a); row.more(); row.next()) {
    auto x = row.read(a.x);
    auto dy = row.read(a.dy);
    float r[3], direct[3], by_norm[3];
    UNROLL for (int i = 0; i < 3; ++i) {
      r[i] = row.exists() ? *a.rstd.element(3 * row.index + i) : 0.0f;
      direct[i] = (3 - i) * value_or(a.weight, i, 0.0f) * r[i];
    }
    Sums<4> sums{};
    row.each([&](float x, float dy) {
      const float once = dy * x, twice = once * x;
      sums[0] = fmaf(twice, x, sums[0]), sums[1] += twice, sums[2] += once, sums[3] += dy;
    }, x, dy);
    sums = row.reduce(sums);
    UNROLL for (int i = 0; i < 3; ++i) {
      sums[i] *= r[i];
      by_norm[i] = -sums[i] * a.inverse_cols * r[i] * direct[i];
    }
    if constexpr (PRESENT(a.partials))
      if (row.leads()) UNROLL for (int i = 0; i < 4; ++i) *a.partials.at(i, row.index) = sums[i];
    row.each([&](float x, float dy, float& dx) {
      const float square = x * x;
      const float odd = fmaf(fmaf(by_norm[0], square, by_norm[1]), square, by_norm[2]);
      dx = fmaf(dy, fmaf(fmaf(direct[0], x, direct[1]), x, direct[2]), odd * x);
    }, x, dy, row.write(a.dx));
  }
}
