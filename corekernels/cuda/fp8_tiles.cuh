// Casts to the product's blocks (fp8.cuh): 1 x 128, or with SQUARE 128 x 128. A block of 256 threads
// takes a tile of 128 x 128, and each thread 8 x 8 of it. The product sums along rows of codes, so
// a matrix that is summed along its columns is cast FLIPped.
//
// With A::DOUBLE the blocks are 1 x 256 or 256 x 256, and each of their parts gets a copy of the
// scale. A cluster then takes 2 x 2 tiles. With A::POWERS the scales are powers of two.
//
// The arrays are matrices, or stacks of them. With A::WHOLE, the rows are multiples of 8 long.
#include "fp8.cuh"
#include "reduce.cuh"

// Up to 8 rows of 8 values. What their addresses share is found once.
template <class Matrix, bool WHOLE>
struct OwnRows {
  using Item = typename Matrix::Item;

  const Matrix& x;
  decltype(Matrix::data) first;
  u32 rows, columns;

  DEVICE OwnRows(const Matrix& x, decltype(Matrix::data) start, i64 down, i64 across)
      : x(x), first(start), rows(down > 0 && across > 0 ? smaller<i64>(down, 8) : 0),
        columns(WHOLE ? 8 : smaller<i64>(across, 8)) {
    forget(first), forget(rows);
  }

  DEVICE auto* row(int i) const { return first + i * x.stride[Matrix::rank - 2]; }

  // Zeros lie outside the matrix.
  DEVICE auto load(int i) const { return i < rows ? load_some<8>(x, row(i), columns) : Pack<Item, 8>{}; }

  template <class Values>
  DEVICE void store(int i, const Values& values) const {
    if (i >= rows) return;
    if constexpr (same<Item, u8>) values.store(x, row(i), columns);
    else store_some(x, row(i), columns, values);
  }
};

template <class A>
struct Patches {
  static constexpr int PARTS = 1 + A::DOUBLE, HEADER = 4096;

  // Each exchange within the cluster has its own. They follow the reducer's bytes.
  struct Inbox { Mailbox box; u32 words[FP8_BLOCK]; };
  static constexpr int EXCHANGES = 5;
  static_assert(Reducer<A::THREADS>::BYTES + EXCHANGES * sizeof(Inbox) <= HEADER);
  static DEVICE Inbox& inbox(int i) { return reinterpret_cast<Inbox*>(shared_memory<u8>() + Reducer<A::THREADS>::BYTES)[i]; }

  const u32 rank = blockIdx.x % (PARTS * PARTS);
  u32 matrix, down, across, exchanges = 0;
  bool exists;
  Reducer<A::THREADS> reduce;

  struct Cast { Codes<8> rows[8]; float scale; };
  template <class T>
  using Patch = Pack<T, 8>[8];

  DEVICE Patches(const A& a) {
    const u32 number = blockIdx.x / (PARTS * PARTS);
    const u32 height = u32(a.down + PARTS - 1) / PARTS, width = u32(a.across + PARTS - 1) / PARTS;
    matrix = number / width / height;
    down = number / width % height * PARTS + rank / PARTS, across = number % width * PARTS + rank % PARTS;
    exists = !A::DOUBLE || (down < a.down && across < a.across);
    if constexpr (A::DOUBLE) Mailbox::open(inbox(0).box, inbox(1).box, inbox(2).box, inbox(3).box, inbox(4).box);
  }

  // A thread that `sends` puts a word into a slot of the block `to`. Gives the `count` sent to this one.
  DEVICE const u32* exchange(bool sends, u32 word, int to, int slot, int count) {
    if (exchanges == 0) cluster_wait();
    Inbox& own = inbox(exchanges++);
    if (sends) own.box.send_word(word, own.words + slot, to);
    own.box.receive(4 * count, 0);
    return own.words;
  }

  // Over all threads of the cluster, or of the block.
  DEVICE u32 largest(u32 word) {
    if constexpr (A::DOUBLE) {
      const u32 lane = threadIdx.x % 32;
      return warp_max(exchange(lane < 4, warp_max(word), lane, 8 * rank + threadIdx.x / 32, 32)[lane]);
    } else return reduce(word, larger<u32>);
  }

  template <bool FLIP, bool SQUARE>
  DEVICE float joint_peak(float own) {
    if constexpr (SQUARE) return __uint_as_float(largest(__float_as_uint(own)));
    else if constexpr (A::DOUBLE) {
      const u32 row = threadIdx.x / 2;
      return fmaxf(own, __uint_as_float(exchange(threadIdx.x % 2, __float_as_uint(own), rank ^ (1 + FLIP), row, FP8_BLOCK)[row]));
    } else return own;
  }

  template <class Matrix>
  DEVICE auto* at(const Matrix& x, i64 row, i64 column) const {
    if constexpr (Matrix::rank == 3) return x.at(matrix, row, column);
    else return x.at(row, column);
  }

  static DEVICE i64 top(u32 tile) { return i64(tile) * FP8_BLOCK + threadIdx.x / 16 * 8; }
  static DEVICE i64 left(u32 tile) { return i64(tile) * FP8_BLOCK + threadIdx.x % 16 * 8; }

  // This thread's 8 x 8 of a matrix, or with FLIP of its transpose.
  template <bool FLIP = false, class Matrix>
  DEVICE OwnRows<Matrix, A::WHOLE> in(const Matrix& x) const {
    const i64 row = top(FLIP ? across : down), column = left(FLIP ? down : across);
    return {x, at(x, row, column), x.shape[Matrix::rank - 2] - row, x.shape[Matrix::rank - 1] - column};
  }

  // Tiles in shared memory follow the HEADER. Both ways of reading one meet all banks.
  template <class T, bool FLIP = false>
  static DEVICE T* staged(int tile, int i) {
    const int band = FLIP ? threadIdx.x % 16 : threadIdx.x / 16, piece = FLIP ? threadIdx.x / 16 : threadIdx.x % 16;
    T* const tiles = reinterpret_cast<T*>(shared_memory<u8>() + HEADER);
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
  DEVICE Cast cast(Patch<T>& x, const Target& codes, const Scales& scales) {
    const u32 band = FLIP ? across : down, nth = FLIP ? down : across, lane = threadIdx.x % 32;
    const auto value = [&](int i, int j) { return FLIP ? x[j][i] : x[i][j]; };
    // Peaks are found two at a time, and again one by one if that meets a value that is not finite.
    constexpr bool PAIRS = sizeof(T) == 2;
    float peaks[8] = {};
    u32 bits[8] = {}, all = 0;
    if constexpr (PAIRS) {
      UNROLL for (int i = 0; i < 32; ++i) {
        u32& own = bits[SQUARE ? 0 : FLIP ? i % 4 : i / 4];
        own = larger_magnitudes(T{}, own, x[i / 4].word[i % 4]);
      }
      UNROLL for (int i = 0; i < (SQUARE ? 1 : 8); ++i) {
        constexpr bool APART = FLIP && !SQUARE;  // whether a word's halves are of different rows
        const Pack<T, 2> pair{{bits[APART ? i / 2 : i]}};
        const auto half = [&](int j) { return __float_as_uint(pair[j]) & 0x7fffffff; };
        const u32 peak = APART ? half(i % 2) : larger(half(0), half(1));
        peaks[i] = __uint_as_float(peak), all = larger(all, peak);
      }
    }
    if (!PAIRS || all >= 0x7f800000) {
      UNROLL for (float& peak : peaks) peak = 0.0f;
      UNROLL for (int i = 0; i < 64; ++i) {
        float& peak = peaks[SQUARE ? 0 : i / 8];
        peak = raised_peak(peak, value(i / 8, i % 8));
      }
      if constexpr (A::POWERS) UNROLL for (auto& pack : x) {
        float values[8];
        UNROLL for (int j = 0; j < 8; ++j) values[j] = finite_or_nan(pack[j]);
        pack = pack.of(values);
      }
    }
    const float peak = joint_peak<FLIP, SQUARE>(SQUARE ? peaks[0] : of_own_row(peaks));
    const float scale = A::POWERS ? power_for(peak) : scale_for(peak);
    const float inverse = A::POWERS ? inverse_of_power(scale) : 1.0f / scale;
    const i64 row = SQUARE ? band : top(band) + lane % 16 / 2;
    if (exists && (SQUARE ? threadIdx.x == 0 : lane % 2 == 0 && row < codes.shape[Target::rank - 2])) *at(scales, row, nth) = scale;
    Cast made{{}, scale};
    const auto to = in<FLIP>(codes);
    UNROLL for (int i = 0; i < 8; ++i) {
      const auto of_row = [&](float own) { return SQUARE ? own : shuffle(own, lane / 16 * 16 + 2 * i); };
      const float factor = of_row(inverse);
      if constexpr (A::POWERS) made.rows[i] = Codes<8>::of([&](int j) { return value(i, j) * factor; });
      else made.rows[i] = Codes<8>::of([&](int j) { return value(i, j); }, of_row(scale), factor);
      to.store(i, made.rows[i]);
    }
    return made;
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
    if (exists && threadIdx.x == 0) *at(scales, across, down) = made.scale;
    const auto to = in<true>(codes);
    UNROLL for (int i = 0; i < 8; ++i)
      to.store(i, Codes<8>{*reinterpret_cast<const Words<2>*>(staged<u8, true>(0, i))});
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
