// y = h weight f(gate), with h = x rstd and f SiLU or the sigmoid. With m = dy weight f:
//
//   dx = rstd (m - h mean(m h));  dgate = dy h weight f';  dweight = sum_rows(dy h f)
//
// Bytes  With B the size of x: forward 3B, backward 5B. Backward finds rstd again.
#include "gates.cuh"
#include "rows.cuh"

struct Sigmoid {
  static DEVICE Activated at(float x) {
    const float s = sigmoid(x);
    return {s, s * (1.0f - s)};
  }
};

KERNEL(gated_rms_norm_forward) {
  for (Row<A> row(a); row.more(); row.next()) {
    auto x = row.read(a.x);
    auto gate = row.read(a.gate);
    auto weight = row.read(a.weight);
    const float rstd = rsqrtf(fmaf(row.sum([](float x) { return x * x; }, x), a.inverse_cols, a.eps));
    row.each([&](float x, float gate, float weight, float& y) {
      y = x * rstd * (PRESENT(a.weight) ? weight : 1.0f) * A::GATE::at(gate).value;
    }, x, gate, weight, row.write(a.y));
  }
}

KERNEL(gated_rms_norm_backward) {
  Row<A> row(a);
  auto dweight = row.total(a.dweight);
  const auto gain = [&](float weight) { return PRESENT(a.weight) ? weight : 1.0f; };
  for (; row.more(); row.next()) {
    auto x = row.read(a.x);
    auto gate = row.read(a.gate);
    auto dy = row.read(a.dy);
    auto weight = row.read(a.weight);
    Sums<2> sums{};
    row.each([&](float x, float gate, float dy, float weight) {
      sums[0] = fmaf(x, x, sums[0]);
      sums[1] = fmaf(dy * gain(weight) * A::GATE::at(gate).value, x, sums[1]);
    }, x, gate, dy, weight);
    sums = row.reduce(sums);
    const float rstd = rsqrtf(fmaf(sums[0], a.inverse_cols, a.eps)), mean = sums[1] * rstd * a.inverse_cols;
    row.each([&](float x, float gate, float dy, float weight, float& dweight, float& dx, float& dgate) {
      const Activated f = A::GATE::at(gate);
      const float h = x * rstd, weighed = dy * gain(weight);
      dx = rstd * fmaf(h, -mean, weighed * f.value), dgate = weighed * h * f.slope;
      dweight = fmaf(dy * f.value, h, dweight);
    }, x, gate, dy, weight, dweight, row.write(a.dx), row.write(a.dgate));
  }
  row.finish(dweight);
}
