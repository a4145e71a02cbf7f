// Tiles in shared memory, and a warp's two products with them. 16-bit types use the tensor cores.
// float32 uses plain multiply-adds, with the results in the same layout.
#include "fp8.cuh"
#include "ptx/mma.cuh"
#include "scores.cuh"

template <class T, int ROWS, int DIM>
struct Tile {
  static constexpr int VEC = 16 / sizeof(T);
  static constexpr int WIDTH = 8 * VEC;

  T items[ROWS * DIM];

  // A tile is cut into panels of 128-byte rows, where piece i of row r lies at place i ^ r % 8, so
  // that eight rows of a column are in different banks. This is a place in the first panel...
  static DEVICE int place(int row, int column) { return row * WIDTH + (column ^ row % 8 * VEC); }

  // ...and this is further on by a multiple of 8 rows, and by columns that share no bit with its.
  DEVICE T* further(int place, int rows, int columns) {
    T* const first_panel = items + u32(place ^ columns % WIDTH);
    return first_panel + (columns / WIDTH * ROWS + rows) * WIDTH;
  }

  // THREADS threads start to copy the rows, of which row i is at `source(i)`. Rows from `live` on,
  // and unless WHOLE columns from `dim` on, become zeros and are not read.
  template <int THREADS, bool WHOLE, class Source>
  DEVICE void fetch(int live, int dim, Source source) {
    const int first = threadIdx.x % THREADS / 8, start = threadIdx.x % 8 * VEC;
    UNROLL for (int i = 0; i < ROWS; i += THREADS / 8) {
      const T* from = source(first + i) + start;
      UNROLL for (int c = 0; c < DIM; c += WIDTH) {
        const int count = WHOLE ? VEC : larger(smaller(dim - start - c, VEC), 0);
        T* const to = further(place(first + i % 8, start), i / 8 * 8, c);
        copy_async(to, from + c, first + i < live ? count * sizeof(T) : 0);
      }
    }
  }

  // The same for one head's tokens of an array [batch, tokens, heads, dim].
  template <int THREADS, bool WHOLE, class Source>
  DEVICE void fetch(const Source& array, int batch, int token, int head, int live) {
    const T* from = array.at(batch, token, head);
    fetch<THREADS, WHOLE>(live, array.shape[3], [&](int i) { return from + i * array.stride[1]; });
  }

  // Calls visit(row, column, piece) for each 16 columns of codes that this thread fetches, where
  // piece(n) is the place of their n-th VEC values.
  template <int THREADS, class Visit>
  DEVICE void each_run(Visit visit) {
    const int first = threadIdx.x % THREADS / 8;
    UNROLL for (int i = 0; i < ROWS; i += THREADS / 8)
      UNROLL for (int c = 0; c < DIM; c += 128)
        if (const u32 column = c + threadIdx.x % 8 * 16; column < DIM)
          visit(first + i, column, [&](int n) {
            return further(place(first + i % 8, column % WIDTH + n * VEC), i / 8 * 8, column / WIDTH * WIDTH);
          });
  }

  // Rows in FP8 take no room of their own: codes and their scale arrive where their values go.
  // Each thread then turns its own into values, between its wait and the barrier.
  template <int THREADS, class Scales>
  DEVICE void widen(const Scales&) {
    if constexpr (Scales::access != Access::absent)
      each_run<THREADS>([](int, int, auto piece) {
        const auto raw = *reinterpret_cast<const Words<4>*>(piece(0));
        const float scale = *reinterpret_cast<const float*>(piece(1));
        UNROLL for (int n = 0; n < 16 / VEC; ++n) {
          Codes<VEC> codes;
          UNROLL for (int w = 0; w < VEC / 4; ++w) codes.raw.word[w] = raw.word[n * VEC / 4 + w];
          codes.template scaled<T>([&](int) { return scale; }).store(piece(n));
        }
      });
  }

  // `fetch` for keys or values, which may lie in pages, and with `scales` are in FP8.
  template <int THREADS, class A, class Source, class Scales>
  DEVICE void fetch_keys(const A& a, const Source& array, const Scales& scales, int batch, int token,
                         int head, int live) {
    const auto start = [&](auto row_of) {
      if constexpr (Scales::access == Access::absent)
        fetch<THREADS, A::WHOLE>(live, array.shape[3], [&](int i) { return row_of(array, i); });
      else each_run<THREADS>([&](int row, int column, auto piece) {
        const int count = row >= live ? 0 : A::WHOLE ? 16 : larger(smaller(int(array.shape[3]) - column, 16), 0);
        copy_async(piece(0), row_of(array, row) + column, count);
        copy_few_async<4>(piece(1), row_of(scales, row), count > 0);
      });
    };
    if constexpr (A::PAGE == 0) {
      start([&](const auto& from, int i) { return from.at(batch, token, head) + i * from.stride[1]; });
    } else {
      constexpr int EACH = A::PAGE % 16 ? THREADS / 8 : larger(THREADS / 8, 16);  // rows to a look-up
      const auto own = [&](int i) { return u32(token + smaller(i, live - 1)); };
      ITEM(a.pages) pages[(ROWS + EACH - 1) / EACH];
      const int first = threadIdx.x % THREADS / 8;
      UNROLL for (int i = 0; i < ROWS; i += EACH) pages[i / EACH] = *a.pages.at(batch, own(first + i) / A::PAGE);
      start([&](const auto& from, int i) { return from.at(pages[(i - first) / EACH], own(i) % A::PAGE, head); });
    }
  }
};

template <class T, int M, int N>
DEVICE void multiply(float (&d)[M][N][4], int n, const u32 (&left)[M][4], const u32 (&right)[4]) {
  UNROLL for (int m = 0; m < M; ++m) {
    mma(T{}, d[m][n], left[m], right[0], right[1]);
    mma(T{}, d[m][n + 1], left[m], right[2], right[3]);
  }
}

// s = q k^T, for M times 16 rows of q from `row` on.
template <int M, int N, class T, int ROWS, int DIM>
DEVICE void score(float (&s)[M][N][4], Tile<T, ROWS, DIM>& q, int row, Tile<T, 8 * N, DIM>& k) {
  const int lane = threadIdx.x % 32;
  UNROLL for (auto& rows : s) UNROLL for (auto& part : rows) UNROLL for (float& x : part) x = 0;
  if constexpr (same<T, float>) {
    static_assert(M == 1, "a warp has 16 rows of float32");
    using P = Pack<float, 4>;
    const int in_q = q.place(row + own_row(), 0);
    const int in_k[] = {k.place(own_column(), 0), k.place(own_column() + 1, 0)};
    _Pragma("unroll 8") for (int d = 0; d < DIM; d += 4) {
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
template <int M, int N, class T, int DIM>
DEVICE void mix(float (&o)[M][DIM / 8][4], const float (&weights)[M][N][4],
                Tile<T, 8 * N, DIM>& v) {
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
