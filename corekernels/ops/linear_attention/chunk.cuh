// What the chunked kernels share: 16 x 16 blocks on the tensor cores, tiles of a chunk's tokens in
// shared memory, and the record that the first kernel leaves for the second.
#include "ptx/mma.cuh"
#include "rule.cuh"

constexpr int CHUNK = 64;
constexpr int BLOCKS = CHUNK / 16;  // blocks along a chunk

DEVICE int lane_index() { return threadIdx.x % 32; }

// The shuffle tells the compiler that all lanes agree, so it guards no branch against divergence.
DEVICE int warp_index() { return shuffle(int(threadIdx.x / 32), 0); }

// A block of 16-bit values, held as mma holds A.
template <class T> using Operand = Pack<T, 8>;

// A block of float32 sums. Its element i lies where an Operand's does.
struct Block {
  float halves[2][4];

  DEVICE float& operator[](int i) { return halves[i / 4][i % 4]; }
  static DEVICE int row(int i) { return lane_index() / 4 + i / 2 % 2 * 8; }
  static DEVICE int col(int i) { return lane_index() % 4 * 2 + i / 4 * 8 + i % 2; }

  // Adds x y^T.
  template <class T>
  DEVICE void add(const Operand<T>& x, const Operand<T>& y) {
    mma(T{}, halves[0], x.word, y.word[0], y.word[2]);
    mma(T{}, halves[1], x.word, y.word[1], y.word[3]);
  }

  template <class T>
  static DEVICE Block of(const Operand<T>& x) {
    Block block;
    UNROLL for (int i = 0; i < 8; ++i) block[i] = x[i];
    return block;
  }

  template <class T>
  DEVICE Operand<T> to() {
    Operand<T> x;
    UNROLL for (int w = 0; w < 4; ++w)
      x.word[w] = round_pair(T{}, (*this)[2 * w], (*this)[2 * w + 1]);
    return x;
  }

  // Each element's own of 16 values in shared memory, one for each column.
  static DEVICE Block by_column(const float* values) {
    Block block;
    UNROLL for (int i = 0; i < 8; i += 4) {
      const auto pair = Pack<float, 2>::load(values + col(i));
      UNROLL for (int j = 0; j < 4; ++j) block[i + j] = pair[j % 2];
    }
    return block;
  }

  DEVICE void scale_columns(const float* factors) {
    Block spread = by_column(factors);
    UNROLL for (int i = 0; i < 8; ++i) (*this)[i] *= spread[i];
  }
};

// Which argument of Block::add an Operand is loaded for. Either serves as both, but mma wants
// words 0 and 2 of the right one in neighbouring registers, and moving them there costs time.
enum Side { LEFT, RIGHT };

// The word of an Operand that ldmatrix fills from this lane's address.
DEVICE int matrix_of_lane(Side side) {
  const int m = lane_index() / 8;
  return side == LEFT ? m : m % 2 * 2 + m / 2;
}

template <class T>
DEVICE Operand<T> in_order(const Operand<T>& x, Side side) {
  return side == LEFT ? x : Operand<T>{{x.word[0], x.word[2], x.word[1], x.word[3]}};
}

// A chunk's tokens. The padding of each row keeps ldmatrix free of bank conflicts.
template <class T, int COLS, int PITCH = COLS + 8>
struct alignas(16) Tokens {
  T at[CHUNK][PITCH];

  // Starts to copy `rows` x `cols` values, with zeros beyond them.
  template <int THREADS>
  DEVICE void fetch(int thread, const T* from, i64 step, i64 rows, i64 cols) {
    constexpr int PIECES = COLS / 8, PASS = THREADS / PIECES;
    const int top = thread / PIECES, col = thread % PIECES * 8;
    static_assert(PASS <= CHUNK, "every thread must have a row to copy");
    from += top * step + col;
    if (rows >= CHUNK && cols >= COLS) {
      UNROLL for (int r = 0; r < CHUNK; r += PASS, from += PASS * step)
        copy_async(&at[top + r][col], from);
      return;
    }
    const int bytes = 2 * int(larger<i64>(smaller<i64>(cols - col, 8), 0));
    _Pragma("unroll 1") for (int r = top; r < CHUNK; r += PASS, from += PASS * step)
      copy_async(&at[r][col], from, r < rows ? bytes : 0);
  }

  DEVICE Operand<T> block(int i, int j, Side side) const {
    const int m = matrix_of_lane(side), row = lane_index() % 8;
    Operand<T> x;
    load_matrices(x.word, &at[16 * i + m % 2 * 8 + row][16 * j + m / 2 * 8]);
    return in_order(x, side);
  }

  DEVICE Operand<T> transposed(int i, int j, Side side) const {
    const int m = matrix_of_lane(side), row = lane_index() % 8;
    Operand<T> x;
    load_matrices_transposed(x.word, &at[16 * i + m / 2 * 8 + row][16 * j + m % 2 * 8]);
    return in_order(x, side);
  }
};

// The lower blocks of a CHUNK x CHUNK matrix, each as the four 8 x 8 matrices of an Operand.
template <class T>
struct alignas(16) Triangle {
  u32 words[BLOCKS * (BLOCKS + 1) / 2][4][32];

  static DEVICE int place(int i, int j) { return i * (i + 1) / 2 + j; }

  DEVICE void put(int i, int j, const Operand<T>& x) {
    UNROLL for (int w = 0; w < 4; ++w) words[place(i, j)][w][lane_index()] = x.word[w];
  }

  // Eight values of one row, from a column that is a multiple of 8.
  DEVICE void put_in_row(int row, int col, const Pack<T, 8>& values) {
    u32* to = &words[place(row / 16, col / 16)][row / 8 % 2 + col / 8 % 2 * 2][row % 8 * 4];
    values.store(reinterpret_cast<T*>(to));
  }

  // From shared memory only.
  DEVICE Operand<T> block(int i, int j, Side side) const {
    Operand<T> x;
    load_matrices(x.word, &words[place(i, j)][matrix_of_lane(side)][lane_index() % 8 * 4]);
    return in_order(x, side);
  }
};

// With the state S at the start of a chunk, and a row of Q, K and V for each of its tokens:
//
//   U = V, or with DELTA  solve (V - diag(k_in) K S)
//   Y = diag(q_in) Q S + scores U
//   S = decay S + K^T diag(k_out) U
//
// With a gate for each channel, Q and K come already decayed and `decay` scales each row of S.
template <class T, int DK, bool CHANNELS, bool DELTA>
struct Record {
  Triangle<T> scores;
  float q_in[CHUNK], k_out[CHUNK], decay[4];
};

template <class T, int DK>
struct Record<T, DK, false, true> : Record<T, DK, false, false> {
  Triangle<T> solve;
  float k_in[CHUNK];
};

template <class T, int DK>
struct Record<T, DK, true, false> {
  Triangle<T> scores;
  float decay[DK];
};

template <class A>
using RecordOf = Record<typename decltype(A::k)::Item, A::DK, A::CHANNELS, A::DELTA>;

template <class A>
DEVICE auto* record_at(const A& a, i64 slot, u32 head) {
  static_assert(sizeof(RecordOf<A>) == A::RECORD_BYTES, "chunked.py must agree on a record's size");
  return (RecordOf<A>*)a.records.at(slot, head);
}
