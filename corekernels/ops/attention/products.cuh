// Tiles of q, k and v in shared memory, and a warp's two products with them. 16-bit types use
// the tensor cores. float32 uses plain multiply-adds, with the results in the same layout.
#include "ptx/mma.cuh"
#include "softmax.cuh"

template <class A>
struct Tiles {
  using T = ITEM(A::q);
  static constexpr int VEC = 16 / sizeof(T);
  static constexpr int PITCH = A::DIM + VEC;  // eight rows in a row start in different banks

  // THREADS threads start to copy ROWS rows, of which row i is at `source(i)`. Rows from `live`
  // on, and columns past the head, become zeros and are not read.
  template <int ROWS, int THREADS, class Source>
  static DEVICE void fetch(const A& a, T* tile, int live, Source source) {
    const int first = threadIdx.x % THREADS / 8, start = threadIdx.x % 8 * VEC;
    UNROLL for (int i = 0; i < ROWS; i += THREADS / 8) {
      const T* from = source(first + i) + start;
      UNROLL for (int c = 0; c < A::DIM; c += 8 * VEC) {
        const int count = A::WHOLE ? VEC : larger(smaller(int(a.q.shape[3]) - start - c, VEC), 0);
        copy_async(tile + (first + i) * PITCH + start + c, from + c,
                   first + i < live ? count * sizeof(T) : 0);
      }
    }
  }

  template <int ROWS>
  static DEVICE void fetch_queries(const Queries<A>& queries, T* tile, int row) {
    fetch<ROWS, A::THREADS>(queries.a, tile, queries.rows - row,
                            [&](int i) { return queries.in(queries.a.q, row + i); });
  }

  template <int THREADS, class Source>
  static DEVICE void fetch_keys(const Queries<A>& queries, T* tile, const Source& array, int head,
                                int key) {
    const T* from = array.at(queries.batch, key, head);
    fetch<A::KEYS, THREADS>(queries.a, tile, queries.length - key,
                            [&](int i) { return from + i * array.stride[1]; });
  }

  // s = q k^T, for M times 16 rows.
  template <int M, int N>
  static DEVICE void score(float (&s)[M][N][4], const T* q, const T* k) {
    const int lane = threadIdx.x % 32;
    UNROLL for (auto& rows : s) UNROLL for (auto& part : rows) UNROLL for (float& x : part) x = 0;
    if constexpr (same<T, float>) {
      static_assert(M == 1, "a warp has 16 rows of float32");
      using P = Pack<float, 4>;
      q += own_row() * PITCH, k += own_column() * PITCH;
      _Pragma("unroll 4") for (int d = 0; d < A::DIM; d += 4) {
        const P left[] = {P::load(q + d), P::load(q + 8 * PITCH + d)};
        UNROLL for (int j = 0; j < 2 * N; ++j) {
          const P right = P::load(k + (j / 2 * 8 + j % 2) * PITCH + d);
          UNROLL for (int i = 0; i < 8; ++i) {
            float& x = s[0][j / 2][i / 4 * 2 + j % 2];
            x = fmaf(left[i / 4][i % 4], right[i % 4], x);
          }
        }
      }
    } else {
      q += lane % 16 * PITCH + lane / 16 * 8;
      k += (lane / 16 * 8 + lane % 8) * PITCH + lane / 8 % 2 * 8;
      UNROLL for (int d = 0; d < A::DIM; d += 16) {
        u32 left[M][4], right[4];
        UNROLL for (int m = 0; m < M; ++m) load_matrices(left[m], q + 16 * m * PITCH + d);
        UNROLL for (int n = 0; n < N; n += 2) {
          load_matrices(right, k + 8 * n * PITCH + d);
          multiply(s, n, left, right);
        }
      }
    }
  }

  // o += weights v
  template <int M, int N>
  static DEVICE void mix(float (&o)[M][A::DIM / 8][4], const float (&weights)[M][N][4],
                         const T* v) {
    const int lane = threadIdx.x % 32;
    if constexpr (same<T, float>) {
      _Pragma("unroll 1") for (int owner = 0; owner < 4; ++owner) {
        UNROLL for (int j = 0; j < 2 * N; ++j) {
          const float* row = v + (j / 2 * 8 + 2 * owner + j % 2) * PITCH + own_column();
          const float w[] = {shuffle(weights[0][j / 2][j % 2], lane / 4 * 4 + owner),
                             shuffle(weights[0][j / 2][2 + j % 2], lane / 4 * 4 + owner)};
          UNROLL for (int n = 0; n < A::DIM / 8; ++n) {
            const auto pair = Pack<float, 2>::load(row + 8 * n);
            UNROLL for (int i = 0; i < 4; ++i) o[0][n][i] = fmaf(w[i / 2], pair[i % 2], o[0][n][i]);
          }
        }
      }
    } else {
      v += lane % 16 * PITCH + lane / 16 * 8;
      UNROLL for (int k = 0; k < N / 2; ++k) {
        u32 left[M][4], right[4];
        UNROLL for (int m = 0; m < M; ++m) as_operand<T>(left[m], weights[m], k);
        UNROLL for (int n = 0; n < A::DIM / 8; n += 2) {
          load_matrices_transposed(right, v + 16 * k * PITCH + 8 * n);
          multiply(o, n, left, right);
        }
      }
    }
  }

 private:
  template <int M, int N>
  static DEVICE void multiply(float (&d)[M][N][4], int n, const u32 (&left)[M][4],
                              const u32 (&right)[4]) {
    UNROLL for (int m = 0; m < M; ++m) {
      mma(T{}, d[m][n], left[m], right[0], right[1]);
      mma(T{}, d[m][n + 1], left[m], right[2], right[3]);
    }
  }
};
