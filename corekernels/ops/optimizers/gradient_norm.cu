// The sum of the squares of a list of arrays, each element first divided by `scale`.
//
// Bytes  Each array is read once.
// Work   A block sums one tile. One more block then adds the tiles' sums in the list's order, so
//        the bits depend neither on the run nor on the addresses.
#include "lists.cuh"
#include "reduce.cuh"

KERNEL(tile_squares) {
  const int at = own_array(a.first_blocks);
  const auto& x = a.grads[at];
  const i64 tile = blockIdx.x - a.first_blocks[at], size = size_of(x);
  const i64 first = (tile * A::PACKS * A::THREADS + threadIdx.x) * A::VEC;
  constexpr int APART = A::THREADS * A::VEC;
  const float factor = 1.0f / value_or(a.scale, 0, 1.0f);
  float sum = 0.0f;
  const auto add = [&](const auto& pack) {
    UNROLL for (int j = 0; j < A::VEC; ++j) sum = fmaf(pack[j] * factor, pack[j] * factor, sum);
  };
  if (A::UNROLLED && first + (A::PACKS - 1) * APART + A::VEC <= size) {
    decltype(load_elements<A::VEC>(x, 0, 0)) packs[A::PACKS];
    UNROLL for (int k = 0; k < A::PACKS; ++k)
      packs[k] = load_elements<A::VEC>(x, first + k * APART, A::VEC);
    UNROLL for (int k = 0; k < A::PACKS; ++k) add(packs[k]);
  } else {
    _Pragma("unroll 1") for (i64 i = first; i < smaller(size, first + A::PACKS * APART); i += APART)
      add(load_elements<A::VEC>(x, i, int(smaller<i64>(size - i, A::VEC))));
  }
  sum = Reducer<A::THREADS>()(sum);
  if (threadIdx.x == 0) *a.sums.at(a.first_sums[at] + tile) = sum;
}

KERNEL(total_squares) {
  double sum = 0.0;
  _Pragma("unroll 8") for (i64 i = threadIdx.x; i < a.tiles; i += A::THREADS) sum += *a.sums.at(i);
  sum = Reducer<A::THREADS>()(sum);
  if (threadIdx.x == 0) *a.total.data = float(sum);
}
