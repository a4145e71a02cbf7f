// y = x weight^T + bias, for at most 16 rows of x. The weight may be in FP8. If GATED, y is the SiLU
// of that times the same for `up` and `up_bias`, each rounded first. A `residual` is added last.
//
// Bytes  The weights, once. x stays in L1.
// Work   One block for every 16 rows of the weight. It asks L2 for their start while the kernel
//        before it still runs. Asking for more, or for the next layer's weights, is no faster.
#include "gates.cuh"
#include "skinny.cuh"

template <class A>
DEVICE void prefetch_band(const A& a) {
  const auto start = [&](const auto& weight, u32 own) {
    const i64 row = i64(blockIdx.x) * BAND + own;
    const u32 bytes = smaller<i64>(weight.shape[1] * sizeof(*weight.data), a.ahead) / 16 * 16;
    if (weight.access == Access::aligned && own < BAND && row < weight.shape[0] && bytes)
      prefetch_range(weight.at(row), bytes);
  };
  start(a.weight, threadIdx.x);
  if constexpr (A::GATED) start(a.up, threadIdx.x - BAND);
}

#undef BEFORE_WAITING
#define BEFORE_WAITING prefetch_band

template <class A, class Weight, class Scales>
DEVICE auto operand(const A& a, const Weight& weight, const Scales& scales) {
  if constexpr (Scales::access == Access::absent) return weight;
  else return CodedMatrix<Weight, Scales>{weight, scales, u32(a.height), u32(a.width_bits)};
}

template <class A>
DEVICE auto second_operand(const A& a) {
  if constexpr (A::GATED) return operand(a, a.up, a.up_scales);
  else return operand(a, a.weight, a.scales);
}

KERNEL(linear_few_rows) {
  using T = ITEM(a.x);
  const i64 first = i64(blockIdx.x) * BAND;
  const i64 column = first + threadIdx.x % BAND;
  const bool exists = column < a.weight.shape[0];
  const float bias = exists ? value_or(a.bias, column, 0.0f) : 0.0f;
  const Skinny<A, T, 1 + A::GATED, 16 / sizeof(ITEM(a.weight))> product(
      a.x, [&](int i) { return a.x.row(i); }, a.rows, operand(a, a.weight, a.scales), second_operand(a),
      [](const auto& matrix) { return matrix.data; }, first);
  for (int i = threadIdx.x / BAND; exists && i < a.rows; i += A::THREADS / BAND) {
    float y = product(0, i, threadIdx.x % BAND) + bias;
    if constexpr (A::GATED)
      y = Silu::at(rounded<T>(y)).value * rounded<T>(product(1, i, threadIdx.x % BAND) + value_or(a.up_bias, column, 0.0f));
    if constexpr (PRESENT(a.residual))
      y = rounded<T>(y) + to_float(a.residual.row(i)[column * a.residual.step(a.residual.rank - 1)]);
    store_float(a.y.row(i) + column * a.y.step(a.y.rank - 1), y);
  }
}
