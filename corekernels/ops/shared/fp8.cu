// To and from FP8 (fp8.cuh). The arrays are stacks of matrices, whose last blocks may be partial.
//
// Bytes  Each value and each code once.
#include "fp8_tiles.cuh"
#include "splitmix.cuh"

// Any blocks. LANES threads share one, and read it a second time from the cache. They take WIDTH
// columns at a time: 8, or 1 if a block does not start on a multiple of 8.
KERNEL(quantize_blocks) {
  constexpr int RANK = decltype(a.x)::rank, WIDTH = A::WIDTH;
  const i64 block = i64(blockIdx.x) * (A::THREADS / A::LANES) + threadIdx.x / A::LANES;
  const i64 down = a.scales.shape[a.scales.rank - 2], across = a.scales.shape[a.scales.rank - 1];
  const i64 matrix = block / (down * across);
  const i64 top = block / across % down * a.height, left = block % across * a.width;
  const i64 columns = smaller(a.width, a.x.shape[RANK - 1] - left), vectors = (columns + WIDTH - 1) / WIDTH;
  const i64 count = block < a.blocks ? smaller(a.height, a.x.shape[RANK - 2] - top) * vectors : 0;
  const auto each = [&](auto visit) {
    for (i64 at = threadIdx.x % A::LANES; at < count; at += A::LANES) {
      const i64 row = a.height > 1 ? at / vectors : 0, column = (at - row * vectors) * WIDTH;
      const auto place = [&](const auto& array) {
        const int last = array.rank - 1;
        return matrix_of(array, matrix) + (top + row) * array.stride[last - 1] +
               (left + column) * array.step(last);
      };
      const i64 some = smaller<i64>(columns - column, WIDTH);
      visit(load_some<8>(a.x, place(a.x), some), place(a.codes), some);
    }
  };
  float peak = 0.0f;
  each([&](auto x, u8*, i64) { UNROLL for (int j = 0; j < WIDTH; ++j) peak = raised_peak(peak, x[j]); });
  const float scale = scale_for(Reducer<A::THREADS, A::LANES>()(peak, Max()));
  each([&](auto x, u8* to, i64 some) {
    Codes<8>::of([&](int j) { return x[j]; }, scale).store(a.codes, to, some);
  });
  if (block < a.blocks && threadIdx.x % A::LANES == 0) *a.scales.element(block) = scale;
}

// A tile's hash, which is never 0. Any change to one word changes it.
template <class A, class T>
DEVICE u64 hash_of(Patches<A>& own, const Pack<T, 8> (&x)[8]) {
  constexpr int WORDS = Pack<T, 8>::WORDS;
  u64 sum = threadIdx.x * GOLDEN;
  UNROLL for (int i = 0; i < 8 * WORDS; ++i)
    sum += u64(x[i / WORDS].word[i % WORDS]) * (u32(scrambled(i + 1)) | 1);
  return larger(own.reduce(scrambled(sum)), u64(1));
}

// The product's blocks of a matrix, of its transpose, or of both. With `hashes` they hold an earlier
// cast, and a block is written only if its values have changed since.
KERNEL(quantize_tiles) {
  using T = ITEM(a.x);
  Patches<A> own(a);
  Pack<T, 8> x[8];
  const auto from = own.in(a.x);
  UNROLL for (int i = 0; i < 8; ++i) x[i] = from.load(i);
  if constexpr (PRESENT(a.hashes)) {
    auto* const kept = a.hashes.at((own.matrix * a.down + own.down) * a.across + own.across);
    const u64 earlier = own.exists ? *kept : 0, hash = hash_of(own, x);
    if (!own.largest(own.exists && hash != earlier)) return;
    if (own.exists && threadIdx.x == 0) *kept = hash;
  }
  if constexpr (A::SQUARE && PRESENT(a.codes) && PRESENT(a.flipped_codes)) {
    own.flip(own.template cast<false, true>(x, a.codes, a.scales), a.flipped_codes, a.flipped_scales);
  } else {
    if constexpr (PRESENT(a.flipped_codes))
      UNROLL for (int i = 0; i < 8; ++i) x[i].store(own.template staged<T>(0, i));
    if constexpr (PRESENT(a.codes)) own.template cast<false, A::SQUARE>(x, a.codes, a.scales);
    if constexpr (PRESENT(a.flipped_codes)) {
      __syncthreads();
      own.template cast_staged<T, true, A::SQUARE>(0, a.flipped_codes, a.flipped_scales);
    }
  }
}

// A thread takes 8 columns, which with SHARED lie in one block.
KERNEL(dequantize_blocks) {
  constexpr int RANK = decltype(a.y)::rank;
  const i64 at = i64(blockIdx.x) * A::THREADS + threadIdx.x, rows = a.y.shape[RANK - 2];
  const i64 row = at / a.vectors, column = (at - row * a.vectors) * 8;
  if (row >= a.rows) return;
  const i64 count = a.y.shape[RANK - 1] - column;
  const float* const scales = matrix_of(a.scales, row / rows) + row % rows / a.height * a.scales.stride[a.scales.rank - 2];
  const auto scale = [&](int j) {
    return scales[(column + (A::SHARED || j >= count ? 0 : j)) / a.width * a.scales.step(a.scales.rank - 1)];
  };
  const auto codes = Codes<8>::load(a.codes, a.codes.row(row) + column * a.codes.step(a.codes.rank - 1), count);
  store_some(a.y, a.y.row(row) + column * a.y.step(RANK - 1), count, codes.template scaled<ITEM(a.y)>(scale));
}
