// To and from FP8 (fp8.cuh). The arrays are stacks of matrices, whose last blocks may be partial.
//
// Bytes  Each value and each code once.
#include "fp8.cuh"
#include "reduce.cuh"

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

// The product's blocks, of one matrix: 1 x 128, or with SQUARE 128 x 128. A thread holds 8 x 8
// values, so the same loads serve a FLIPped x, which has a row for each column of the codes. With
// WHOLE, the rows of both arrays are multiples of 8 long.
KERNEL(quantize_tiles) {
  const u32 across = a.scales.shape[1], down = blockIdx.x / across, nth = blockIdx.x % across;
  const i64 top = i64(down) * FP8_BLOCK + threadIdx.x / 16 * 8;
  const i64 left = i64(nth) * FP8_BLOCK + threadIdx.x % 16 * 8;
  const i64 first = A::FLIP ? left : top, column = A::FLIP ? top : left;
  const auto room = [](const auto& array, i64 row, i64 column) -> i64 {
    const bool inside = row < array.shape[0] && column < array.shape[1];
    return !inside ? 0 : A::WHOLE ? 8 : array.shape[1] - column;
  };
  Pack<ITEM(a.x), 8> x[8];
  UNROLL for (int i = 0; i < 8; ++i)
    if (const i64 count = room(a.x, first + i, column)) x[i] = load_some<8>(a.x, a.x.at(first + i, column), count);
    else x[i] = {};
  const auto value = [&](int i, int j) { return A::FLIP ? x[j][i] : x[i][j]; };
  float peaks[8] = {};
  UNROLL for (int i = 0; i < 64; ++i) {
    float& peak = peaks[A::SQUARE ? 0 : i / 8];
    peak = raised_peak(peak, value(i / 8, i % 8));
  }
  float scale = A::SQUARE ? scale_for(Reducer<A::THREADS>()(peaks[0], Max())) : 0.0f;
  if (A::SQUARE && threadIdx.x == 0) *a.scales.at(down, nth) = scale;
  UNROLL for (int i = 0; i < 8; ++i) {
    const bool exists = top + i < a.codes.shape[0];
    if constexpr (!A::SQUARE) {
      scale = scale_for(warp_reduce<16>(peaks[i], Max()));
      if (exists && threadIdx.x % 16 == 0) *a.scales.at(top + i, nth) = scale;
    }
    const auto codes = Codes<8>::of([&](int j) { return value(i, j); }, scale);
    if (const i64 count = room(a.codes, top + i, left)) codes.store(a.codes, a.codes.at(top + i, left), count);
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
