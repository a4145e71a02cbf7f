// Checks the offsets of packed sequences, so that the kernels after it can trust them.
//
// Bad offsets become empty sequences, which leave every state as it was, and the outputs become NaN.
//
// Work   One block.
#include "offsets.cuh"
#include "reduce.cuh"

KERNEL(check_offsets) {
  const i64 count = a.given.shape[0];
  const bool fault = finds_bad_offset<A::THREADS>(a.given, a.y.shape[1], a.flag);
  const bool bad = Reducer<A::THREADS>()(float(fault)) > 0.0f;
  for (i64 n = threadIdx.x; n < count; n += A::THREADS)
    a.offsets.data[n] = bad ? 0 : *a.given.at(n);
  const auto spoil = [&](const auto& out) {
    i64 size = bad && out.access != Access::absent;
    UNROLL for (const i64 n : out.shape) size *= n;
    for (i64 i = threadIdx.x; i < size; i += A::THREADS) store_float(out.element(i), not_a_number());
  };
  spoil(a.y), spoil(a.second), spoil(a.third), spoil(a.fourth), spoil(a.fifth);
}
