// What the chunked kernels share: 16 x 16 blocks on the tensor cores, tiles of a chunk's tokens in
// shared memory, and the record that the first kernel leaves for the second.
#include "pipeline.cuh"
#include "rule.cuh"

constexpr int CHUNK = 64;
constexpr int BLOCKS = CHUNK / 16;  // blocks along a chunk
constexpr int COLUMNS = 64;         // of v, taken at a time

DEVICE int lane_index() { return threadIdx.x % 32; }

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

// A chunk's tokens.
template <class T, int COLS>
struct alignas(16) Tokens : Panels<T, CHUNK, (COLS < 64 ? 64 : COLS)> {
  // The address of an element of the block (i, j).
  DEVICE T* place(u32 i, u32 j, u32 row, u32 col) { return this->at(row, j % 4 * 16 + col) + (j / 4 * CHUNK + 16 * i) * 64; }

  // Starts to copy `rows` x `cols` values, with zeros beyond them.
  template <int THREADS>
  DEVICE void fetch(u32 thread, const T* from, i64 step, i64 rows, i64 cols) {
    constexpr int PIECES = COLS / 8, PASS = THREADS / PIECES;
    const int top = thread % THREADS / PIECES, col = thread % PIECES * 8;
    static_assert(PASS <= CHUNK, "every thread must have a row to copy");
    from += top * step + col;
    if (rows >= CHUNK && cols >= COLS) {
      UNROLL for (int r = 0; r < CHUNK; r += PASS, from += PASS * step)
        copy_async(this->at(top + r % 8, col) + r / 8 * 8 * 64, from);
      return;
    }
    const int bytes = 2 * int(larger<i64>(smaller<i64>(cols - col, 8), 0));
    _Pragma("unroll 1") for (int r = top; r < CHUNK; r += PASS, from += PASS * step)
      copy_async(this->at(r, col), from, r < rows ? bytes : 0);
  }

  // The same for all of them, from where they are stored as `Blocks`, row by row.
  template <int THREADS>
  DEVICE void fetch_blocks(const T* from) {
    UNROLL for (u32 first = 0; first < CHUNK * COLS / 8; first += THREADS) {
      const u32 piece = first + threadIdx.x % THREADS, n = piece / 32;
      copy_async(place(n / (COLS / 16), n % (COLS / 16), piece % 16, piece / 16 % 2 * 8), from + 8 * piece);
    }
  }

  DEVICE void put(int i, int j, const Operand<T>& x) {
    UNROLL for (int w = 0; w < 4; ++w)
      *reinterpret_cast<u32*>(place(i, j, Block::row(2 * w), w / 2 * 8) + Block::col(0)) = x.word[w];
  }

  DEVICE Operand<T> block(int i, int j, Side side) {
    const int m = matrix_of_lane(side), row = lane_index() % 8;
    Operand<T> x;
    load_matrices(x.word, place(i, j, m % 2 * 8 + row, m / 2 * 8));
    return in_order(x, side);
  }

  DEVICE Operand<T> transposed(int i, int j, Side side) {
    const int m = matrix_of_lane(side), row = lane_index() % 8;
    Operand<T> x;
    load_matrices_transposed(x.word, place(i, j, m / 2 * 8 + row, m % 2 * 8));
    return in_order(x, side);
  }
};

// Products of each warp's row of blocks with a tile. With A::WGMMA a warpgroup makes them together,
// in the background, and the tile starts on 1024 bytes.
template <class A>
struct Products {
  // A thread calls it between its writes to a tile and the barrier.
  static DEVICE void publish() {
    if constexpr (A::WGMMA) fence_shared();
  }

  struct Some { int begin, end; DEVICE bool has(int k) const { return begin <= k && k < end; } };

  // Starts to add x y^T, or if FLIPPED x y from y's block of columns `first` on. x(k) is x's k-th
  // block of TERMS, or zero unless `terms` has k. Only the first `count` sums need to be right.
  template <int TERMS, bool FLIPPED, int N, class X, class T, int COLS>
  static DEVICE void add(Block (&sums)[N], X x, Tokens<T, COLS>& y, int first = 0, Some terms = {0, TERMS}, int count = N) {
    if constexpr (A::WGMMA) {
      Operand<T> left[TERMS];
      UNROLL for (int k = 0; k < TERMS; ++k) left[k] = terms.has(k) ? x(k) : Operand<T>{};
      begin_products();
      UNROLL for (int k = 0; k < TERMS; ++k)
        wgmma<FLIPPED>(T{}, whole(sums), left[k].word, FLIPPED ? y.operand(16 * k, 16 * first) : y.operand(0, 16 * k));
      commit_products();
    } else {
      UNROLL for (int k = 0; k < TERMS; ++k) {
        if (!terms.has(k)) continue;
        const Operand<T> left = x(k);
        UNROLL for (int n = 0; n < N; ++n)
          if (n < count) sums[n].add(left, FLIPPED ? y.transposed(k, first + n, RIGHT) : y.block(n, k, RIGHT));
      }
    }
  }

  // For all that have started. Nothing may touch their sums before.
  template <class... All>
  static DEVICE void wait(All&... sums) {
    if constexpr (A::WGMMA) wait_products<0>(), (pin(whole(sums)), ...);
  }

  template <int N>
  static DEVICE auto& whole(Block (&sums)[N]) { return reinterpret_cast<float(&)[2 * N][4]>(sums); }
};

// N blocks, each as the four 8 x 8 matrices of an Operand. They are read from shared memory only.
template <class T, int N>
struct alignas(16) Blocks {
  u32 words[N][4][32];

  DEVICE void put(int n, const Operand<T>& x) {
    UNROLL for (int w = 0; w < 4; ++w) words[n][w][lane_index()] = x.word[w];
  }

  DEVICE Operand<T> block(int n, Side side) const {
    Operand<T> x;
    load_matrices(x.word, &words[n][matrix_of_lane(side)][lane_index() % 8 * 4]);
    return in_order(x, side);
  }

  DEVICE Operand<T> transposed(int n, Side side) const {
    const int m = matrix_of_lane(side);
    Operand<T> x;
    load_matrices_transposed(x.word, &words[n][m % 2 * 2 + m / 2][lane_index() % 8 * 4]);
    return in_order(x, side);
  }
};

// COLUMNS of a state, transposed: the block c DK / 16 + d has 16 of them, and 16 of its rows.
template <class T, int DK>
using States = Blocks<T, COLUMNS / 16 * DK / 16>;

template <int THREADS, class Target>
DEVICE void fetch_bytes(int thread, Target& to, const void* from) {
  UNROLL for (int at = 0; at < int(sizeof(Target)); at += 16 * THREADS)
    if (const int own = at + 16 * thread; own < int(sizeof(Target)))
      copy_async((u8*)&to + own, (const u8*)from + own);
}

// The lower blocks of a CHUNK x CHUNK matrix.
template <class T>
struct Triangle {
  Blocks<T, BLOCKS * (BLOCKS + 1) / 2> all;

  static DEVICE int place(int i, int j) { return i * (i + 1) / 2 + j; }

  DEVICE void put(int i, int j, const Operand<T>& x) { all.put(place(i, j), x); }
  DEVICE Operand<T> block(int i, int j, Side side) const { return all.block(place(i, j), side); }
  DEVICE Operand<T> transposed(int i, int j, Side side) const {
    return all.transposed(place(i, j), side);
  }

  // Eight values of one row, from a column that is a multiple of 8.
  DEVICE void put_in_row(int row, int col, const Pack<T, 8>& values) {
    u32* to = &all.words[place(row / 16, col / 16)][row / 8 % 2 + col / 8 % 2 * 2][row % 8 * 4];
    values.store(reinterpret_cast<T*>(to));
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

template <class A>
struct Chunk {
  u32 slot, head;
  i64 row, start;
  int tokens;  // none in a slot that no sequence uses
  int warp;    // the warps' shares are unequal, so they take turns among the schedulers

  DEVICE Chunk(const A& a, u32 block = blockIdx.x) {
    const u32 heads = a.records.shape[1];
    slot = block / heads, head = block % heads;
    const Sequence sequence = Sequence::of_slot<CHUNK>(a, slot);
    const i64 before = (slot - sequence.first_slot) * CHUNK;
    row = sequence.row, start = sequence.start + before;
    tokens = int(larger<i64>(smaller<i64>(sequence.length - before, CHUNK), 0));
    warp = (warp_index() + blockIdx.x) % BLOCKS;
  }

  template <class Tile, class Source>
  DEVICE void fetch(const A& a, Tile& tile, const Source& x) const {
    const auto* from = x.at(row, start, head / u32(a.group));
    tile.template fetch<A::THREADS>(threadIdx.x, from, x.stride[1], tokens, x.shape[3]);
    commit_copies();
  }

  // What each of this warp's tokens is multiplied by: `scale`, over its norm with L2NORM.
  template <class Tile>
  DEVICE void find_factors(float* factors, Tile& tile, float scale) const {
    Block squares{};
    if constexpr (A::L2NORM) UNROLL for (int d = 0; d < A::DK / 16; ++d) {
      const auto x = tile.block(warp, d, LEFT);
      squares.add(x, x);
    }
    UNROLL for (int i = 0; i < 8; ++i)
      if (i / 4 == i / 2 % 2 && Block::row(i) == Block::col(i))
        factors[16 * warp + Block::row(i)] = A::L2NORM ? scale * inverse_norm(squares[i]) : scale;
  }
};

// A lane's two tokens' gates and betas. They are asked for before the tiles, or would queue behind them.
template <class A>
struct Gates {
  ITEM(A::gate) gate[2] = {};
  ITEM(A::beta) beta[2] = {};

  DEVICE Gates(const A& a, const Chunk<A>& chunk, bool wanted) {
    if (wanted) UNROLL for (int h = 0; h < 2; ++h) {
      const i64 token = chunk.start + smaller(2 * lane_index() + h, chunk.tokens - 1);
      if constexpr (PRESENT(a.gate)) gate[h] = *a.gate.at(chunk.row, token, chunk.head);
      if constexpr (PRESENT(a.beta)) beta[h] = *a.beta.at(chunk.row, token, chunk.head);
    }
  }
};

// One warp's running sum of the chunk's log2 decays, and its betas.
template <class A, class Memory>
DEVICE void sum_gates(const A& a, const Chunk<A>& chunk, const Gates<A>& own, Memory& memory) {
  // Anything lower forgets just as completely, and would swamp the later terms of the sum.
  constexpr float LOWEST = -100.0f;
  const int lane = lane_index();
  float gates[2] = {};
  UNROLL for (int h = 0; h < 2; ++h) {
    const int t = 2 * lane + h;
    const bool exists = t < chunk.tokens;
    const float gate = PRESENT(a.gate) ? to_float(own.gate[h]) * LOG2_E : log2_decay(a, 0, 0, chunk.head);
    if (exists) gates[h] = larger(gate, LOWEST);
    memory.beta[t] = !exists ? 0.0f : PRESENT(a.beta) ? to_float(own.beta[h]) : 1.0f;
  }
  float sum = gates[0] + gates[1];
  UNROLL for (int step = 1; step < 32; step *= 2) {
    const float earlier = shuffle(sum, lane - step);
    if (lane >= step) sum += earlier;
  }
  const float before = shuffle(sum, lane - 1);
  memory.sum[2 * lane] = (lane ? before : 0.0f) + gates[0], memory.sum[2 * lane + 1] = sum;
}

// A warp's columns of dV, transposed like all here. `du` comes as K dS and is left as dU.
template <class A, class T>
DEVICE void solve_back(Operand<T> (&dv)[BLOCKS], Block (&du)[BLOCKS], const Operand<T> (&dy)[BLOCKS],
                       const RecordOf<A>& record) {
  [[maybe_unused]] Operand<T> rounded[BLOCKS];
  UNROLL for (int t = BLOCKS - 1; t >= 0; --t) {
    du[t].scale_columns(record.k_out + 16 * t);
    UNROLL for (int j = t; j < BLOCKS; ++j) du[t].add(dy[j], record.scores.transposed(j, t, RIGHT));
    dv[t] = rounded[t] = du[t].template to<T>();
    if constexpr (A::DELTA) {
      [[maybe_unused]] Block solved{};  // NVRTC 12.1 misses its use
      UNROLL for (int j = t; j < BLOCKS; ++j) solved.add(rounded[j], record.solve.transposed(j, t, RIGHT));
      dv[t] = solved.to<T>();
    }
  }
}
