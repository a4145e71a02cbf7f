// A KV cache's bookkeeping, on the device so that a CUDA graph can replay it.
//
// Bytes  The new keys and values, in and out.
// Work   One block settles all lengths, so that either every sequence grows or none does. Then
//        a thread copies one vector of k and one of v. Where one block can do both, it GROWS too.
#include "fp8.cuh"
#include "reduce.cuh"

// lengths += tokens, and `ends` gets the same; or, if one would pass `capacity`, -1 throughout.
template <class A>
DEVICE void grow(const A& a) {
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

KERNEL(kv_cache_grow) { grow(a); }

// Where a new token goes in the caches, if its sequence now ends at `end`.
struct Slot {
  i64 page, place;

  template <class A>
  static DEVICE Slot of(const A& a, i64 batch, i64 token, i64 end) {
    const i64 slot = end - a.k.shape[1] + token;
    if constexpr (PRESENT(a.pages))
      return {*a.pages.at(batch, slot / a.k_cache.shape[1]), slot % a.k_cache.shape[1]};
    else return {batch, slot};
  }
};

KERNEL(kv_cache_write) {
  using P = Pack<ITEM(a.k), A::VEC>;
  using Index = typename A::INDEX;
  const Index thread = Index(blockIdx.x) * A::THREADS + threadIdx.x;
  const bool exists = i64(thread) < a.count;
  const Index tokens = a.k.shape[1], heads = a.k.shape[2], vectors = a.k.shape[3] / A::VEC;
  const Index row = thread / vectors, position = row / heads, batch = position / tokens;
  const Index column = thread % vectors * A::VEC, head = row % heads, token = position % tokens;
  P k{}, v{};
  if (exists) k = P::load(a.k.at(batch, token, head, column)), v = P::load(a.v.at(batch, token, head, column));
  if constexpr (A::GROWS) grow(a), __syncthreads();
  const i64 end = exists ? *a.ends.at(batch) : -1;
  if (end < 0) return;
  const Slot slot = Slot::of(a, batch, token, end);
  k.store(a.k_cache.at(slot.page, slot.place, head, column));
  v.store(a.v_cache.at(slot.page, slot.place, head, column));
}

// The same into caches in FP8. A warp takes a key and its value.
KERNEL(kv_cache_write_fp8) {
  const i64 row = i64(blockIdx.x) * (A::THREADS / 32) + threadIdx.x / 32, dim = a.k.shape[3];
  if (row >= a.rows) return;
  const i64 head = row % a.k.shape[2], position = row / a.k.shape[2];
  const i64 token = position % a.k.shape[1], batch = position / a.k.shape[1], end = *a.ends.at(batch);
  if (end < 0) return;
  const Slot slot = Slot::of(a, batch, token, end);
  const auto write = [&](const auto& from, const auto& codes, const auto& scales) {
    const auto load = [&](i64 at) { return load_some<4>(from, from.at(batch, token, head, at), dim - at); };
    float peak = 0.0f;
    for (i64 at = threadIdx.x % 32 * 4; at < dim; at += 128) {
      const auto x = load(at);
      UNROLL for (int j = 0; j < 4; ++j) peak = raised_peak(peak, x[j]);
    }
    const float scale = scale_for(warp_reduce(peak, Max()));
    if (threadIdx.x % 32 == 0) *scales.at(slot.page, slot.place, head) = scale;
    for (i64 at = threadIdx.x % 32 * 4; at < dim; at += 128) {
      const auto x = load(at);
      Codes<4>::of([&](int j) { return x[j]; }, scale).store(codes, codes.at(slot.page, slot.place, head, at), dim - at);
    }
  };
  write(a.k, a.k_cache, a.k_scales), write(a.v, a.v_cache, a.v_scales);
}
