// The two products that a warp makes in any kind of attention. 16-bit types use the tensor cores.
// float32 uses plain multiply-adds, with the results in the same layout (ptx/mma.cuh).
//
// A tile in shared memory has `Item`, `COLUMNS` and `FLOAT_UNROLL`, which trades registers for speed
// in float32. `place(row, column)` is a thread's own offset, and `further(place, rows, columns)` the
// address at a distance from it that is known when compiled.
#include "pack.cuh"
#include "ptx/mma.cuh"
#include "reduce.cuh"

// The upper of the two rows that this thread holds of a warp's 16. The other is 8 further.
DEVICE int own_row() { return threadIdx.x % 32 / 4; }
DEVICE int own_column() { return threadIdx.x % 4 * 2; }

// Columns 16 k... of the weights, rounded, as the left operand of a tensor-core product.
template <class T, int N>
DEVICE void as_operand(u32 (&p)[4], const float (&s)[N][4], int k) {
  UNROLL for (int i = 0; i < 4; ++i)
    p[i] = round_pair(T{}, s[2 * k + i / 2][i % 2 * 2], s[2 * k + i / 2][i % 2 * 2 + 1]);
}

template <class T, int M, int N>
DEVICE void multiply(float (&d)[M][N][4], int n, const u32 (&left)[M][4], const u32 (&right)[4]) {
  UNROLL for (int m = 0; m < M; ++m) {
    mma(T{}, d[m][n], left[m], right[0], right[1]);
    mma(T{}, d[m][n + 1], left[m], right[2], right[3]);
  }
}

// s = q k^T, for M times 16 rows of q from `row` on, and 8 N rows of k.
template <int M, int N, class Q, class K>
DEVICE void score(float (&s)[M][N][4], Q& q, int row, K& k) {
  using T = typename K::Item;
  constexpr int DIM = K::COLUMNS;
  const int lane = threadIdx.x % 32;
  UNROLL for (auto& rows : s) UNROLL for (auto& part : rows) UNROLL for (float& x : part) x = 0;
  if constexpr (same<T, float>) {
    static_assert(M == 1, "a warp has 16 rows of float32");
    using P = Pack<float, 4>;
    const int in_q = q.place(row + own_row(), 0);
    const int in_k[] = {k.place(own_column(), 0), k.place(own_column() + 1, 0)};
    _Pragma("unroll (K::FLOAT_UNROLL)") for (int d = 0; d < DIM; d += 4) {
      const P left[] = {P::load(q.further(in_q, 0, d)), P::load(q.further(in_q, 8, d))};
      UNROLL for (int j = 0; j < 2 * N; ++j) {
        const P right = P::load(k.further(in_k[j % 2], j / 2 * 8, d));
        UNROLL for (int i = 0; i < 8; ++i) {
          float& x = s[0][j / 2][i / 4 * 2 + j % 2];
          x = fmaf(left[i / 4][i % 4], right[i % 4], x);
        }
      }
    }
  } else {
    const int in_q = q.place(row + lane % 16, lane / 16 * 8);
    const int in_k = k.place(lane / 16 * 8 + lane % 8, lane / 8 % 2 * 8);
    UNROLL for (int d = 0; d < DIM; d += 16) {
      u32 left[M][4], right[4];
      UNROLL for (int m = 0; m < M; ++m) load_matrices(left[m], q.further(in_q, 16 * m, d));
      UNROLL for (int n = 0; n < N; n += 2) {
        load_matrices(right, k.further(in_k, 8 * n, d));
        multiply<T>(s, n, left, right);
      }
    }
  }
}

// o += weights v
template <int M, int N, class V>
DEVICE void mix(float (&o)[M][V::COLUMNS / 8][4], const float (&weights)[M][N][4], V& v) {
  using T = typename V::Item;
  constexpr int DIM = V::COLUMNS;
  const int lane = threadIdx.x % 32;
  if constexpr (same<T, float>) {
    _Pragma("unroll 1") for (int owner = 0; owner < 4; ++owner) {
      UNROLL for (int j = 0; j < 2 * N; ++j) {
        const int in_v = v.place(2 * owner + j % 2, own_column());
        const float w[] = {shuffle(weights[0][j / 2][j % 2], lane / 4 * 4 + owner),
                           shuffle(weights[0][j / 2][2 + j % 2], lane / 4 * 4 + owner)};
        UNROLL for (int n = 0; n < DIM / 8; ++n) {
          const auto pair = Pack<float, 2>::load(v.further(in_v, j / 2 * 8, 8 * n));
          UNROLL for (int i = 0; i < 4; ++i) o[0][n][i] = fmaf(w[i / 2], pair[i % 2], o[0][n][i]);
        }
      }
    }
  } else {
    const int in_v = v.place(lane % 16, lane / 16 * 8);
    UNROLL for (int k = 0; k < N / 2; ++k) {
      u32 left[M][4], right[4];
      UNROLL for (int m = 0; m < M; ++m) as_operand<T>(left[m], weights[m], k);
      UNROLL for (int n = 0; n < DIM / 8; n += 2) {
        load_matrices_transposed(right, v.further(in_v, 16 * k, 8 * n));
        multiply<T>(o, n, left, right);
      }
    }
  }
}
