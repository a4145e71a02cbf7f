// Cross entropy over the last axis of logits[rows, classes].
//
//   z = softcap(scale * (logits + bias)),  L = logsumexp(z),  p = exp(z - L),  y = target
//   loss   = ((1 - e) w_y (L - z_y) + e/V sum_j w_j (L - z_j)) / D + lambda L^2 / D'
//   dz_j   = ((1 - e) w_y (p_j - [j = y]) + e/V (p_j sum(w) - w_j)) / D + 2 lambda L p_j / D'
//
// Bytes  With B the size of the logits: forward B, backward 2B, and both at once 2B, which is how
//        the fused linear loss turns a chunk of logits into its gradient. It reads no ignored row.
#include "divisor.cuh"
#include "label_terms.cuh"
#include "rows.cuh"

// This thread's part of the live rows in [start, end), and of their class weights.
template <class A>
DEVICE Sums<2> count_live(const A& a, i64 start, i64 end) {
  Sums<2> live{};
  _Pragma("unroll 8")
  for (i64 row = start + threadIdx.x; row < end; row += A::THREADS) {
    const i64 y = *a.target.element(row);
    if (y == a.ignore_index) continue;
    live[0] += 1.0f;
    if (u64(y) < u64(a.classes)) live[1] += value_or(a.class_weight, y, 1.0f);
    else live[1] += 1.0f, report(a.flag, y);
  }
  return live;
}

// Many rows are counted by many blocks first.
KERNEL(cross_entropy_counts) {
  const i64 start = blockIdx.x * a.span;
  Sums<2> live = Reducer<A::THREADS>()(count_live(a, start, smaller(start + a.span, a.rows)));
  if (threadIdx.x < 2) *a.counts.at(blockIdx.x, threadIdx.x) = threadIdx.x ? live[1] : live[0];
}

KERNEL(cross_entropy_norms) {
  Sums<2> live{};
  if constexpr (PRESENT(a.counts))
    for (i64 part = threadIdx.x; part < a.counts.shape[0]; part += A::THREADS)
      live = live + Sums<2>{*a.counts.at(part, 0), *a.counts.at(part, 1)};
  else live = count_live(a, 0, a.rows);
  Sums<3> sums{live[0], live[1], 0.0f};  // the last is of all class weights
  float heaviest = PRESENT(a.class_weight) ? 0.0f : 1.0f;
  if constexpr (PRESENT(a.class_weight))
    for (i64 j = threadIdx.x; j < a.classes; j += A::THREADS) {
      const float w = value_or(a.class_weight, j, 1.0f);
      sums[2] += w, heaviest = fmaxf(heaviest, fabsf(w));
    }
  Reducer<A::THREADS> reduce;
  sums = reduce(sums), heaviest = reduce(heaviest, Max());
  if (threadIdx.x > 0) return;

  const float given =
      checked_divisor(value_or(a.divisor, 0, a.fixed_divisor), sums[0] > 0, a.divisor_flag);
  const float over_d = sums[0] > 0 ? 1.0f / (A::MEAN ? sums[1] : given) : 0.0f;
  const float over_d_prime = sums[0] > 0 ? 1.0f / (A::MEAN ? sums[0] : given) : 0.0f;
  // A gradient formed before the loss scale is known would vanish in float16. A power of two
  // brings its largest possible entry near 2^10, with L taken as at most 32.
  const float bound =
      fabsf(a.scale) * (heaviest * fabsf(over_d) + 64 * a.z_scale * fabsf(over_d_prime));
  const bool prescaled = A::PRESCALE && bound > 1e-30f && bound < 1e30f;
  const float prescale =
      prescaled ? __uint_as_float(__float_as_uint(1024 / bound) & 0x7f800000u) : 1.0f;
  *a.norms.at(OVER_D) = over_d;
  *a.norms.at(OVER_D_PRIME) = over_d_prime;
  *a.norms.at(WEIGHT_SUM) = PRESENT(a.class_weight) ? sums[2] : float(a.classes);
  *a.norms.at(LIVE_ROWS) = sums[0];
  *a.norms.at(PRESCALE) = prescale;
  if constexpr (PRESENT(a.unscale)) *a.unscale.data = 1.0f / prescale;
}

// With LOSS it finds each row's statistics and terms, and otherwise reads the statistics. It
// writes `dlogits`, which may be `logits`, if that is present. The logits are a window that starts
// at (first_row, first_class) of the batch's, whose rows are in `order` if that is present.
KERNEL(cross_entropy) {
  using T = ITEM(a.logits);
  const auto z_of = [&](float x, float bias) {
    if (PRESENT(a.bias)) x = same<T, ITEM(a.bias)> ? rounded<T>(x + bias) : x + bias;
    if (A::SCALED) x *= a.scale;
    return A::SOFTCAP ? a.softcap * tanhf(x * a.inverse_softcap) : x;
  };
  const Terms<A> terms(a);

  for (Row<A> row(a); row.more(); row.next()) {
    i64 token = a.first_row + row.index;
    if constexpr (PRESENT(a.order)) token = row.exists() ? *a.order.at(token) : 0;
    const i64 y = row.exists() ? i64(*a.target.element(token)) : a.ignore_index;
    const bool live = y != a.ignore_index, valid = terms.is_class(y);
    if (A::LIVE_ONLY && !live) row.window.count = 0;  // no product reads this row's gradient
    auto x = row.read(a.logits, live);
    auto bias = row.read(a.bias);
    auto weight = row.read(a.smoothing_weight);
    const float on_target = terms.on_target(y);
    const auto weight_of = [](float w) { return PRESENT(a.smoothing_weight) ? w : 1.0f; };
    float peak = 0.0f, log2_sum = 0.0f, token_scale = 1.0f;

    if constexpr (A::LOSS) {
      const float z_y = valid ? z_of(to_float(x.row[y * x.step]), value_or(a.bias, y, 0.0f)) : 0.0f;
      float weighted = 0.0f;
      Highest best{-infinity(), 0};
      const LogSum all = row.reduce(row.own_log_sum(
          [&](float x, float bias, float, i64) { return z_of(x, bias); },
          [&](float z, float, float, float w, i64 column) {
            if (A::SMOOTH) weighted = fmaf(weight_of(w), z, weighted);
            if (A::ARGMAX && z > best.value) best = {z, u32(column)};
          },
          x, bias, weight, row.column()));
      if constexpr (A::SMOOTH) weighted = row.reduce(weighted);
      if constexpr (A::ARGMAX) best = row.reduce(best);
      const float log_sum = logf(all.sum), surprise = (all.peak - z_y) + log_sum;
      peak = all.peak, log2_sum = log_sum * LOG2_E;
      if (A::TOKEN_SCALING) token_scale = expf(-surprise);

      if (row.leads()) {
        const float lse = peak + log_sum;
        const float spread = A::SMOOTH ? a.smoothing_each * (terms.weight_sum * lse - weighted) : 0;
        terms.write(token, live, on_target * surprise + spread, peak, log_sum, token_scale);
        if constexpr (PRESENT(a.hit)) *a.hit.element(token) = live && best.column == y;
        if constexpr (PRESENT(a.predicted))
          *a.predicted.element(token) = live ? i64(best.column) : -1;
      }
    } else if (row.exists()) {
      const float* stats = a.stats.at(token);
      peak = stats[PEAK], log2_sum = stats[LOG2_SUM], token_scale = stats[TOKEN_SCALE];
    }

    if constexpr (PRESENT(a.dlogits)) {
      const float incoming = live ? value_or(a.dloss, token, *a.norms.at(PRESCALE)) : 0.0f;
      const Slopes slopes = terms.slopes(incoming * token_scale, on_target, peak + log2_sum * LN_2);
      row.each([&](float x, float bias, float w, bool is_target, float& dx) {
        const float z = z_of(x, bias), p = fast_exp2(fmaf(z - peak, LOG2_E, -log2_sum));
        dx = fmaf(p, slopes.on_p, is_target ? -slopes.hard : 0.0f);
        if (A::SMOOTH) dx = fmaf(-slopes.soft, weight_of(w), dx);
        if (A::SOFTCAP) dx *= fmaf(z * a.inverse_softcap, -z * a.inverse_softcap, 1.0f);
        if (!live) dx = 0.0f;
      }, x, bias, weight, row.marker(y - a.first_class), row.write(a.dlogits));
    }
  }
}
