// A KV cache's bookkeeping, on the device so that a CUDA graph can replay it.
//
// Bytes  The new keys and values, in and out.
// Work   One block settles all lengths, so that either every sequence grows or none does. Then
//        a thread copies one vector of k and one of v.
#include "pack.cuh"
#include "reduce.cuh"

// lengths += tokens, and `ends` gets the same; or, if one would pass `capacity`, -1 throughout.
KERNEL(kv_cache_grow) {
  const i64 batch = a.lengths.shape[0];
  float failures = 0;
  for (i64 b = threadIdx.x; b < batch; b += A::THREADS) {
    const i64 length = *a.lengths.at(b);
    if (PRESENT(a.checked) ? *a.checked.at(b) >= 0 : length >= 0 && length <= a.capacity - a.tokens) continue;
    if constexpr (!PRESENT(a.checked)) report(a.flag, length);
    failures = 1;
  }
  failures = Reducer<A::THREADS>()(failures);
  for (i64 b = threadIdx.x; b < batch; b += A::THREADS) {
    if (failures == 0) *a.lengths.at(b) += a.tokens;
    *a.ends.at(b) = failures == 0 ? *a.lengths.at(b) : -1;
  }
}

KERNEL(kv_cache_write) {
  using P = Pack<ITEM(a.k), A::VEC>;
  using Index = typename A::INDEX;
  const Index thread = Index(blockIdx.x) * A::THREADS + threadIdx.x;
  if (i64(thread) >= a.count) return;
  const Index tokens = a.k.shape[1], heads = a.k.shape[2], vectors = a.k.shape[3] / A::VEC;
  const Index row = thread / vectors, position = row / heads, batch = position / tokens;
  const Index column = thread % vectors * A::VEC, head = row % heads, token = position % tokens;
  const P k = P::load(a.k.at(batch, token, head, column));
  const P v = P::load(a.v.at(batch, token, head, column));
  const i64 end = *a.ends.at(batch), slot = end - i64(tokens) + i64(token);
  if (end < 0) return;
  i64 page = batch, place = slot;
  if constexpr (PRESENT(a.pages))
    page = *a.pages.at(batch, slot / a.k_cache.shape[1]), place = slot % a.k_cache.shape[1];
  k.store(a.k_cache.at(page, place, head, column));
  v.store(a.v_cache.at(page, place, head, column));
}
