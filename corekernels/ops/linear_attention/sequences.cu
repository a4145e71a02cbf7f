// Checks the offsets of packed sequences, so that the kernels after it can trust them.
//
// Bad offsets become empty sequences, which leave every state as it was, and y becomes NaN.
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
  for (i64 i = threadIdx.x; bad && i < a.size; i += A::THREADS)
    store_float(a.y.element(i), not_a_number());
}
