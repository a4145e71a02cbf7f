// Tiles of q, k and v in shared memory, and a warp's two products with them. 16-bit types use
// the tensor cores. float32 uses plain multiply-adds, with the results in the same layout.
#include "ptx/mma.cuh"
#include "softmax.cuh"

template <class A>
struct Tiles {
  using T = ITEM(A::q);
  static constexpr int VEC = 16 / sizeof(T);
  static constexpr int WIDTH = 8 * VEC;

  // A tile is cut into panels of 128-byte rows, where piece i of row r lies at place i ^ r % 8, so
  // that eight rows of a column are in different banks. This is a place in the first panel...
  static DEVICE int place(int row, int column) { return row * WIDTH + (column ^ row % 8 * VEC); }

  // ...and this is further on by a multiple of 8 rows, and by columns that share no bit with its.
  template <int ROWS, class Item>
  static DEVICE Item* further(Item* tile, int place, int rows, int columns) {
    Item* const first_panel = tile + u32(place ^ columns % WIDTH);
    return first_panel + (columns / WIDTH * ROWS + rows) * WIDTH;
  }

  // THREADS threads start to copy ROWS rows, of which row i is at `source(i)`. Rows from `live`
  // on, and columns past the head, become zeros and are not read.
  template <int ROWS, int THREADS, class Source>
  static DEVICE void fetch(const A& a, T* tile, int live, Source source) {
    const int first = threadIdx.x % THREADS / 8, start = threadIdx.x % 8 * VEC;
    UNROLL for (int i = 0; i < ROWS; i += THREADS / 8) {
      const T* from = source(first + i) + start;
      UNROLL for (int c = 0; c < A::DIM; c += WIDTH) {
        const int count = A::WHOLE ? VEC : larger(smaller(int(a.q.shape[3]) - start - c, VEC), 0);
        T* const to = further<ROWS>(tile, place(first + i % 8, start), i / 8 * 8, c);
        copy_async(to, from + c, first + i < live ? count * sizeof(T) : 0);
      }
    }
  }

  static DEVICE void fetch_queries(const Queries<A>& queries, T* tile, int row) {
    fetch<A::ROWS, A::THREADS>(queries.a, tile, queries.rows - row,
                               [&](int i) { return queries.in(queries.a.q, row + i); });
  }

  template <int THREADS, class Source>
  static DEVICE void fetch_keys(const Queries<A>& queries, T* tile, const Source& array, int head,
                                int key) {
    const T* from = array.at(queries.batch, key, head);
    fetch<A::KEYS, THREADS>(queries.a, tile, queries.length - key,
                            [&](int i) { return from + i * array.stride[1]; });
  }

  // s = q k^T, for M times 16 rows of the tile q from `row` on.
  template <int M, int N>
  static DEVICE void score(float (&s)[M][N][4], const T* q, int row, const T* k) {
    const int lane = threadIdx.x % 32;
    UNROLL for (auto& rows : s) UNROLL for (auto& part : rows) UNROLL for (float& x : part) x = 0;
    if constexpr (same<T, float>) {
      static_assert(M == 1, "a warp has 16 rows of float32");
      using P = Pack<float, 4>;
      const int in_q = place(row + own_row(), 0);
      const int in_k[] = {place(own_column(), 0), place(own_column() + 1, 0)};
      _Pragma("unroll 8") for (int d = 0; d < A::DIM; d += 4) {
        const P left[] = {P::load(further<A::ROWS>(q, in_q, 0, d)),
                          P::load(further<A::ROWS>(q, in_q, 8, d))};
        UNROLL for (int j = 0; j < 2 * N; ++j) {
          const P right = P::load(further<A::KEYS>(k, in_k[j % 2], j / 2 * 8, d));
          UNROLL for (int i = 0; i < 8; ++i) {
            float& x = s[0][j / 2][i / 4 * 2 + j % 2];
            x = fmaf(left[i / 4][i % 4], right[i % 4], x);
          }
        }
      }
    } else {
      const int in_q = place(row + lane % 16, lane / 16 * 8);
      const int in_k = place(lane / 16 * 8 + lane % 8, lane / 8 % 2 * 8);
      UNROLL for (int d = 0; d < A::DIM; d += 16) {
        u32 left[M][4], right[4];
        UNROLL for (int m = 0; m < M; ++m)
          load_matrices(left[m], further<A::ROWS>(q, in_q, 16 * m, d));
        UNROLL for (int n = 0; n < N; n += 2) {
          load_matrices(right, further<A::KEYS>(k, in_k, 8 * n, d));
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
          const int in_v = place(2 * owner + j % 2, own_column());
          const float w[] = {shuffle(weights[0][j / 2][j % 2], lane / 4 * 4 + owner),
                             shuffle(weights[0][j / 2][2 + j % 2], lane / 4 * 4 + owner)};
          UNROLL for (int n = 0; n < A::DIM / 8; ++n) {
            const auto pair = Pack<float, 2>::load(further<A::KEYS>(v, in_v, j / 2 * 8, 8 * n));
            UNROLL for (int i = 0; i < 4; ++i) o[0][n][i] = fmaf(w[i / 2], pair[i % 2], o[0][n][i]);
          }
        }
      }
    } else {
      const int in_v = place(lane % 16, lane / 16 * 8);
      UNROLL for (int k = 0; k < N / 2; ++k) {
        u32 left[M][4], right[4];
        UNROLL for (int m = 0; m < M; ++m) as_operand<T>(left[m], weights[m], k);
        UNROLL for (int n = 0; n < A::DIM / 8; n += 2) {
          load_matrices_transposed(right, further<A::KEYS>(v, in_v, 16 * k, 8 * n));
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
