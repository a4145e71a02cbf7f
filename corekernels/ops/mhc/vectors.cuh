// Loads and stores of N neighbouring columns of an array's row, of which `left` may exist.
#include "pack.cuh"

template <int N, class Source>
DEVICE auto load_vector(const Source& array, const typename Source::Item* row, i64 column,
                        i64 left) {
  using P = Pack<typename Source::Item, N>;
  if constexpr (Source::access == Access::absent) return P{};
  else {
    const i64 step = array.step(Source::rank - 1);
    if (Source::access == Access::aligned && left >= N) return P::load(row + column);
    return P::gather(row + column * step, step, int(smaller<i64>(left, N)));
  }
}

template <int N, class Target>
DEVICE void store_vector(const Target& array, typename Target::Item* row, i64 column, i64 left,
                         const float (&values)[N]) {
  if constexpr (Target::access != Access::absent) {
    const auto pack = Pack<typename Target::Item, N>::of(values);
    const i64 step = array.step(Target::rank - 1);
    if (Target::access == Access::aligned && left >= N) pack.store(row + column);
    else pack.scatter(row + column * step, step, 0, int(smaller<i64>(left, N)));
  }
}

// What `left` is at `column` of `cols`. With WHOLE, the compiler sees that it is 0 or N.
template <int N, bool WHOLE>
DEVICE i64 columns_left(i64 column, i64 cols) {
  return WHOLE ? (column < cols ? N : 0) : larger<i64>(cols - column, 0);
}
