// out[c] = the sum over rows of x[row, c], in a fixed order.
//
// Work   A block takes 32 columns. Each of its warps sums every 32nd row, and the first warp adds
//        those sums. x is usually a few hundred rows of partial sums, still in L2.
#include "numbers.cuh"

KERNEL(column_sum) {
  constexpr int WARPS = A::THREADS / 32;
  const i64 column = i64(blockIdx.x) * 32 + threadIdx.x % 32;
  const bool exists = column < a.x.shape[1];
  float sum = 0.0f;
  if (exists) {
    _Pragma("unroll 8")
    for (i64 row = threadIdx.x / 32; row < a.x.shape[0]; row += WARPS)
      sum += to_float(*a.x.at(row, column));
  }
  float* slots = shared_memory<float>() + threadIdx.x;
  *slots = sum;
  __syncthreads();
  if (threadIdx.x >= 32 || !exists) return;
  UNROLL for (int warp = 1; warp < WARPS; ++warp) sum += slots[32 * warp];
  auto* out = a.out.element(column);
  store_float(out, A::ACCUMULATE ? sum + to_float(*out) : sum);
}
