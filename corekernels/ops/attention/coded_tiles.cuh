// A warp's tile of keys or values that stays in FP8. Its products with 16 rows of 16-bit values are
// those of warp_products.cuh, and round each code times its scale in registers.
#include "tiles.cuh"

template <class T, int ROWS, int DIM>
struct CodedTile {
  u8 codes[ROWS][DIM + 16];  // the padding puts eight rows in different banks
  float scales[ROWS];

  template <int THREADS, class A, class Source, class Scales>
  DEVICE void fetch_keys(const A& a, const Source& array, const Scales& all_scales, int batch, int token,
                         int head, int live) {
    const int first = threadIdx.x % THREADS / 8, start = threadIdx.x % 8 * 16;
    with_rows<THREADS, ROWS>(a, batch, token, head, live, [&](auto row_of) {
      UNROLL for (int i = 0; i < ROWS; i += THREADS / 8) {
        const int row = first + i;
        UNROLL for (int c = 0; c < DIM; c += 128) {
          const int count = A::WHOLE ? 16 : larger(smaller(int(array.shape[3]) - start - c, 16), 0);
          if (c + start < DIM) copy_async(&codes[row][c + start], row_of(array, row) + c + start, row < live ? count : 0);
        }
        if (start == 0) copy_few_async<4>(scales + row, row_of(all_scales, row), row < live);
      }
    });
  }

  template <int THREADS, class Scales>
  DEVICE void widen(const Scales&) {}

  // 16 rows of 32 codes, in the four matrices of `load_matrices`: the first 8 rows, then the others.
  DEVICE const u8* lanes_place(int row, int column) const {
    return &codes[row + threadIdx.x % 16][column + threadIdx.x % 32 / 16 * 16];
  }
};

// A lane gets four neighbouring codes of a key, so it takes those columns of q too.
template <int N, class Q, class T, int DIM>
DEVICE void score(float (&s)[1][N][4], Q& q, int row, CodedTile<T, 8 * N, DIM>& k) {
  const int in_q = q.place(row + own_row(), threadIdx.x % 4 / 2 * 8), within = threadIdx.x % 2 * 4;
  float scales[N];
  UNROLL for (int n = 0; n < N; ++n) {
    scales[n] = k.scales[8 * n + own_row()];
    UNROLL for (float& x : s[0][n]) x = 0;
  }
  UNROLL for (int d = 0; d < DIM; d += 32) {
    u32 left[2][4], words[4];
    UNROLL for (int i = 0; i < 4; ++i) {
      const auto four = Pack<T, 4>::load(q.further(in_q, i % 2 * 8, d + i / 2 * 16) + within);
      left[i / 2][i % 2] = four.word[0], left[i / 2][2 + i % 2] = four.word[1];
    }
    UNROLL for (int n = 0; n < N; n += 2) {
      load_matrices(words, k.lanes_place(8 * n, d));
      UNROLL for (int i = 0; i < 4; ++i) {
        const auto right = Codes<4>{{{words[i]}}}.template scaled<T>([&](int) { return scales[n + i % 2]; });
        mma(T{}, s[0][n + i % 2], left[i / 2], right.word[0], right.word[1]);
      }
    }
  }
}

// A lane gets two columns of two values. So of each 16 columns, `o` has the even ones and then the
// odd ones, until `put_in_order`.
template <int N, class T, int DIM>
DEVICE void mix(float (&o)[1][DIM / 8][4], const float (&weights)[1][N][4], CodedTile<T, 8 * N, DIM>& v) {
  UNROLL for (int k = 0; k < N / 2; ++k) {
    u32 left[4], words[4];
    as_operand<T>(left, weights[0], k);
    const Pack<float, 2> scales[] = {Pack<float, 2>::load(v.scales + 16 * k + own_column()),
                                     Pack<float, 2>::load(v.scales + 16 * k + 8 + own_column())};
    UNROLL for (int n = 0; n < DIM / 8; n += 4) {
      load_matrices_transposed(words, v.lanes_place(16 * k, 8 * n));
      UNROLL for (int j = 0; j < 4; ++j) {
        const auto pair = [&](int h) {
          const Codes<4> codes{{{words[j / 2 * 2 + h]}}};
          return round_pair(T{}, codes[j % 2] * scales[h][0], codes[2 + j % 2] * scales[h][1]);
        };
        mma(T{}, o[0][n + j], left, pair(0), pair(1));
      }
    }
  }
}

template <int N>
DEVICE void put_in_order(float (&o)[N][4]) {
  const int lane = threadIdx.x % 32, c = lane % 4;
  UNROLL for (int n = 0; n < N; n += 2) UNROLL for (int r = 0; r < 4; r += 2) {
    const float own[2][2] = {{o[n][r], o[n][r + 1]}, {o[n + 1][r], o[n + 1][r + 1]}};  // [odd][later pair]
    UNROLL for (int i = 0; i < 4; ++i) {
      const int from = lane - c + i / 2 * 2 + c / 2;
      const float first = shuffle(own[i % 2][0], from), second = shuffle(own[i % 2][1], from);
      o[n + i / 2][r + i % 2] = c % 2 ? second : first;
    }
  }
}
