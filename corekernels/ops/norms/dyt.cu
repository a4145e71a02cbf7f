// Dynamic tanh, which stands in for a norm and has no reduction along the row.
//
//   forward   t = tanh(alpha * x),  y = gamma * t + beta
//   backward  m = dy * gamma * (1 - t^2),  dx = m * alpha
//             dalpha = sum(m * x),  dgamma = sum_rows(dy * t),  dbeta = sum_rows(dy)
//
// Bytes  With B the size of x: forward 2B, backward 3B.
// Work   Backward sums dalpha down the columns like the other two; another kernel adds those up.
#include "gates.cuh"
#include "rows.cuh"

// The hardware's tanh has only 11 bits. Near 0, where 1 - e cancels, a series takes over.
DEVICE Activated tanh_at(float u) {
  const float e = fast_exp2(fabsf(u) * (-2 * LOG2_E)), s = fast_reciprocal(1.0f + e);
  const float square = u * u, ratio = e * s;
  const float series = fmaf(u * square, fmaf(square, 2.0f / 15, -1.0f / 3), u);
  return {square < 0.01f ? series : copysignf(s - ratio, u), 4.0f * ratio * s};
}

KERNEL(dyt_forward) {
  const float alpha = value_or(a.alpha, 0, 0.0f);
  for (Row<A> row(a); row.more(); row.next())
    row.each([&](float x, float gamma, float beta, float& y) {
      y = fmaf(tanh_at(alpha * x).value, gamma, beta);
    }, row.read(a.x), row.read(a.gamma), row.read(a.beta), row.write(a.y));
}

KERNEL(dyt_backward) {
  const float alpha = value_or(a.alpha, 0, 0.0f);
  Row<A> row(a);
  auto dalpha = row.total(a.dalpha);
  auto dgamma = row.total(a.dgamma);
  auto dbeta = row.total(a.dbeta);
  const auto step = [&](float x, float dy, float gamma, float& dx, float& dalpha, float& dgamma,
                        float& dbeta) {
    const Activated t = tanh_at(alpha * x);
    const float m = dy * gamma * t.slope;
    dx = m * alpha;
    dalpha = fmaf(m, x, dalpha), dgamma = fmaf(dy, t.value, dgamma), dbeta += dy;
  };
  for (; row.more(); row.next())
    row.each(step, row.read(a.x), row.read(a.dy), row.read(a.gamma), row.write(a.dx), dalpha,
             dgamma, dbeta);
  row.finish(dalpha);
  row.finish(dgamma);
  row.finish(dbeta);
}
