// What cross entropy needs from one slice of the classes, which starts at first_class.
//
//   z = softcap(scale * (logits + bias)),  peak = max(z),  log_sum = log(sum(exp(z - peak)))
//   target_z = z[target], or 0 if another slice has that class,  weighted = sum(w * z)
//   dz_j = dlog_sum exp(z_j - peak - log_sum) + dtarget_z [j = target] + dweighted w_j
//
// Bytes  With B the size of the logits: forward B, backward 2B. Ignored rows are not read.
#include "cross_entropy.cu"

template <class A>
DEVICE float shard_z(const A& a, float logit, float bias) {
  using T = ITEM(a.logits);
  if (PRESENT(a.bias)) logit = same<T, ITEM(a.bias)> ? rounded<T>(logit + bias) : logit + bias;
  return A::SOFTCAP ? a.softcap * tanhf(logit * a.scale * a.inverse_softcap) : logit * a.scale;
}

KERNEL(head_shard_forward) {
  Row<A> row(a);
  const i64 y = row.exists() ? i64(*a.target.element(row.index + a.first_row)) : a.ignore_index;
  const bool live = y != a.ignore_index;
  auto logits = row.read(a.logits, live);
  auto bias = row.read(a.bias);
  auto weight = row.read(a.smoothing_weight);
  float weighted = 0.0f;
  Highest best{-infinity(), 0};
  const LogSum all = row.reduce(row.own_log_sum(
      [&](float logit, float bias, float, i64) { return shard_z(a, logit, bias); },
      [&](float z, float, float, float w, i64 column) {
        if (PRESENT(a.smoothing_weight)) weighted = fmaf(w, z, weighted);
        if (PRESENT(a.best) && z > best.value) best = {z, u32(column)};
      },
      logits, bias, weight, row.column()));
  if constexpr (PRESENT(a.smoothing_weight)) weighted = row.reduce(weighted);
  if constexpr (PRESENT(a.best)) best = row.reduce(best);
  if (!row.leads()) return;

  const i64 token = row.index + a.first_row, own = y - a.first_class;
  float target_z = 0.0f;
  if (live && u64(y) >= u64(a.classes)) target_z = not_a_number(), report(a.flag, y);
  else if (live && u64(own) < u64(a.cols))
    target_z = shard_z(a, to_float(logits.row[own]), value_or(a.bias, own, 0.0f));
  *a.target_z.element(token) = target_z;
  *a.peak.element(token) = live ? all.peak : 0.0f;
  *a.log_sum.element(token) = live ? logf(all.sum) : 0.0f;
  *a.weighted.element(token) = live ? weighted : 0.0f;
  if constexpr (PRESENT(a.best)) *a.best.element(token) = live ? a.first_class + best.column : -1;
}

KERNEL(head_shard_backward) {
  Row<A> row(a);
  const i64 token = row.exists() ? row.index + a.first_row : 0, y = *a.target.element(token);
  const bool live = y != a.ignore_index;
  const float peak = *a.peak.element(token), log_sum = *a.log_sum.element(token);
  // A slice whose classes are all masked has no probability to share out.
  const float sum = expf(log_sum);
  const float on_exp = sum == 0.0f ? 0.0f : value_or(a.dlog_sum, token, 0.0f) / sum;
  const float on_target = value_or(a.dtarget_z, token, 0.0f);
  const float on_weight = value_or(a.dweighted, token, 0.0f);
  row.each([&](float logit, float bias, float w, bool is_target, float& dlogit) {
    const float z = shard_z(a, logit, bias), tanh = z * a.inverse_softcap;
    const float linear = fmaf(on_weight, w, is_target ? on_target : 0.0f);
    const float dz = fmaf(fast_exp(z - peak), on_exp, linear);
    dlogit = live ? dz * a.scale * (A::SOFTCAP ? fmaf(tanh, -tanh, 1.0f) : 1.0f) : 0.0f;
  }, row.read(a.logits, live), row.read(a.bias), row.read(a.smoothing_weight),
     row.marker(y - a.first_class), row.write(a.dlogits));
}
