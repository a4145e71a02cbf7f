// The passes over one row that LayerNorm and GroupNorm share. They differ in the tiles that hold
// the parameters and their gradients.
//
//   forward   rstd = rsqrt(var(x) + eps),  h = (x - mean) * rstd,  y = h * weight + bias
//   backward  m = dy * weight,  dx = rstd * (m - mean(m) - h * mean(m * h))
//             dweight += dy * h,  dbias += dy
#include "rows.cuh"

template <class A>
DEVICE float gain(const A& a, float weight) { return PRESENT(a.weight) ? weight : 1.0f; }

template <class A, class X, class Weight, class Bias>
DEVICE void standardize(Row<A>& row, X& x, Weight weight, Bias bias) {
  const A& a = row.a;
  // The variance is summed around a first estimate of the mean, so a large mean costs it nothing.
  // The same pass finds that estimate's rounding error.
  const float estimate = row.sum([](float x) { return x; }, x) * a.inverse_cols;
  Sums<2> sums{};
  row.each([&](float x) {
    const float distance = x - estimate;
    sums[0] += distance, sums[1] = fmaf(distance, distance, sums[1]);
  }, x);
  sums = row.reduce(sums);
  const float error = sums[0] * a.inverse_cols, mean = estimate + error;
  const float variance = fmaf(-error, error, sums[1] * a.inverse_cols);
  const float rstd = rsqrtf((variance < 0.0f ? 0.0f : variance) + a.eps);
  row.put(a.mean, mean);
  row.put(a.rstd, rstd);
  row.each([&](float x, float weight, float bias, float& y) {
    y = fmaf((x - mean) * rstd, gain(a, weight), bias);
  }, x, weight, bias, row.write(a.y));
}

template <class A, class X, class Dy, class Weight, class Dweight, class Dbias>
DEVICE void standardize_backward(Row<A>& row, X& x, Dy& dy, Weight weight, Dweight& dweight,
                                 Dbias& dbias) {
  const A& a = row.a;
  const float mean = row.get(a.mean), rstd = row.get(a.rstd);
  Sums<2> sums{};
  row.each([&](float x, float dy, float weight, float& dweight, float& dbias) {
    const float h = (x - mean) * rstd, m = dy * gain(a, weight);
    sums[0] += m, sums[1] = fmaf(m, h, sums[1]);
    dweight = fmaf(dy, h, dweight), dbias += dy;
  }, x, dy, weight, dweight, dbias);
  if constexpr (PRESENT(a.dx)) {
    sums = row.reduce(sums);
    const float level = sums[0] * a.inverse_cols, slope = sums[1] * a.inverse_cols * rstd;
    row.each([&](float x, float dy, float weight, float& dx) {
      dx = rstd * fmaf(mean - x, slope, fmaf(dy, gain(a, weight), -level));
    }, x, dy, weight, row.write(a.dx));
  }
}
