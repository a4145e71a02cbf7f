// out[r] = sum(x[r, :]) / divisor, in a fixed order, for losses and scalar parameters' gradients.
//
// Work   One block for each `span` columns of a row. x holds partial sums, mostly still in L2.
#include "reduce.cuh"

KERNEL(row_totals) {
  const u32 row = blockIdx.x / u32(a.parts);
  const i64 start = blockIdx.x % u32(a.parts) * a.span, end = smaller(start + a.span, a.x.shape[1]);
  float sum = 0.0f;
  _Pragma("unroll 8")
  for (i64 i = start + threadIdx.x; i < end; i += A::THREADS) sum += *a.x.at(row, i);
  sum = Reducer<A::THREADS>()(sum);
  if (threadIdx.x == 0) store_float(a.out.element(blockIdx.x), sum / value_or(a.divisor, 0, 1.0f));
}
