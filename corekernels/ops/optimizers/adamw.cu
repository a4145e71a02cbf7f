// AdamW on a list of weights. With t the number of a weight's step and g its scaled gradient:
//
//   m = beta1 * m + (1 - beta1) * g        v = beta2 * v + (1 - beta2) * g^2
//   w = w * (1 - lr * weight_decay) - lr / (1 - beta1^t) * m / (sqrt(v / (1 - beta2^t)) + eps)
//
// Bytes  w, m and v in and out, g in: 14 for a weight if all are bfloat16.
// Work   adamw_factors works out, once for each weight, all that its elements share. Step counts,
//        the norm and the decision to skip therefore stay on the device. adamw_update then makes
//        one pass.
#include "adamw.cuh"
#include "lists.cuh"
#include "reduce.cuh"

// A group's row of the table of settings. A rate is 1 - beta, which float32 holds far better.
struct Settings { float lr, rate1, rate2, eps, weight_decay, sign; };

DEVICE double power(double base, u64 exponent) {
  double result = 1.0;
  for (; exponent; exponent /= 2, base *= base)
    if (exponent % 2) result *= base;
  return result;
}

KERNEL(adamw_settings) {
  if (threadIdx.x) return;
  const float lr = value_or(a.lr_array, 0, a.lr);
  *reinterpret_cast<Settings*>(a.row.data) = {lr, a.rate1, a.rate2, a.eps, a.weight_decay, a.sign};
}

// Reports the values out of range that only the device can read, and says whether there is one. A
// scheduler can end a little under 0.
template <class A>
DEVICE bool is_refused(const A& a) {
  bool bad = false;
  const auto require = [&](bool valid, float value, const auto& flag) {
    if (!valid) bad = true, report(flag, __float_as_uint(value));
  };
  const float scale = value_or(a.grad_scale, 0, 1.0f);
  if (threadIdx.x == 0) require(scale > 0.0f && scale < infinity(), scale, a.scale_flag);
  for (i64 group = threadIdx.x; group < a.settings.shape[0]; group += A::THREADS) {
    const Settings s = *reinterpret_cast<const Settings*>(a.settings.at(group));
    const float sizes[] = {s.lr, s.eps, s.weight_decay}, rates[] = {s.rate1, s.rate2};
    for (const float size : sizes) require(size > -1e-12f && size < infinity(), size, a.size_flag);
    for (const float rate : rates) require(rate > 0.0f && rate <= 1.0f, 1.0f - rate, a.beta_flag);
  }
  if constexpr (PRESENT(a.steps))
    for (i64 i = threadIdx.x; i < a.steps.shape[0]; i += A::THREADS)
      require(*a.steps.at(i) >= 0.0f, *a.steps.at(i), a.step_flag);
  return Reducer<A::THREADS>()(float(bad)) > 0.0f;
}

KERNEL(adamw_factors) {
  const bool skip = value_or(a.found_inf, 0, 0.0f) != 0.0f || is_refused(a);
  const int i = threadIdx.x;
  if (i >= a.factors.shape[0]) return;
  const i64 group = a.owners[i] >> 32, place = u32(a.owners[i]);
  const Settings s = *reinterpret_cast<const Settings*>(a.settings.at(group));

  u64 t = a.step;
  if constexpr (PRESENT(a.steps)) {
    const float count = *a.steps.at(place) + 1.0f;
    if (!skip) *a.steps.at(place) = count;
    t = count >= 1.0f ? u64(smaller(count, 0x1p62f)) : 1;
  }

  double gradient = double(s.sign) / value_or(a.grad_scale, 0, 1.0f);
  if constexpr (PRESENT(a.squares)) {
    const double norm = sqrt(double(*a.squares.data)), clip = a.max_grad_norm / (norm + 1e-6);
    gradient *= clip > 1.0 ? 1.0 : clip;
    if (i == 0) *a.grad_norm.data = float(norm);
  }

  const double beta1 = 1.0 - s.rate1, beta2 = 1.0 - s.rate2;
  *reinterpret_cast<Factors*>(a.factors.at(i)) = {
      float(gradient), float(beta1), s.rate1, float(beta2), s.rate2,
      float(1.0 / sqrt(1.0 - power(beta2, t))), s.eps,
      float(1.0 - double(s.lr) * s.weight_decay), float(s.lr / (1.0 - power(beta1, t))),
      skip, scrambled(scrambled(scrambled(a.seed + GOLDEN) + place) + t)};
}

template <bool RANDOM, class Target, int N>
DEVICE void store_rounded(const Target& to, i64 first, int count, const float (&x)[N], u32 noise) {
  store_elements(to, first, count, rounded<RANDOM, typename Target::Item>(x, noise));
}

// PACKS packs of `count` elements each, a block's width apart, of the launch's weight `at`.
template <int PACKS, class A>
DEVICE void update_packs(const A& a, int at, const Factors& f, i64 first, int count) {
  constexpr int N = A::VEC, APART = A::THREADS * N;
  const auto load = [&](const auto& list, int k) {
    return load_elements<N>(list[at], first + k * APART, count);
  };
  decltype(load(a.weights, 0)) weights[PACKS];
  decltype(load(a.grads, 0)) grads[PACKS];
  decltype(load(a.exp_avgs, 0)) means[PACKS];
  decltype(load(a.exp_avg_sqs, 0)) squares[PACKS];
  UNROLL for (int k = 0; k < PACKS; ++k) {
    grads[k] = load(a.grads, k), means[k] = load(a.exp_avgs, k);
    squares[k] = load(a.exp_avg_sqs, k), weights[k] = load(a.weights, k);
  }
  UNROLL for (int k = 0; k < PACKS; ++k) {
    const i64 i = first + k * APART;
    const u64 noise = f.noise<N>(i);
    float w[N], m[N], v[N];
    f.advance_moments<A::STOCHASTIC>(grads[k], means[k], squares[k], m, v);
    store_rounded<false>(a.exp_avgs[at], i, count, m, 0);
    store_rounded<A::STOCHASTIC>(a.exp_avg_sqs[at], i, count, v, u32(noise >> 32));
    if constexpr (A::AMSGRAD) {
      const auto largest = load(a.max_exp_avg_sqs, k);
      UNROLL for (int j = 0; j < N; ++j) v[j] = largest[j] > v[j] ? largest[j] : v[j];
      store_rounded<false>(a.max_exp_avg_sqs[at], i, count, v, 0);
    }
    f.advance_weights<A::STOCHASTIC>(weights[k], m, v, w);
    store_rounded<A::STOCHASTIC>(a.weights[at], i, count, w, u32(noise));
  }
}

KERNEL(adamw_update) {
  constexpr int APART = A::THREADS * A::VEC;
  const int at = own_array(a.first_blocks);
  const i64 tile = blockIdx.x - a.first_blocks[at], size = size_of(a.weights[at]);
  const i64 first = (tile * A::PACKS * A::THREADS + threadIdx.x) * A::VEC;
  const Factors f = *reinterpret_cast<const Factors*>(a.factors.at(a.rows[at]));
  if (f.skip) return;
  if (A::UNROLLED && first + (A::PACKS - 1) * APART + A::VEC <= size) {
    update_packs<A::PACKS>(a, at, f, first, A::VEC);
  } else {
    _Pragma("unroll 1") for (i64 i = first; i < smaller(size, first + A::PACKS * APART); i += APART)
      update_packs<1>(a, at, f, i, int(smaller<i64>(size - i, A::VEC)));
  }
}
