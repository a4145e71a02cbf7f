// Casts to the product's blocks (fp8.cuh): 1 x 128, or with SQUARE 128 x 128. A block of 256 threads
// takes a tile of 128 x 128, and each thread 8 x 8 of it. The product sums along rows of codes, so
// a matrix that is summed along its columns is cast FLIPped.
//
// The arrays are matrices, or stacks of them. With A::WHOLE, the rows are multiples of 8 long.
#include "fp8.cuh"
#include "reduce.cuh"

template <class A>
struct Patches {
  u32 matrix, down, across;
  Reducer<A::THREADS> reduce;

  struct Cast { Codes<8> rows[8]; float scale; };
  template <class T>
  using Patch = Pack<T, 8>[8];

  DEVICE Patches(const A& a)
      : matrix(blockIdx.x / u32(a.across) / u32(a.down)), down(blockIdx.x / u32(a.across) % u32(a.down)),
        across(blockIdx.x % u32(a.across)) {}

  template <class Matrix>
  DEVICE auto* at(const Matrix& x, i64 row, i64 column) const {
    if constexpr (Matrix::rank == 3) return x.at(matrix, row, column);
    else return x.at(row, column);
  }

  static DEVICE i64 top(u32 tile) { return i64(tile) * FP8_BLOCK + threadIdx.x / 16 * 8; }
  static DEVICE i64 left(u32 tile) { return i64(tile) * FP8_BLOCK + threadIdx.x % 16 * 8; }

  template <class Matrix>
  static DEVICE i64 room(const Matrix& x, i64 row, i64 column) {
    const i64 left = x.shape[Matrix::rank - 1] - column;
    return row >= x.shape[Matrix::rank - 2] || left <= 0 ? 0 : A::WHOLE ? 8 : left;
  }

  // This thread's i-th row, with zeros outside the matrix.
  template <class Matrix>
  DEVICE Pack<typename Matrix::Item, 8> load(const Matrix& x, int i) const {
    const i64 row = top(down) + i, count = room(x, row, left(across));
    if (!count) return {};
    return load_some<8>(x, at(x, row, left(across)), count);
  }

  template <class Matrix, class T>
  DEVICE void store(const Matrix& y, int i, const Pack<T, 8>& pack) const {
    if (const i64 row = top(down) + i, count = room(y, row, left(across)); count)
      store_some(y, at(y, row, left(across)), count, pack);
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
  DEVICE Cast cast(const Patch<T>& x, const Target& codes, const Scales& scales) {
    const u32 band = FLIP ? across : down, nth = FLIP ? down : across, lane = threadIdx.x % 32;
    const auto value = [&](int i, int j) { return FLIP ? x[j][i] : x[i][j]; };
    // Peaks are found two at a time, and again one by one if that meets a value that is not finite.
    constexpr bool PAIRS = sizeof(T) == 2;
    float peaks[8] = {};
    u32 bits[8] = {}, all = 0;
    if constexpr (PAIRS) {
      UNROLL for (int i = 0; i < 32; ++i) {
        u32& own = bits[FLIP || SQUARE ? i % 4 : i / 4];
        own = larger_magnitudes(T{}, own, x[i / 4].word[i % 4]);
      }
      UNROLL for (int i = 0; i < 8; ++i) {
        const Pack<T, 2> pair{{bits[FLIP || SQUARE ? i / 2 : i]}};
        const float peak = FLIP || SQUARE ? fabsf(pair[i % 2]) : fmaxf(fabsf(pair[0]), fabsf(pair[1]));
        peaks[SQUARE ? 0 : i] = fmaxf(peaks[SQUARE ? 0 : i], peak), all = larger(all, __float_as_uint(peak));
      }
    }
    if (!PAIRS || all >= 0x7f800000) {
      UNROLL for (float& peak : peaks) peak = 0.0f;
      UNROLL for (int i = 0; i < 64; ++i) {
        float& peak = peaks[SQUARE ? 0 : i / 8];
        peak = raised_peak(peak, value(i / 8, i % 8));
      }
    }
    const float scale = scale_for(SQUARE ? reduce(peaks[0], Max()) : of_own_row(peaks)), inverse = 1.0f / scale;
    const i64 row = SQUARE ? band : top(band) + lane % 16 / 2;
    if (SQUARE ? threadIdx.x == 0 : lane % 2 == 0 && room(codes, row, 0)) *at(scales, row, nth) = scale;
    Cast made{{}, scale};
    UNROLL for (int i = 0; i < 8; ++i) {
      const auto of_row = [&](float own) { return SQUARE ? own : shuffle(own, lane / 16 * 16 + 2 * i); };
      made.rows[i] = Codes<8>::of([&](int j) { return value(i, j); }, of_row(scale), of_row(inverse));
      put(codes, top(band) + i, left(nth), made.rows[i]);
    }
    return made;
  }

  template <class Target>
  DEVICE void put(const Target& codes, i64 row, i64 column, const Codes<8>& own) const {
    if (const i64 count = room(codes, row, column)) own.store(codes, at(codes, row, column), count);
  }

  // A SQUARE has the same codes when flipped.
  template <class Target, class Scales>
  DEVICE void flip(const Cast& made, const Target& codes, const Scales& scales) const {
    UNROLL for (int j = 0; j < 8; ++j) {
      const auto four = [&](int first) {
        const auto two = [&](int i) {
          return __byte_perm(made.rows[i].raw.word[j / 4], made.rows[i + 1].raw.word[j / 4], j % 4 < 2 ? 0x5140 : 0x7362);
        };
        return __byte_perm(two(first), two(first + 2), j % 2 ? 0x7632 : 0x5410);
      };
      *reinterpret_cast<Words<2>*>(staged<u8>(0, j)) = {{four(0), four(4)}};
    }
    __syncthreads();
    if (threadIdx.x == 0) *at(scales, across, down) = made.scale;
    UNROLL for (int i = 0; i < 8; ++i)
      put(codes, top(across) + i, left(down), {*reinterpret_cast<const Words<2>*>(staged<u8, true>(0, i))});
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
