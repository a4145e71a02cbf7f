// Checks the offsets of a packed row and lists its tiles, those with the most work first.
//
// table[side, 0, 0] gets their number, and each later row a Span. Bad offsets give one bad
// sequence with no keys, which the other kernels fill with NaN.
//
// Work   Block 0 lists the tiles of queries and block 1 those of keys, by a counting sort. A long
//        row is sorted in up to PARTS parts, so that tiles which run together share their keys.
#include "offsets.cuh"
#include "reduce.cuh"
#include "spans.cuh"

constexpr int PARTS = 8, LEVELS = 128, LANES = 8;

// Calls visit(span, bucket) for each tile, in some thread.
template <class A, class Visit>
DEVICE void each_tile(const A& a, bool bad, Visit visit) {
  const bool by_keys = blockIdx.x;
  const i64 count = bad ? 1 : a.offsets.shape[0] - 1;
  for (i64 n = threadIdx.x / LANES; n < count; n += A::THREADS / LANES) {
    Span span{0, 0, 0, int(a.tokens), int(a.keys), 0, 0, bad};
    if (!bad) {
      span.first_token = *a.offsets.at(n), span.first_key = *a.key_offsets.at(n);
      span.tokens = *a.offsets.at(n + 1) - span.first_token;
      span.keys = span.length = *a.key_offsets.at(n + 1) - span.first_key;
    }
    const Band band = by_keys ? Band::of<true>(a, span) : Band::of(a, span);
    const int rows = by_keys ? span.keys : span.tokens * int(a.group), size = a.rows;
    const int part = smaller(span.first_token / int(a.part), PARTS - 1);
    for (span.tile = threadIdx.x % LANES; span.tile * size < rows; span.tile += LANES) {
      const int row = span.tile * size, last = smaller(row + size, rows) - 1;
      const Range range = band.range(row / int(a.group), last / int(a.group));
      const float work = 1.0f + larger(range.end - range.begin, 0) / 64.0f;
      const int level = (__float_as_uint(work) - __float_as_uint(1.0f)) >> 20;  // 8 to an octave
      visit(span, (part + 1) * LEVELS - 1 - smaller(level, LEVELS - 1));
    }
  }
}

KERNEL(attention_spans) {
  static_assert(A::THREADS == PARTS * LEVELS, "a thread for each bucket");
  Reducer<A::THREADS> reduce;
  int* const buckets = shared_memory<int>() + reduce.BYTES / 4;
  int* const warp_sums = buckets + A::THREADS;
  buckets[threadIdx.x] = 0;
  const bool fault = finds_bad_offset<A::THREADS>(a.offsets, a.tokens, a.flag) ||
                     finds_bad_offset<A::THREADS>(a.key_offsets, a.keys, a.key_flag);
  const bool bad = reduce(float(fault)) > 0.0f;
  each_tile(a, bad, [&](const Span&, int bucket) { atomicAdd(buckets + bucket, 1); });
  __syncthreads();

  const int lane = threadIdx.x % 32, own = buckets[threadIdx.x];
  int sum = own;
  UNROLL for (int back = 1; back < 32; back *= 2) {
    const int earlier = shuffle(sum, larger(lane - back, 0));
    if (lane >= back) sum += earlier;
  }
  if (lane == 31) warp_sums[threadIdx.x / 32] = sum;
  __syncthreads();
  sum += warp_reduce(lane < threadIdx.x / 32 ? warp_sums[lane] : 0);
  buckets[threadIdx.x] = sum - own;
  if (threadIdx.x == A::THREADS - 1) *a.table.at(blockIdx.x) = sum;
  __syncthreads();
  each_tile(a, bad, [&](const Span& span, int bucket) {
    *reinterpret_cast<Span*>(a.table.at(blockIdx.x, 1 + atomicAdd(buckets + bucket, 1))) = span;
  });
}
