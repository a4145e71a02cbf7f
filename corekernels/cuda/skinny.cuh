// Products of up to 16 rows of x with a band of 16 rows from each of MATRICES weight matrices.
//
// Weights go from global memory straight into the registers of a tensor core's A operand, 16 bytes
// a load. That permutes the summed axis, and x is read with the same permutation. The warps of a
// block share the summed axis, and their sums are added in a fixed order, so a row's result does
// not depend on the other rows. float32 uses plain multiply-adds.
//
// The launch (ops/linear/skinny.py) gives THREADS, HEIGHT (8 or 16 rows of x), STEPS (loads in
// flight for each row) and WHOLE (rows hold whole vectors).
#include "pack.cuh"
#include "ptx/mma.cuh"
#include "ptx/stream.cuh"
#include "reduce.cuh"

constexpr int BAND = 16;

// A row in global memory, read in vectors that are zero past its end.
template <class A, class Source, bool ONCE>
struct Vectors {
  using T = typename Source::Item;
  static constexpr int VEC = 16 / sizeof(T);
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

template <class A, class T, int MATRICES>
struct Skinny {
  static constexpr int VEC = 16 / sizeof(T), WARPS = A::THREADS / 32;
  static constexpr int STEP = 4 * VEC, SPAN = A::STEPS * STEP;  // columns: of a load, of a turn
  using P = Pack<T, VEC>;

  // Multiplies rows x_row(0) to x_row(count - 1) of `x` with the rows from `first` on of each
  // matrix. The first is in the array `w` and a second in `other`, each at `start(array)`.
  template <class X, class RowOf, class W, class Other, class Start>
  DEVICE Skinny(const X& x, RowOf x_row, int count, const W& w, const Other& other, Start start,
                i64 first) {
    const int lane = threadIdx.x % 32, g = lane / 4, cols = w.shape[W::rank - 1];
    const auto band_row = [&](const auto& array, int half) {
      const i64 row = smaller(first + 8 * half + g, array.shape[W::rank - 2] - 1);
      return start(array) + row * array.stride[W::rank - 2];
    };
    Vectors<A, W, true> w_rows[2];
    Vectors<A, Other, true> other_rows[2];
    UNROLL for (int half = 0; half < 2; ++half) {
      w_rows[half] = {band_row(w, half), w.step(W::rank - 1)};
      other_rows[half] = {band_row(other, half), other.step(W::rank - 1)};
    }
    const auto fetch = [&](P (&weights)[A::STEPS][MATRICES][2], int column) {
      UNROLL for (int s = 0; s < A::STEPS; ++s)
        UNROLL for (int half = 0; half < 2; ++half) {
          weights[s][0][half] = w_rows[half].at(column + s * STEP, cols);
          if constexpr (MATRICES > 1)
            weights[s][1][half] = other_rows[half].at(column + s * STEP, cols);
        }
    };
    const auto x_at = [&](int i) {
      return Vectors<A, X, false>{x_row(smaller(i, count - 1)), x.step(X::rank - 1)};
    };
    if constexpr (same<T, float>) by_multiply_adds(fetch, x_at, count, cols);
    else by_tensor_cores(fetch, x_at, count, cols);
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

  template <class Fetch, class XAt>
  static DEVICE void by_tensor_cores(Fetch fetch, XAt x_at, int count, int cols) {
    constexpr int TILES = A::HEIGHT / 8;
    const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, c = threadIdx.x % 4;
    decltype(x_at(0)) x_rows[TILES];
    UNROLL for (int t = 0; t < TILES; ++t) x_rows[t] = x_at(8 * t + g);
    float sums[MATRICES][TILES][4] = {};
    _Pragma("unroll 1") for (int start = warp * SPAN; start < cols; start += WARPS * SPAN) {
      P weights[A::STEPS][MATRICES][2], x[A::STEPS][TILES];
      fetch(weights, start + c * VEC);
      UNROLL for (int s = 0; s < A::STEPS; ++s)
        UNROLL for (int t = 0; t < TILES; ++t)
          x[s][t] = x_rows[t].at(start + c * VEC + s * STEP, 8 * t + g < count ? cols : 0);
      __syncwarp();  // keeps all loads ahead of the first use
      UNROLL for (int s = 0; s < A::STEPS; ++s)
        UNROLL for (int m = 0; m < MATRICES; ++m)
          UNROLL for (int w = 0; w < 4; w += 2) {
            const u32 *low = weights[s][m][0].word + w, *high = weights[s][m][1].word + w;
            const u32 operand[4] = {low[0], high[0], low[1], high[1]};
            UNROLL for (int t = 0; t < TILES; ++t)
              mma(T{}, sums[m][t], operand, x[s][t].word[w], x[s][t].word[w + 1]);
          }
    }
    UNROLL for (int m = 0; m < MATRICES; ++m)
      UNROLL for (int t = 0; t < TILES; ++t)
        UNROLL for (int e = 0; e < 4; ++e)
          part(warp, m, 8 * t + 2 * c + e % 2, g + e / 2 * 8) = sums[m][t][e];
  }

  template <class Fetch, class XAt>
  static DEVICE void by_multiply_adds(Fetch fetch, XAt x_at, int count, int cols) {
    const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, c = threadIdx.x % 4;
    float sums[A::HEIGHT][MATRICES][2] = {};
    _Pragma("unroll 1") for (int start = warp * SPAN; start < cols; start += WARPS * SPAN) {
      P weights[A::STEPS][MATRICES][2];
      fetch(weights, start + c * VEC);
      UNROLL for (int i = 0; i < A::HEIGHT; ++i) {
        if (i >= count) break;
        const auto x_row = x_at(i);
        UNROLL for (int s = 0; s < A::STEPS; ++s) {
          const P x = x_row.at(start + c * VEC + s * STEP, cols);
          UNROLL for (int e = 0; e < MATRICES * 2 * VEC; ++e) {
            const int m = e / (2 * VEC), half = e / VEC % 2, k = e % VEC;
            sums[i][m][half] = fmaf(weights[s][m][half][k], x[k], sums[i][m][half]);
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
