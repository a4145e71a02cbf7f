// One launch over many arrays. Each array is cut into tiles of its elements in row-major order,
// and a block takes one tile. lists.py makes the arguments.
#include "pack.cuh"

// Which of the launch's arrays this block works on, given the first block of each.
template <int N>
DEVICE int own_array(const i64 (&first_blocks)[N]) {
  int at = 0;
  UNROLL for (int step = 256; step > 0; step /= 2)
    if (step < N && at + step < N && u32(first_blocks[at + step]) <= blockIdx.x) at += step;
  return at;
}

template <class Source>
DEVICE i64 size_of(const Source& array) {
  i64 size = 1;
  UNROLL for (int axis = 0; axis < Source::rank; ++axis) size *= array.shape[axis];
  return size;
}

template <class Source>
constexpr bool flat = Source::rank == 1 && Source::access >= Access::dense;

// `count` elements from `first`, which is a multiple of N. The rest of the pack is 0.
template <int N, class Source>
DEVICE auto load_elements(const Source& array, i64 first, int count) {
  using T = typename Source::Item;
  if constexpr (flat<Source>) {
    if (Source::access == Access::aligned && count == N) return Pack<T, N>::load(array.data + first);
    return Pack<T, N>::gather(array.data + first, 1, count);
  } else {
    T items[N] = {};
    UNROLL for (int j = 0; j < N; ++j)
      if (j < count) items[j] = *array.element(first + j);
    return Pack<T, N>::gather(items, 1, N);
  }
}

template <class Target, class T, int N>
DEVICE void store_elements(const Target& array, i64 first, int count, const Pack<T, N>& pack) {
  if constexpr (flat<Target>) {
    if (Target::access == Access::aligned && count == N) pack.store(array.data + first);
    else pack.scatter(array.data + first, 1, 0, count);
  } else {
    T items[N];
    pack.scatter(items, 1, 0, N);
    UNROLL for (int j = 0; j < N; ++j)
      if (j < count) *array.element(first + j) = items[j];
  }
}
