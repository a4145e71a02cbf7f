// The passes over one row that LayerNorm and GroupNorm share. They differ in the tiles that hold
// the parameters and their gradients.
//
//   forward   rstd = rsqrt(var(x) + eps),  h = (x - mean) * rstd,  y = h * weight + bias
//   backward  m = dy * weight,  dx = rstd * (m - mean(m) - h * mean(m * h))
//             dweight += dy * h,  dbias += dy
#include "rows.cuh"

struct Scaling { float mean, rstd; };

struct Moments {
  float mean, variance;

  // From the sums of x - estimate and of its square. So a large mean costs the variance nothing,
  // and the first sum corrects the estimate's rounding.
  static DEVICE Moments around(float estimate, Sums<2> sums, float inverse_count) {
    const float error = sums[0] * inverse_count;
    const float variance = fmaf(-error, error, sums[1] * inverse_count);
    return {estimate + error, variance < 0.0f ? 0.0f : variance};
  }

  DEVICE Scaling scaling(float eps) const { return {mean, rsqrtf(variance + eps)}; }
};

template <class A>
DEVICE float gain(const A& a, float weight) { return PRESENT(a.weight) ? weight : 1.0f; }

template <class A, class X>
DEVICE Moments moments(Row<A>& row, X& x, float inverse_count) {
  const float estimate = row.sum([](float x) { return x; }, x) * inverse_count;
  Sums<2> sums{};
  row.each([&](float x) {
    const float distance = x - estimate;
    sums[0] += distance, sums[1] = fmaf(distance, distance, sums[1]);
  }, x);
  return Moments::around(estimate, row.reduce(sums), inverse_count);
}

template <class A>
DEVICE Scaling saved_scaling(const Row<A>& row) {
  return {row.get(row.a.mean), row.get(row.a.rstd)};
}

// Finds and saves a row's scaling. A row that is split among blocks comes with it.
template <class A, class X>
DEVICE Scaling find_scaling(Row<A>& row, X& x) {
  if constexpr (A::SPLIT) return saved_scaling(row);
  else {
    const Scaling s = moments(row, x, row.a.inverse_cols).scaling(row.a.eps);
    row.put(row.a.mean, s.mean);
    row.put(row.a.rstd, s.rstd);
    return s;
  }
}

template <class A, class X, class Weight, class Bias>
DEVICE void standardize(Row<A>& row, X& x, Scaling s, Weight weight, Bias bias) {
  const A& a = row.a;
  row.each([&](float x, float weight, float bias, float& y) {
    y = fmaf((x - s.mean) * s.rstd, gain(a, weight), bias);
  }, x, weight, bias, row.write(a.y));
}

// A row that is split among blocks comes with its sums of m and m * h.
template <class A, class X, class Dy, class Weight, class Dweight, class Dbias>
DEVICE void standardize_backward(Row<A>& row, X& x, Dy& dy, Weight weight, Dweight& dweight,
                                 Dbias& dbias) {
  const A& a = row.a;
  const Scaling s = saved_scaling(row);
  Sums<2> sums{};
  if constexpr (A::SPLIT) sums = {{*a.sums.at(2 * row.index), *a.sums.at(2 * row.index + 1)}};
  else {
    row.each([&](float x, float dy, float weight, float& dweight, float& dbias) {
      const float h = (x - s.mean) * s.rstd, m = dy * gain(a, weight);
      sums[0] += m, sums[1] = fmaf(m, h, sums[1]);
      dweight = fmaf(dy, h, dweight), dbias += dy;
    }, x, dy, weight, dweight, dbias);
    if constexpr (PRESENT(a.dx)) sums = row.reduce(sums);
  }
  const float level = sums[0] * a.inverse_cols, slope = sums[1] * a.inverse_cols * s.rstd;
  row.each([&](float x, float dy, float weight, float& dx) {
    dx = s.rstd * fmaf(s.mean - x, slope, fmaf(dy, gain(a, weight), -level));
  }, x, dy, weight, row.write(a.dx));
}
