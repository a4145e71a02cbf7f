// Products of up to 16 rows of x with a band of 16 rows from each of MATRICES weight matrices.
//
// Weights go from global memory straight into the registers of a tensor core's A operand, 16 bytes
// a load. That permutes the summed axis, and x is read with the same permutation. The warps of a
// block share the summed axis, and their sums are added in a fixed order, so a row's result does
// not depend on the other rows. float32 uses plain multiply-adds. Weights in FP8 are scaled and
// rounded to x's type on the way.
//
// The launch (ops/linear/skinny.py) gives THREADS, HEIGHT (8 or 16 rows of x), STEPS (loads in
// flight for each row) and WHOLE (rows hold whole vectors).
#include "fp8.cuh"
#include "ptx/mma.cuh"
#include "ptx/stream.cuh"
#include "reduce.cuh"

constexpr int BAND = 16;

// A row in global memory, read in vectors that are zero past its end.
template <class A, class Source, bool ONCE, int VEC>
struct Vectors {
  using T = typename Source::Item;
  using P = Pack<T, VEC>;

  const T* row;
  i64 step;

  DEVICE P at(int column, int cols) const {
    constexpr bool ALIGNED = Source::access == Access::aligned;
    P pack{};
    if (ALIGNED && column + VEC <= cols) {
      if constexpr (ONCE) load_once(pack.word, row + column);
      else pack = P::load(row + column);
    } else if (!(ALIGNED && A::WHOLE) && column < cols) {
      pack = P::gather(row + column * step, step, cols - column);
    }
    return pack;
  }
};

// An FP8 matrix. A block of `height` x 2^`width_bits` shares a scale, and no vector straddles two.
template <class Source, class Scales>
struct CodedMatrix : Source {
  Scales scales;
  u32 height, width_bits;
};

struct CodedVector {
  Codes<16> codes;
  float scale;
};

template <class A, class Matrix>
struct CodedVectors {
  const Matrix* matrix;
  const u8* row;
  const float* scales;

  DEVICE CodedVector at(int column, int cols) const {
    CodedVector vector{};
    if (column >= cols) return vector;
    if (Matrix::access == Access::aligned && (A::WHOLE || column + 16 <= cols))
      load_once(vector.codes.raw.word, row + column);
    else vector.codes = Codes<16>::load(*matrix, row + column * matrix->step(1), cols - column);
    vector.scale = scales[(column >> matrix->width_bits) * matrix->scales.step(1)];
    return vector;
  }
};

template <class A, class W, class Start>
DEVICE auto weight_row(const W& w, Start start, i64 row) {
  const auto* from = start(w) + row * w.stride[W::rank - 2];
  if constexpr (same<typename W::Item, u8>) return CodedVectors<A, W>{&w, from, w.scales.at(u32(row) / w.height)};
  else return Vectors<A, W, true, 16 / sizeof(*from)>{from, w.step(W::rank - 1)};
}

template <class T, int N>
DEVICE Pack<T, N> unpacked(const Pack<T, N>& pack) { return pack; }

template <class T>
DEVICE Pack<T, 16> unpacked(const CodedVector& vector) {
  return vector.codes.scaled<T>([&](int) { return vector.scale; });
}

// VEC is the number of weights in 16 bytes.
template <class A, class T, int MATRICES, int VEC = 16 / sizeof(T)>
struct Skinny {
  static constexpr int WARPS = A::THREADS / 32;
  static constexpr int STEP = 4 * VEC, SPAN = A::STEPS * STEP;  // columns: of a load, of a turn
  using P = Pack<T, VEC>;

  // Multiplies rows x_row(0) to x_row(count - 1) of `x` with the rows from `first` on of each
  // matrix. The first is in the array `w` and a second in `other`, each at `start(array)`.
  template <class X, class RowOf, class W, class Other, class Start>
  DEVICE Skinny(const X& x, RowOf x_row, int count, const W& w, const Other& other, Start start,
                i64 first) {
    const int lane = threadIdx.x % 32, g = lane / 4, cols = w.shape[W::rank - 1];
    const auto band_row = [&](const auto& array, int half) {
      return weight_row<A>(array, start, smaller(first + 8 * half + g, array.shape[W::rank - 2] - 1));
    };
    decltype(band_row(w, 0)) w_rows[2];
    decltype(band_row(other, 0)) other_rows[2];
    UNROLL for (int half = 0; half < 2; ++half)
      w_rows[half] = band_row(w, half), other_rows[half] = band_row(other, half);
    using Raw = decltype(w_rows[0].at(0, 0));
    const auto fetch = [&](Raw (&weights)[A::STEPS][MATRICES][2], int column) {
      UNROLL for (int s = 0; s < A::STEPS; ++s)
        UNROLL for (int half = 0; half < 2; ++half) {
          weights[s][0][half] = w_rows[half].at(column + s * STEP, cols);
          if constexpr (MATRICES > 1)
            weights[s][1][half] = other_rows[half].at(column + s * STEP, cols);
        }
    };
    const auto x_at = [&](int i) {
      return Vectors<A, X, false, VEC>{x_row(smaller(i, count - 1)), x.step(X::rank - 1)};
    };
    if constexpr (same<T, float>) by_multiply_adds<Raw>(fetch, x_at, count, cols);
    else by_tensor_cores<Raw>(fetch, x_at, count, cols);
    __syncthreads();
  }

  // The product of row i of x with row j of matrix m's band.
  DEVICE float operator()(int m, int i, int j) const {
    float total = 0.0f;
    UNROLL for (int warp = 0; warp < WARPS; ++warp) total += part(warp, m, i, j);
    return total;
  }

 private:
  static DEVICE float& part(int warp, int m, int i, int j) {
    return shared_memory<float>()[((warp * MATRICES + m) * A::HEIGHT + i) * BAND + j];
  }

  template <class Raw, class Fetch, class XAt>
  static DEVICE void by_tensor_cores(Fetch fetch, XAt x_at, int count, int cols) {
    constexpr int TILES = A::HEIGHT / 8;
    const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, c = threadIdx.x % 4;
    decltype(x_at(0)) x_rows[TILES];
    UNROLL for (int t = 0; t < TILES; ++t) x_rows[t] = x_at(8 * t + g);
    float sums[MATRICES][TILES][4] = {};
    _Pragma("unroll 1") for (int start = warp * SPAN; start < cols; start += WARPS * SPAN) {
      Raw weights[A::STEPS][MATRICES][2];
      P x[A::STEPS][TILES];
      fetch(weights, start + c * VEC);
      UNROLL for (int s = 0; s < A::STEPS; ++s)
        UNROLL for (int t = 0; t < TILES; ++t)
          x[s][t] = x_rows[t].at(start + c * VEC + s * STEP, 8 * t + g < count ? cols : 0);
      __syncwarp();  // keeps all loads ahead of the first use
      UNROLL for (int s = 0; s < A::STEPS; ++s)
        UNROLL for (int m = 0; m < MATRICES; ++m) {
          const P low = unpacked<T>(weights[s][m][0]), high = unpacked<T>(weights[s][m][1]);
          UNROLL for (int w = 0; w < P::WORDS; w += 2) {
            const u32 operand[4] = {low.word[w], high.word[w], low.word[w + 1], high.word[w + 1]};
            UNROLL for (int t = 0; t < TILES; ++t)
              mma(T{}, sums[m][t], operand, x[s][t].word[w], x[s][t].word[w + 1]);
          }
        }
    }
    UNROLL for (int m = 0; m < MATRICES; ++m)
      UNROLL for (int t = 0; t < TILES; ++t)
        UNROLL for (int e = 0; e < 4; ++e)
          part(warp, m, 8 * t + 2 * c + e % 2, g + e / 2 * 8) = sums[m][t][e];
  }

  template <class Raw, class Fetch, class XAt>
  static DEVICE void by_multiply_adds(Fetch fetch, XAt x_at, int count, int cols) {
    const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, c = threadIdx.x % 4;
    float sums[A::HEIGHT][MATRICES][2] = {};
    _Pragma("unroll 1") for (int start = warp * SPAN; start < cols; start += WARPS * SPAN) {
      Raw weights[A::STEPS][MATRICES][2];
      fetch(weights, start + c * VEC);
      UNROLL for (int i = 0; i < A::HEIGHT; ++i) {
        if (i >= count) break;
        const auto x_row = x_at(i);
        UNROLL for (int s = 0; s < A::STEPS; ++s) {
          const P x = x_row.at(start + c * VEC + s * STEP, cols);
          UNROLL for (int e = 0; e < MATRICES * 2 * VEC; ++e) {
            const int m = e / (2 * VEC), half = e / VEC % 2, k = e % VEC;
            sums[i][m][half] = fmaf(unpacked<T>(weights[s][m][half])[k], x[k], sums[i][m][half]);
          }
        }
      }
    }
    UNROLL for (int i = 0; i < A::HEIGHT; ++i) {
      if (i >= count) break;
      UNROLL for (int e = 0; e < MATRICES * 2; ++e) {
        const float total = warp_reduce<4>(sums[i][e / 2][e % 2]);
        if (c == 0) part(warp, e / 2, i, g + e % 2 * 8) = total;
      }
    }
  }
};
