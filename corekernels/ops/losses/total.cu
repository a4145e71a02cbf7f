// out = sum(x) / divisor, for the per-row terms of a loss. One block, so the order is fixed.
#include "reduce.cuh"

KERNEL(total) {
  float sum = 0.0f;
  _Pragma("unroll 4")
  for (i64 i = threadIdx.x; i < a.x.shape[0]; i += A::THREADS) sum += *a.x.at(i);
  sum = Reducer<A::THREADS>()(sum);
  if (threadIdx.x == 0) store_float(a.out.data, sum / value_or(a.divisor, 0, 1.0f));
}
