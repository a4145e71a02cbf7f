// RMSNorm's gradients together with its result, for a caller that did not keep it.
//
//   h = s * rstd,  g = weight + offset,  y = h * g
//   dx = rstd * (dy * g - h * mean(dy * g * h)) + ds,  dweight = sum_rows(dy * h)
//
// Bytes  With B the size of s: 5B, against 6B for a forward and a backward.
#include "rows.cuh"

KERNEL(rms_norm_replay) {
  using T = ITEM(a.s);
  Row<A> row(a);
  auto dweight = row.total(a.dweight);
  for (; row.more(); row.next()) {
    auto s = row.read(a.s);
    auto weight = row.read(a.weight);
    auto dy = row.read(a.dy);
    auto ds = row.read(a.ds);
    const float rstd = row.get(a.rstd);
    const auto weighed = [&](float s) { return A::ROUND_FIRST ? rounded<T>(s * rstd) : s * rstd; };
    float dot = 0.0f;
    row.each([&](float s, float weight, float dy, float& dweight) {
      dot = fmaf(dy * (weight + a.offset), s * rstd, dot);
      dweight = fmaf(dy, weighed(s), dweight);
    }, s, weight, dy, dweight);
    const float mean = row.reduce(dot) * a.inverse_cols;
    row.each([&](float s, float weight, float dy, float ds, float& y, float& dx) {
      const float gain = weight + a.offset;
      y = weighed(s) * gain;
      dx = fmaf(rstd, fmaf(s * rstd, -mean, dy * gain), ds);
    }, s, weight, dy, ds, row.write(a.y), row.write(a.dx));
  }
  row.finish(dweight);
}
