// The projection of mHC, u * phi, where a token's u is all its streams end to end, and the sum of
// u's squares. phi is tall and narrow, so the products are bound by reading x.
//
//   backward  dx = g * phi^T + decay * u,  dphi = u^T * g,  with g and decay from sinkhorn.cu
//
// Bytes  With B the size of x: forward B, backward 2B.
// Work   Tensor cores, fed straight from global memory: a sum does not care in which order its
//        terms are numbered, so a lane's 16 bytes serve as its fragments. Operands are cut into
//        bfloat16 pieces that add up to them exactly, which gives float32 accuracy for any dtypes.
#include "ptx/mma.cuh"
#include "reduce.cuh"
#include "vectors.cuh"

template <class T> constexpr int PIECES = same<T, bf16> ? 1 : same<T, half> ? 2 : 3;

// WORDS pairs of values, as COUNT pieces, the largest first.
template <int COUNT, int WORDS>
struct Pieces {
  u32 word[COUNT][WORDS];

  DEVICE void set(int w, float low, float high) {
    UNROLL for (int piece = 0; piece < COUNT; ++piece) {
      const Pack<bf16, 2> pair{{round_pair(bf16{}, low, high)}};
      word[piece][w] = pair.word[0], low -= pair[0], high -= pair[1];
    }
  }

  // From element i of `low` and j of `high`.
  template <class T, int N>
  DEVICE void set(int w, const Pack<T, N>& low, int i, const Pack<T, N>& high, int j) {
    if constexpr (same<T, bf16>)
      word[0][w] = u16(low.word[i / 2] >> i % 2 * 16) | high.word[j / 2] >> j % 2 * 16 << 16;
    else set(w, low[i], high[j]);
  }
};

// d += a * b, without the terms that lie below float32's last bit.
template <int P, int Q>
DEVICE void multiply(float (&d)[4], const Pieces<P, 4>& a, const Pieces<Q, 2>& b) {
  UNROLL for (int i = P - 1; i >= 0; --i)
    UNROLL for (int j = Q - 1; j >= 0; --j)
      if (i + j < 3) mma(bf16{}, d, a.word[i], b.word[j][0], b.word[j][1]);
}

template <class Source>
DEVICE float or_zero(const Source& matrix, i64 row, int column) {
  const bool inside = row < matrix.shape[0] && column < matrix.shape[1];
  return inside ? to_float(*matrix.at(row, column)) : 0.0f;
}

// packed[piece, k / 32, column, k % 32] = phi[k, column], padded with zeros.
KERNEL(mhc_pack_phi) {
  const i64 index = i64(blockIdx.x) * A::THREADS + threadIdx.x;
  const i64 step = u64(index / 16) / u64(a.packed.shape[2]);
  const int column = index / 16 - step * a.packed.shape[2], k = index % 16 * 2;
  if (step >= a.packed.shape[1]) return;
  Pieces<PIECES<ITEM(a.phi)>, 1> pair;
  pair.set(0, or_zero(a.phi, 32 * step + k, column), or_zero(a.phi, 32 * step + k + 1, column));
  UNROLL for (int piece = 0; piece < PIECES<ITEM(a.phi)>; ++piece)
    Pack<bf16, 2>{{pair.word[piece][0]}}.store(a.packed.at(piece, step, column, k));
}

// A block takes 16 ROW_TILES tokens, SLICE elements of their u and 8 TILES columns of phi, and its
// warps take turns along the slice. partials[slice, token, chunk] gets the columns, then the sum of
// the squares.
KERNEL(mhc_project) {
  constexpr int WARPS = A::THREADS / 32, ROWS = 16 * A::ROW_TILES, WIDTH = 8 * A::TILES + 1;
  constexpr int STEPS = A::STEPS, PHI = A::PHI_PIECES;
  using T = ITEM(a.x);
  const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, q = threadIdx.x % 4;
  const u32 chunks = a.partials.shape[2], slices = a.partials.shape[0];
  const int chunk = blockIdx.x % chunks, slice = blockIdx.x / chunks % slices;
  const i64 first = i64(blockIdx.x / chunks / slices) * ROWS, tokens = a.partials.shape[1];
  const i64 end = smaller(a.cols, i64(slice + 1) * A::SLICE);

  const T* rows[ROWS / 8];
  UNROLL for (int r = 0; r < ROWS / 8; ++r)
    rows[r] = a.x.row(smaller(first + 8 * r + g, tokens - 1));
  float sums[A::ROW_TILES][A::TILES][4] = {}, squares[ROWS / 8] = {};
  _Pragma("unroll 1")
  for (i64 k = i64(slice) * A::SLICE + 32 * STEPS * warp; k < end; k += 32 * STEPS * WARPS) {
    Pack<T, 8> x[STEPS][ROWS / 8];
    UNROLL for (int r = 0; r < ROWS / 8; ++r)
      UNROLL for (int s = 0; s < STEPS; ++s) {
        const i64 column = k + 32 * s + 8 * q;
        x[s][r] = load_vector<8>(a.x, rows[r], column, columns_left<8, A::WHOLE>(column, end));
      }
    UNROLL for (int s = 0; s < STEPS; ++s) {
      Pieces<PHI, 2> phi[A::TILES][2];
      UNROLL for (int t = 0; t < A::TILES; ++t)
        UNROLL for (int piece = 0; piece < PHI; ++piece) {
          const int column = 8 * (chunk * A::TILES + t) + g;
          const auto pack = Pack<bf16, 8>::load(a.packed.at(piece, k / 32 + s, column, 8 * q));
          UNROLL for (int w = 0; w < 4; ++w) phi[t][w / 2].word[piece][w % 2] = pack.word[w];
        }
      UNROLL for (int m = 0; m < A::ROW_TILES; ++m)
        UNROLL for (int side = 0; side < 2; ++side) {
          Pieces<PIECES<T>, 4> u;
          UNROLL for (int w = 0; w < 4; ++w) {
            const int r = 2 * m + w % 2, j = 4 * side + w / 2 * 2;
            u.set(w, x[s][r], j, x[s][r], j + 1);
            const float low = x[s][r][j], high = x[s][r][j + 1];
            squares[r] = fmaf(low, low, fmaf(high, high, squares[r]));
          }
          UNROLL for (int t = 0; t < A::TILES; ++t) multiply(sums[m][t], u, phi[t][side]);
        }
    }
  }

  float* slots = shared_memory<float>();
  UNROLL for (int r = 0; r < ROWS / 8; ++r) {
    float* row = slots + (warp * ROWS + 8 * r + g) * WIDTH;
    UNROLL for (int t = 0; t < A::TILES; ++t)
      UNROLL for (int j = 0; j < 2; ++j) row[8 * t + 2 * q + j] = sums[r / 2][t][r % 2 * 2 + j];
    const float sum = warp_reduce<4>(squares[r]);
    if (q == 0) row[WIDTH - 1] = sum;
  }
  __syncthreads();
  for (int i = threadIdx.x; i < ROWS * WIDTH && first + i / WIDTH < tokens; i += A::THREADS) {
    float sum = 0.0f;
    UNROLL for (int w = 0; w < WARPS; ++w) sum += slots[w * ROWS * WIDTH + i];
    *a.partials.at(slice, first + i / WIDTH, chunk, i % WIDTH) = sum;
  }
}

// A warp takes 16 WORDS elements of u, keeps their rows of phi and dphi in registers, and walks
// over every `shares`-th tile of 16 tokens. Lane (g, q) holds 2 WORDS neighbouring elements of
// tokens 2q, 2q + 1, 2q + 8 and 2q + 9: both an A fragment of u^T and a D fragment of dx^T.
// `g` is padded with zeros to whole tiles both ways.
KERNEL(mhc_project_backward) {
  constexpr int WORDS = A::WORDS, VEC = 2 * WORDS, TILES = A::TILES, DEPTH = (TILES + 1) / 2;
  using T = ITEM(a.x);
  const int lane = threadIdx.x % 32, g = lane / 4, q = lane % 4;
  const u32 strips = gridDim.x / u32(a.shares), share = blockIdx.x / strips;
  const i64 start = (i64(blockIdx.x % strips) * (A::THREADS / 32) + threadIdx.x / 32) * 8 * VEC;
  if (start >= a.cols) return;
  const i64 column = start + g * VEC, left = columns_left<VEC, A::WHOLE>(column, a.cols);

  Pieces<PIECES<ITEM(a.phi)>, 4> phi[WORDS][DEPTH];
  UNROLL for (int w = 0; w < WORDS; ++w)
    UNROLL for (int i = 0; i < 4 * DEPTH; ++i) {
      const i64 row = column + 2 * w + i % 2;
      const int m = i / 2 * 8 + 2 * q;
      if (i / 2 >= TILES) phi[w][i / 4].set(i % 4, 0.0f, 0.0f);
      else phi[w][i / 4].set(i % 4, or_zero(a.phi, row, m), or_zero(a.phi, row, m + 1));
    }

  float dphi[WORDS][TILES][4] = {};
  _Pragma("unroll 1")
  for (i64 first = 16 * i64(share); first < a.tokens; first += 16 * a.shares) {
    const auto token = [&](int r) { return first + 2 * q + r % 2 + r / 2 * 8; };
    Pack<T, VEC> x[4];
    UNROLL for (int r = 0; r < 4; ++r)
      x[r] = load_vector<VEC>(a.x, a.x.row(token(r)), column, token(r) < a.tokens ? left : 0);
    const i64 ahead = first + 16 * A::AHEAD * a.shares + lane / 2;
    const i64 middle = start + lane % 2 * 4 * VEC;
    if (A::AHEAD && ahead < a.tokens && middle < a.cols)
      prefetch_l2(a.x.row(ahead) + middle * a.x.step(decltype(a.x)::rank - 1));
    const float* tile = a.g.data + first * 8 * TILES;

    if constexpr (PRESENT(a.dx)) UNROLL for (int side = 0; side < 2; ++side) {
      float sums[WORDS][4] = {};
      UNROLL for (int d = 0; d < DEPTH; ++d) {
        Pieces<3, 2> slopes{};
        UNROLL for (int t = 2 * d; t < smaller(2 * d + 2, TILES); ++t) {
          const auto pair = Pack<float, 2>::load(tile + 8 * ((8 * side + g) * TILES + t) + 2 * q);
          slopes.set(t % 2, pair[0], pair[1]);
        }
        UNROLL for (int w = 0; w < WORDS; ++w) multiply(sums[w], phi[w][d], slopes);
      }
      const auto decay = Pack<float, 2>::load(a.decay.at(token(2 * side)));
      UNROLL for (int r = 2 * side; r < 2 * side + 2; ++r) {
        float dx[VEC];
        UNROLL for (int j = 0; j < VEC; ++j)
          dx[j] = fmaf(decay[r % 2], x[r][j], sums[j / 2][j % 2 * 2 + r % 2]);
        if (token(r) < a.tokens) store_vector(a.dx, a.dx.row(token(r)), column, left, dx);
      }
    }

    if constexpr (PRESENT(a.dphi)) {
      Pieces<PIECES<T>, 4> u[WORDS];
      UNROLL for (int w = 0; w < WORDS; ++w)
        UNROLL for (int i = 0; i < 4; ++i)
          u[w].set(i, x[i / 2 * 2], 2 * w + i % 2, x[i / 2 * 2 + 1], 2 * w + i % 2);
      UNROLL for (int t = 0; t < TILES; ++t) {
        Pieces<3, 2> slopes;
        UNROLL for (int side = 0; side < 2; ++side) {
          const float* pair = tile + 8 * ((8 * side + 2 * q) * TILES + t) + g;
          slopes.set(side, pair[0], pair[8 * TILES]);
        }
        UNROLL for (int w = 0; w < WORDS; ++w) {
          float sums[4] = {};  // tensor cores truncate, so the long sum is kept outside them
          multiply(sums, u[w], slopes);
          UNROLL for (int i = 0; i < 4; ++i) dphi[w][t][i] += sums[i];
        }
      }
    }
  }

  if constexpr (PRESENT(a.dphi))
    UNROLL for (int j = 0; j < VEC; ++j)
      UNROLL for (int t = 0; t < TILES; ++t) {
        const float* sums = dphi[j / 2][t] + j % 2 * 2;
        const auto pair = Pack<float, 2>::of({sums[0], sums[1]});
        if (j < left) pair.store(a.dphi.at(share, column + j, 8 * t + 2 * q));
      }
}

// dphi = the sum of partials[share], which are few and large.
KERNEL(mhc_add_shares) {
  const i64 index = i64(blockIdx.x) * A::THREADS + threadIdx.x, row = index / A::COLUMNS;
  if (row >= a.dphi.shape[0]) return;
  float sum = 0.0f;
  _Pragma("unroll 8")
  for (int share = 0; share < a.partials.shape[0]; ++share)
    sum += *a.partials.at(share, row, index % A::COLUMNS);
  store_float(a.dphi.at(row, index % A::COLUMNS), sum);
}
