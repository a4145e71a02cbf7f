// What both directions do to a warp's 16 rows in the tensor cores' layout (ptx/mma.cuh): products
// become scores, and results are written.
#include "warp_products.cuh"

// A product's score before the mask, in powers of two.
template <class A>
DEVICE float score_of(const A& a, float product) {
  const float x = product * a.scale;
  if constexpr (!A::CAPPED) return x;
  else if constexpr (same<ITEM(a.q), float>) return tanhf(x) * a.cap;
  else return fmaf(fast_reciprocal(fast_exp2(x * (2 * LOG2_E)) + 1.0f), -2.0f * a.cap, a.cap);
}

DEVICE float masked(float score, u8 visible) { return visible ? score : -infinity(); }
template <class T>
DEVICE float masked(float score, T bias) { return fmaf(to_float(bias), LOG2_E, score); }

// The column of a sequence's first key. A mask that is narrower than the keys covers its last ones.
template <class A, class Sequence>
DEVICE int mask_origin(const A& a, const Sequence& span) {
  const int width = int(a.mask.shape[3]);
  return width == a.keys ? span.first_key : width - span.length;
}

// Writes `dim` columns of value(x) for this thread's row r. The four lanes of a row trade 16-bit
// pairs, so that each can store 16 bytes.
template <bool VECTORS, class Target, class T, int N, class Value>
DEVICE void store_row(const Target& out, T* to, int dim, const float (&o)[N][4], int r,
                      Value value) {
  constexpr int TILES = sizeof(T) == 2 ? 4 : 1;
  const int lane = threadIdx.x % 4;
  UNROLL for (int n = 0; n < N; n += TILES) {
    float values[2 * TILES];
    UNROLL for (int j = 0; j < 2 * TILES; ++j) values[j] = value(o[n + j / 2][2 * r + j % 2]);
    auto pack = Pack<T, 2 * TILES>::of(values);
    if constexpr (TILES == 4) transpose_in_fours(pack.word);
    const int column = 8 * n + 2 * TILES * lane;
    if constexpr (VECTORS) {
      if (column < dim) pack.store(to + column);
    } else {
      pack.scatter(to + column * out.step(3), out.step(3), 0, dim - column);
    }
  }
}
