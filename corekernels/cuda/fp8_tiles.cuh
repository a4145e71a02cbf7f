// Casts to the product's blocks (fp8.cuh): 1 x 128, or with SQUARE 128 x 128. A block of 256 threads
// takes a tile of 128 x 128, and each thread 8 x 8 of it. The product sums along rows of codes, so
// a matrix that is summed along its columns is cast FLIPped.
//
// With A::WHOLE, the rows of all arrays are multiples of 8 long.
#include "fp8.cuh"
#include "reduce.cuh"

template <class A>
struct Patches {
  u32 down, across;
  Reducer<A::THREADS> reduce;

  template <class T>
  using Patch = Pack<T, 8>[8];

  DEVICE Patches(const A& a) : down(blockIdx.x / u32(a.across)), across(blockIdx.x % u32(a.across)) {}

  static DEVICE i64 top(u32 tile) { return i64(tile) * FP8_BLOCK + threadIdx.x / 16 * 8; }
  static DEVICE i64 left(u32 tile) { return i64(tile) * FP8_BLOCK + threadIdx.x % 16 * 8; }

  template <class Matrix>
  static DEVICE i64 room(const Matrix& x, i64 row, i64 column) {
    return row >= x.shape[0] || column >= x.shape[1] ? 0 : A::WHOLE ? 8 : x.shape[1] - column;
  }

  // This thread's i-th row, with zeros outside the matrix.
  template <class Matrix>
  DEVICE Pack<typename Matrix::Item, 8> load(const Matrix& x, int i) const {
    const i64 row = top(down) + i, count = room(x, row, left(across));
    if (!count) return {};
    return load_some<8>(x, x.at(row, left(across)), count);
  }

  template <class Matrix, class T>
  DEVICE void store(const Matrix& y, int i, const Pack<T, 8>& pack) const {
    if (const i64 row = top(down) + i, count = room(y, row, left(across)); count)
      store_some(y, y.at(row, left(across)), count, pack);
  }

  // Tiles in shared memory follow the reducer's bytes. Both ways of reading one meet all banks.
  template <class T, bool FLIP = false>
  static DEVICE T* staged(int tile, int i) {
    const int band = FLIP ? threadIdx.x % 16 : threadIdx.x / 16, piece = FLIP ? threadIdx.x / 16 : threadIdx.x % 16;
    T* const tiles = reinterpret_cast<T*>(shared_memory<u8>() + Reducer<A::THREADS>::BYTES);
    return tiles + (tile * FP8_BLOCK + 8 * band + i) * FP8_BLOCK + 8 * (piece ^ band % 8);
  }

  // FLIPped, it needs a barrier after the staging.
  template <class T, bool FLIP, bool SQUARE, class Target, class Scales>
  DEVICE void cast_staged(int tile, const Target& codes, const Scales& scales) {
    Patch<T> x;
    UNROLL for (int i = 0; i < 8; ++i) x[i] = Pack<T, 8>::load(staged<T, FLIP>(tile, i));
    cast<FLIP, SQUARE>(x, codes, scales);
  }

  template <bool FLIP, bool SQUARE, class T, class Target, class Scales>
  DEVICE void cast(const Patch<T>& x, const Target& codes, const Scales& scales) {
    const u32 band = FLIP ? across : down, nth = FLIP ? down : across, lane = threadIdx.x % 32;
    const auto value = [&](int i, int j) { return FLIP ? x[j][i] : x[i][j]; };
    float peaks[8] = {};
    UNROLL for (int i = 0; i < 64; ++i) {
      float& peak = peaks[SQUARE ? 0 : i / 8];
      peak = raised_peak(peak, value(i / 8, i % 8));
    }
    const float scale = scale_for(SQUARE ? reduce(peaks[0], Max()) : of_own_row(peaks)), inverse = 1.0f / scale;
    const i64 row = SQUARE ? band : top(band) + lane % 16 / 2;
    if (SQUARE ? threadIdx.x == 0 : lane % 2 == 0 && row < codes.shape[0]) *scales.at(row, nth) = scale;
    UNROLL for (int i = 0; i < 8; ++i) {
      const auto of_row = [&](float own) { return SQUARE ? own : shuffle(own, lane / 16 * 16 + 2 * i); };
      const auto made = Codes<8>::of([&](int j) { return value(i, j); }, of_row(scale), of_row(inverse));
      if (const i64 count = room(codes, top(band) + i, left(nth)))
        made.store(codes, codes.at(top(band) + i, left(nth)), count);
    }
  }

  // Of the 16 lanes that share 8 rows, the pair 2 i and 2 i + 1 gets the peak of row i.
  static DEVICE float of_own_row(float (&peaks)[8]) {
    UNROLL for (int half = 4; half > 0; half /= 2) {
      const bool upper = threadIdx.x & 2 * half;
      UNROLL for (int i = 0; i < half; ++i) {
        const float kept = upper ? peaks[i + half] : peaks[i], given = upper ? peaks[i] : peaks[i + half];
        peaks[i] = fmaxf(kept, shuffle_xor(given, 2 * half));
      }
    }
    return warp_reduce<2>(peaks[0], Max());
  }
};
