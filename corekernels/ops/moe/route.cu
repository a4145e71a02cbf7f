// The top_k best experts of each row, in falling order, and their weights.
//
//   softmax   by logit;  weights = exp(chosen - peak) / sum(exp(z - peak)),  z: the chosen logits
//             or, without RENORMALIZE, all of them
//   SIGMOID   by sigmoid(logit) + bias, among the `top_groups` groups whose best two sum highest;
//             weights = sigmoid(chosen), with RENORMALIZE over their sum
//
// Bytes  The logits, once from memory and top_k times from L1.
// Work   One warp for each token. Each pass finds the best logit that ranks below the last.
#include "reduce.cuh"

constexpr u32 SIGN = 1u << 31, NAN_SIZE = 0x7f800001u;

// Orders logits as integers: NaN above all, and among equals the lowest index first.
DEVICE u64 rank_of(float logit, int index) {
  const u32 bits = __float_as_uint(logit), size = smaller(bits & ~SIGN, NAN_SIZE);
  return u64(bits & SIGN && size < NAN_SIZE ? SIGN - size : SIGN + size) << 32 | ~u32(index);
}

DEVICE float logit_of(u64 rank) {
  const u32 key = rank >> 32;
  return __uint_as_float(key < SIGN ? SIGN + (SIGN - key) : key - SIGN);
}

DEVICE float exact_sigmoid(float z) { return 1.0f / (1.0f + expf(-z)); }

template <class Array>
DEVICE auto& along(const Array& array, i64 token, int index) {
  return array.row(token)[index * array.step(Array::rank - 1)];
}

// A bit for each group that a token may choose from. Each lane scores one.
template <class A, class Key>
DEVICE u32 best_groups(const A& a, Key key) {
  const int lane = threadIdx.x % 32, size = a.experts / a.groups;
  float first = -infinity(), second = -infinity();
  for (int e = lane * size; lane < a.groups && e < (lane + 1) * size; ++e) {
    const float own = key(e);
    second = fmaxf(second, fminf(first, own)), first = fmaxf(first, own);
  }
  const u64 own = lane < a.groups ? rank_of(first + second, lane) : 0;
  int better = 0;
  for (int other = 0; other < a.groups; ++other) better += shuffle(own, other) > own;
  return lanes_where(lane < a.groups && better < a.top_groups);
}

KERNEL(moe_route) {
  const int lane = threadIdx.x % 32;
  const i64 token = i64(blockIdx.x) * (A::THREADS / 32) + threadIdx.x / 32;
  if (token >= a.tokens) return;
  const auto* row = a.logits.row(token);
  const auto logit = [&](int e) { return to_float(row[e * a.logits.step(a.logits.rank - 1)]); };
  const auto key = [&](int e) {
    return A::SIGMOID ? exact_sigmoid(logit(e)) + value_or(a.bias, e, 0.0f) : logit(e);
  };
  u32 allowed = 1;
  if constexpr (A::GROUPED) allowed = best_groups(a, key);

  u64 last = 0;
  float peak = 0.0f, total = A::SIGMOID ? 1e-20f : 0.0f;
  for (int j = 0; j < a.top_k; ++j) {
    u64 best = 0;
    for (int e = lane; e < a.experts; e += 32) {
      const u64 rank = rank_of(key(e), e);
      const bool open = !A::GROUPED || allowed >> e / int(a.experts / a.groups) & 1;
      if (open && (j == 0 || rank < last)) best = larger(best, rank);
    }
    const u32 high = warp_max(best >> 32);
    last = u64(high) << 32 | warp_max(best >> 32 == high ? u32(best) : 0);
    if (j == 0) peak = logit_of(last);
    const int id = ~u32(last);
    const float weight = A::SIGMOID ? exact_sigmoid(logit(id)) : fast_exp(logit_of(last) - peak);
    total += weight;
    if (j % 32 == lane) along(a.weights, token, j) = weight, along(a.ids, token, j) = id;
  }
  if constexpr (!A::RENORMALIZE) {
    total = 0.0f;
    for (int e = lane; !A::SIGMOID && e < a.experts; e += 32) total += fast_exp(logit(e) - peak);
    total = A::SIGMOID ? 1.0f : warp_reduce(total);
  }
  for (int j = lane; j < a.top_k; j += 32)
    along(a.weights, token, j) = along(a.weights, token, j) / total * a.scale;
}

// With w the weights, g their gradients, and D = sum(g w), a chosen logit gets w (g - D / scale) if
// they are renormalised and else w g, times 1 - sigmoid for SIGMOID. Under a softmax of all logits,
// each also gets -p D.
KERNEL(moe_route_backward) {
  constexpr bool ALL = !A::SIGMOID && !A::RENORMALIZE;
  const int lane = threadIdx.x % 32;
  const i64 token = i64(blockIdx.x) * (A::THREADS / 32) + threadIdx.x / 32;
  if (token >= a.tokens) return;
  const auto logit = [&](int e) { return to_float(along(a.logits, token, e)); };
  float dot = 0.0f;
  for (int j = lane; j < a.top_k; j += 32) dot += along(a.dweights, token, j) * along(a.weights, token, j);
  dot = warp_reduce(dot);
  const float peak = logit(along(a.ids, token, 0)), of_peak = along(a.weights, token, 0) / a.scale;
  const auto shared = [&](int e) { return ALL ? -fast_exp(logit(e) - peak) * of_peak * dot : 0.0f; };
  for (int e = lane; e < a.experts; e += 32) store_float(&along(a.dlogits, token, e), shared(e));
  __syncwarp();
  for (int j = lane; j < a.top_k; j += 32) {
    const int e = along(a.ids, token, j);
    float own = along(a.dweights, token, j) - (A::RENORMALIZE ? dot / a.scale : 0.0f);
    own *= along(a.weights, token, j) * (A::SIGMOID ? exact_sigmoid(-logit(e)) : 1.0f);
    store_float(&along(a.dlogits, token, e), own + shared(e));
  }
}
