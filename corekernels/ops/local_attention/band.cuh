// A block's part of a banded attention matrix, and the two products that a warp makes on it.
//
// Tokens that are a multiple of `dilation` apart form a sequence of their own, in which the window
// is the plain band |i - j| <= radius. A block owns 16 rows of one sequence for each warp, and
// walks the other side of the band in chunks. Warps hold matrices as mma's D does (ptx/mma.cuh):
// m[n][e] is row lane / 4 + 8 (e / 2), column 8 n + 2 (lane % 4) + e % 2.
#include "warp_products.cuh"

constexpr int STEP = 32;  // rows of the other side that a warp takes at a time
using Scores = float[STEP / 8][4];

template <class A>
struct Band {
  using T = typename A::ELEMENT;
  using Features = float[A::DIM / 8][4];
  static constexpr int VEC = 16 / sizeof(T), VECTORS = A::DIM / VEC;
  // The spare 16 bytes of a row keep eight rows in different banks, and can hold its statistics.
  static constexpr int PITCH = A::DIM + VEC;
  static constexpr int OWN = A::THREADS / 2;

  struct Rows {
    using Item = T;
    static constexpr int COLUMNS = A::DIM, FLOAT_UNROLL = 2;
    const T* first;

    static DEVICE int place(int row, int column) { return row * PITCH + column; }
    DEVICE const T* further(int from, int rows, int columns) const { return first + from + place(rows, columns); }
  };

  const A& a;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, radius = int(a.radius);
  u32 batch, head, residue;
  int length;     // of the sequence
  int first;      // of the block's own rows
  int low, high;  // the other side's rows that they see

  DEVICE Band(const A& a) : a(a) {
    const u32 sequence = blockIdx.x / u32(a.tiles), pair = sequence / u32(a.dilation);
    batch = pair / u32(a.heads), head = pair % u32(a.heads), residue = sequence % u32(a.dilation);
    length = (u32(a.tokens) - residue - 1) / u32(a.dilation) + 1;
    first = blockIdx.x % u32(a.tiles) * OWN;
    low = larger(first - radius, 0), high = smaller(first + OWN + radius, length);
  }

  DEVICE int row(int e) const { return first + 16 * warp + lane / 4 + e / 2 * 8; }
  DEVICE int column(int n, int e) const { return 8 * n + lane % 4 * 2 + e % 2; }

  DEVICE bool sees(int row, int other) const {
    return u32(other) < u32(length) && u32(other - row + radius) <= 2u * radius;
  }

  template <class Source>
  DEVICE auto* token(const Source& array, int row) const {
    return array.at(batch, head, residue + i64(row) * a.dilation);
  }

  // Shared memory holds A::OWNED tiles of own rows, then two tiles for each stage of the walk.
  DEVICE T* own_tile(int which) const { return shared_memory<T>() + which * OWN * PITCH; }
  DEVICE T* own_rows(int which) const { return own_tile(which) + 16 * warp * PITCH; }
  DEVICE T* other_tile(int stage, int which) const {
    return own_tile(A::OWNED) + (2 * stage + which) * A::CHUNK * PITCH;
  }

  template <class Source>
  DEVICE void fetch_own(int which, const Source& array) const {
    fetch<OWN>(own_tile(which), array, first);
  }

  // Calls body(x rows, w rows, index of the first) for each STEP rows that this warp can see.
  template <class X, class W, class Stats, class Body>
  DEVICE void walk(const X& x, const W& w, const Stats& stats, Body body) const {
    const auto fetch_chunk = [&](int stage, int from) {
      if (from < high) {
        fetch<A::CHUNK>(other_tile(stage, 0), x, from);
        fetch<A::CHUNK>(other_tile(stage, 1), w, from);
        if constexpr (Stats::access != Access::absent)
          for (int r = threadIdx.x; r < A::CHUNK; r += A::THREADS)
            copy_async(other_tile(stage, 0) + r * PITCH + A::DIM,
                       token(stats, smaller(larger(from + r, low), high - 1)));
      }
      commit_copies();
    };
    int from = A::NARROW ? first - radius : low;
    fetch_chunk(0, from);
    for (int stage = 0; from < high; from += A::CHUNK, stage = (stage + 1) % A::STAGES) {
      if constexpr (A::STAGES == 2) fetch_chunk(1 - stage, from + A::CHUNK);
      wait_copies<A::STAGES - 1>();
      __syncthreads();
      const auto step = [&](int r) {
        body(other_tile(stage, 0) + r * PITCH, other_tile(stage, 1) + r * PITCH, from + r);
      };
      if constexpr (A::NARROW) return step(16 * warp);
      const int mine = first + 16 * warp - from;
      const int end = smaller(smaller(mine + 16 + radius, high - from), A::CHUNK);
      for (int r = larger(mine - radius, 0) / STEP * STEP; r < end; r += STEP) step(r);
      __syncthreads();
      if constexpr (A::STAGES == 1) fetch_chunk(0, from + A::CHUNK);
    }
  }

  // What the walk's `stats` holds for a column, given its x rows.
  DEVICE Pack<float, 2> stats(const T* rows, int n, int e) const {
    const void* spare = rows + column(n, e) * PITCH + A::DIM;
    return Pack<float, 2>::load(static_cast<const float*>(spare));
  }

  // s = own (16 x DIM) times the transpose of other (STEP x DIM).
  DEVICE void dots(Scores& s, const T* own, const T* other) const {
    const Rows q{own}, k{other};
    score(reinterpret_cast<Scores(&)[1]>(s), q, 0, k);
  }

  // sum += p (16 x STEP) times other (STEP x DIM).
  DEVICE void mix(Features& sum, const Scores& p, const T* other) const {
    const Rows v{other};
    ::mix(reinterpret_cast<Features(&)[1]>(sum), reinterpret_cast<const Scores(&)[1]>(p), v);
  }

  // Writes the warp's rows, times a factor for each, by way of its part of an own tile.
  template <class Target>
  DEVICE void store(const Target& array, int which, const Features& sum, float upper,
                    float lower) const {
    T* rows = own_rows(which);
    __syncwarp();
    UNROLL for (int n = 0; n < A::DIM / 8; ++n) UNROLL for (int e = 0; e < 4; e += 2) {
      const float factor = e ? lower : upper;
      Pack<T, 2>::of({sum[n][e] * factor, sum[n][e + 1] * factor})
          .store(rows + (lane / 4 + 4 * e) * PITCH + column(n, 0));
    }
    __syncwarp();
    constexpr int WIDTH = Target::access == Access::aligned ? VEC : 1, PARTS = A::DIM / WIDTH;
    _Pragma("unroll 4") for (int i = lane; i < 16 * PARTS; i += 32) {
      const int r = i / PARTS, c = i % PARTS * WIDTH, left = int(a.dim) - c;
      if (first + 16 * warp + r >= length || left <= 0) continue;
      T* to = token(array, first + 16 * warp + r) + c * array.step(3);
      const auto pack = Pack<T, WIDTH>::load(rows + r * PITCH + c);
      if (left >= WIDTH) pack.store(to);
      else pack.scatter(to, 1, 0, left);
    }
  }

 private:
  // Rows outside [low, high) and columns past the head size become zeros.
  template <int ROWS, class Source>
  DEVICE void fetch(T* tile, const Source& array, int from) const {
    const T* base = token(array, 0);
    const i64 leap = array.stride[2] * a.dilation;
    UNROLL for (int done = 0; done < ROWS * VECTORS; done += A::THREADS) {
      const int i = done + threadIdx.x, r = u32(i) / VECTORS, c = u32(i) % VECTORS * VEC;
      const bool inside = from + r >= low && from + r < high && c < int(a.dim);
      if (done + A::THREADS <= ROWS * VECTORS || r < ROWS)
        copy_async(tile + r * PITCH + c, inside ? base + (from + r) * leap + c : base,
                   inside ? smaller(int(a.dim) - c, VEC) * int(sizeof(T)) : 0);
    }
  }
};
