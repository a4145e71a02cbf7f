// logits[row, c] = x[row] . weight[c], for the highest logit among the classes c, c + GROUPS, ...
//
// Bytes  The logits once, and GROUPS rows of the weight for each row of x.
// Work   Latency is the limit. A block takes one group of one row.
#include "pack.cuh"
#include "reduce.cuh"

KERNEL(rescore_favourites) {
  Reducer<A::THREADS> reduce;
  const int row = blockIdx.x / A::GROUPS, group = blockIdx.x % A::GROUPS, width = a.x.shape[1];
  if (group >= a.weight.shape[0]) return;
  const auto logit = [&](i64 index) { return a.logits.at(row) + index * a.logits.step(1); };
  Highest best{-infinity(), u32(group)};
  for (i64 index = group + threadIdx.x * A::GROUPS; index < a.weight.shape[0]; index += A::THREADS * A::GROUPS)
    best = best + Highest{to_float(*logit(index)), u32(index)};
  best = reduce(best);
  float sum = 0.0f;
  _Pragma("unroll 4") for (int at = 8 * threadIdx.x; at < width; at += 8 * A::THREADS) {
    const auto x = load_some<8>(a.x, a.x.at(row) + at * a.x.step(1), width - at);
    const auto w = load_some<8>(a.weight, a.weight.at(best.column) + at * a.weight.step(1), width - at);
    UNROLL for (int j = 0; j < 8; ++j) sum = fmaf(x[j], w[j], sum);
  }
  sum = reduce(sum);
  if (threadIdx.x == 0) store_float(logit(best.column), sum);
}
