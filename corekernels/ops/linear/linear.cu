// y = x weight^T + bias, for at most 16 rows of x. The weight may be in FP8.
//
// Bytes  The weight, once. x stays in L1.
// Work   One block for every 16 rows of the weight. It asks L2 for their start while the kernel
//        before it still runs.
#include "skinny.cuh"

template <class A>
DEVICE void prefetch_band(const A& a) {
  if constexpr (decltype(a.weight)::access == Access::aligned) {
    const i64 row = i64(blockIdx.x) * BAND + threadIdx.x;
    const u32 bytes = smaller<i64>(a.weight.shape[1] * sizeof(ITEM(a.weight)), a.ahead) / 16 * 16;
    if (threadIdx.x < BAND && row < a.weight.shape[0] && bytes)
      prefetch_range(a.weight.at(row), bytes);
  }
}

#undef BEFORE_WAITING
#define BEFORE_WAITING prefetch_band

template <class A>
DEVICE auto weight_of(const A& a) {
  if constexpr (!same<ITEM(a.weight), u8>) return a.weight;
  else return CodedMatrix<decltype(a.weight), decltype(a.scales)>{a.weight, a.scales, u32(a.height), u32(a.width_bits)};
}

KERNEL(linear_few_rows) {
  const i64 first = i64(blockIdx.x) * BAND;
  const i64 column = first + threadIdx.x % BAND;
  const bool exists = column < a.weight.shape[0];
  const float bias = exists ? value_or(a.bias, column, 0.0f) : 0.0f;
  const auto weight = weight_of(a);
  const Skinny<A, ITEM(a.x), 1, 16 / sizeof(ITEM(a.weight))> product(
      a.x, [&](int i) { return a.x.row(i); }, a.rows,
      weight, weight, [](const auto& matrix) { return matrix.data; }, first);
  for (int i = threadIdx.x / BAND; exists && i < a.rows; i += A::THREADS / BAND)
    store_float(a.y.row(i) + column * a.y.step(a.y.rank - 1),
                product(0, i, threadIdx.x % BAND) + bias);
}
