// The top_k largest logits of each row, in falling order, and their softmax probabilities.
//
//   weights = exp(chosen - peak) / sum(exp(z - peak)),  z: the chosen logits or, without
//   RENORMALIZE, all of them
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

KERNEL(moe_route) {
  const int lane = threadIdx.x % 32;
  const i64 token = i64(blockIdx.x) * (A::THREADS / 32) + threadIdx.x / 32;
  if (token >= a.tokens) return;
  const auto* row = a.logits.row(token);
  const auto logit = [&](int e) { return to_float(row[e * a.logits.step(a.logits.rank - 1)]); };
  float* weights = a.weights.row(token);
  const i64 weight_step = a.weights.step(a.weights.rank - 1);

  u64 last = 0;
  float peak = 0.0f, total = 0.0f;
  for (int j = 0; j < a.top_k; ++j) {
    u64 best = 0;
    for (int e = lane; e < a.experts; e += 32) {
      const u64 rank = rank_of(logit(e), e);
      if (j == 0 || rank < last) best = larger(best, rank);
    }
    last = warp_reduce(best, [](u64 x, u64 y) { return larger(x, y); });
    if (j == 0) peak = logit_of(last);
    const float weight = fast_exp(logit_of(last) - peak);
    total += weight;
    if (j % 32 == lane) {
      weights[j * weight_step] = weight;
      a.ids.row(token)[j * a.ids.step(a.ids.rank - 1)] = int(~u32(last));
    }
  }
  if constexpr (!A::RENORMALIZE) {
    total = 0.0f;
    for (int e = lane; e < a.experts; e += 32) total += fast_exp(logit(e) - peak);
    total = warp_reduce(total);
  }
  for (int j = lane; j < a.top_k; j += 32) weights[j * weight_step] /= total;
}
