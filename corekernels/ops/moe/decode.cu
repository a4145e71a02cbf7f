// A grouped product (grouped.cuh) for experts with few tokens each.
//
// Bytes  The weights of the experts in use, once for each 16 of their slots.
// Work   One block for each tile and 16 columns of y.
#include "grouped.cuh"
#include "skinny.cuh"

KERNEL(moe_decode) {
  using G = Group<A>;
  const u32 tile = blockIdx.x / u32(a.bands);
  const G group = G::of(a, tile);
  if (group.count == 0) return;
  const i64 first = (blockIdx.x - tile * a.bands) * BAND;
  const Skinny<A, typename G::T, 1 + G::GATED> product(
      a.x, [&](int i) { return group.x_row(a, i); }, group.count,
      a.w, G::second(a), [&](const auto& weights) { return weights.at(group.expert); }, first);
  const int j = threadIdx.x % BAND;
  if (first + j >= a.y.shape[1]) return;
  for (int i = threadIdx.x / BAND; i < group.count; i += A::THREADS / BAND)
    store_float(a.y.at(group.y_index(a, i), first + j),
                group.finish(a, first + j, product(0, i, j), product(G::GATED, i, j)));
}
