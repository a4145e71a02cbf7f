// Checks the offsets of packed sequences, so that the kernels after it can trust them.
//
// Bad offsets become empty sequences, which leave every state as it was, and y becomes NaN.
//
// Work   One block.
#include "reduce.cuh"

KERNEL(check_offsets) {
  const i64 count = a.given.shape[0], length = a.y.shape[1];
  float faults = 0.0f;
  for (i64 n = threadIdx.x; n < count; n += A::THREADS) {
    const i64 offset = *a.given.at(n);
    const bool rises = n == 0 ? offset == 0 : offset >= *a.given.at(n - 1);
    if (!rises || (n == count - 1 && offset != length)) faults = 1.0f, report(a.flag, offset);
  }
  const bool bad = Reducer<A::THREADS>()(faults) > 0.0f;
  for (i64 n = threadIdx.x; n < count; n += A::THREADS)
    a.offsets.data[n] = bad ? 0 : *a.given.at(n);
  for (i64 i = threadIdx.x; bad && i < a.size; i += A::THREADS)
    store_float(a.y.element(i), not_a_number());
}
