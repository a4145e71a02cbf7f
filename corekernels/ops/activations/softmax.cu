// Softmax and sparsemax over the last axis.
//
//   softmax    y = exp(x - max(x)) / sum(exp(x - max(x))),  dx = y * (dy - sum(dy * y))
//   sparsemax  y = max(x - tau, 0), with the tau at which y sums to 1
//              dx = dy - mean(dy over the support) on the support y > 0, and 0 elsewhere
//
// Bytes  With B the size of x: forward 2B, backward 3B. A row too long for the chip is read
//        again in each pass.
// Work   Sparsemax sorts nothing. From tau = max(x) - 1, Newton's method on sum(y) = 1 sets tau to
//        (sum(x above tau) - 1) / count(x above tau). That only ever raises it, and it is exact
//        once the set stops shrinking: after about five passes over registers for normal values.
#include "rows.cuh"

#undef BEFORE_WAITING
#define BEFORE_WAITING(a) prefetch_x(a, 0)

KERNEL(softmax_forward) {
  for (Row<A> row(a); row.more(); row.next()) {
    auto x = row.read(a.x);
    const LogSum total = row.log_sum([](float x) { return x; }, x);
    const float scale = 1.0f / total.sum;
    row.each([&](float x, float& y) { y = fast_exp(x - total.peak) * scale; }, x, row.write(a.y));
  }
}

KERNEL(softmax_backward) {
  for (Row<A> row(a); row.more(); row.next()) {
    auto y = row.read(a.y);
    auto dy = row.read(a.dy);
    const float dot = row.sum([](float y, float dy) { return y * dy; }, y, dy);
    row.each([&](float y, float dy, float& dx) { dx = y * (dy - dot); }, y, dy, row.write(a.dx));
  }
}

KERNEL(sparsemax_forward) {
  for (Row<A> row(a); row.more(); row.next()) {
    auto x = row.read(a.x);
    float own_peak = -infinity();
    row.each([&](float x) { own_peak = fmaxf(own_peak, x); }, x);
    const float peak = row.reduce(own_peak, Max());
    // tau is relative to the peak. All terms of its sum are then negative, so nothing cancels.
    float tau = -1.0f;
    bool rising = true, has_candidates = true;
    do {
      Sums<2> above{};
      if (has_candidates) row.each([&](float x) {
        const float z = x - peak;
        if (!(z <= tau)) above[0] += z, above[1] += 1.0f;  // lets a NaN in
      }, x);
      above = row.reduce(above);
      const float next = (above[0] - 1.0f) / above[1], last = tau;
      if (rising && !(next <= tau)) tau = next;
      rising = tau > last;
      has_candidates = rising && own_peak - peak > tau;
    } while (row.reduce.any(rising));
    row.each([&](float x, float& y) {
      const float excess = x - peak - tau;
      y = excess < 0.0f ? 0.0f : excess;
    }, x, row.write(a.y));
  }
}

KERNEL(sparsemax_backward) {
  for (Row<A> row(a); row.more(); row.next()) {
    auto y = row.read(a.y);
    auto dy = row.read(a.dy);
    Sums<2> support{};
    row.each([&](float y, float dy) {
      if (y > 0.0f) support[0] += dy, support[1] += 1.0f;
    }, y, dy);
    support = row.reduce(support);
    const float mean = support[0] / support[1];
    // Off the support y is 0, or NaN in a row that had one.
    row.each([&](float y, float dy, float& dx) { dx = y > 0.0f ? dy - mean : y; }, y, dy,
             row.write(a.dx));
  }
}
