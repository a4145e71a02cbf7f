// out[r] = the sum of x[r, :], in a fixed order, for the gradients of scalar parameters.
//
// Work   One block for each row. x is a few rows of partial sums, still in L2.
#include "reduce.cuh"

KERNEL(row_totals) {
  float sum = 0.0f;
  _Pragma("unroll 8")
  for (i64 i = threadIdx.x; i < a.x.shape[1]; i += A::THREADS) sum += *a.x.at(blockIdx.x, i);
  sum = Reducer<A::THREADS>()(sum);
  if (threadIdx.x == 0) store_float(a.out.element(blockIdx.x), sum);
}
