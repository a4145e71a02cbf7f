// The thin products of LoRA. Each launch serves several parts, whose blocks `a.sizes` counts.
//
// Bytes  The wide matrix of each part, once. It goes from memory straight into the tensor cores'
//        registers: the order of a sum's terms, and of a tile's columns, is ours to choose.
// Work   The warps of a block share a sum, and their results are added in their own order.
#include "pack.cuh"
#include "ptx/mma.cuh"
#include "ptx/stream.cuh"

struct Place { int part; i64 block; };

template <class A>
DEVICE Place place(const A& a) {
  Place at{0, blockIdx.x};
  while (at.block >= a.sizes[at.part]) at.block -= a.sizes[at.part++];
  return at;
}

// to = from * scale, starting at the column `first`, with zeros all around.
KERNEL(lay_out_factors) {
  const auto [part, block] = place(a);
  const auto& from = a.from[part];
  const auto& to = a.to[part];
  const u32 packs = (to.shape[1] + 7) / 8;
  const i64 index = block * A::THREADS + threadIdx.x, row = index / packs, column = index % packs * 8;
  if (row >= to.shape[0]) return;
  float values[8];
  UNROLL for (int j = 0; j < 8; ++j) {
    const i64 own = column + j - a.first[part];
    const bool inside = row < from.shape[0] && own >= 0 && own < from.shape[1];
    values[j] = inside ? to_float(*from.at(row, own)) * a.scale[part] : 0.0f;
  }
  Pack<typename A::T, 8>::of(values).store(to.at(row, column));
}

DEVICE void load_or_zero(u32 (&words)[4], bool exists, const void* from) {
  UNROLL for (int i = 0; i < 4; ++i) words[i] = 0;
  if (exists) load_once(words, from);
}

template <int WARPS, int SIZE>
DEVICE float total(const float (&sums)[WARPS][SIZE], int index) {
  float sum = 0;
  UNROLL for (int warp = 0; warp < WARPS; ++warp) sum += sums[warp][index];
  return sum;
}

// thin[rows, ranks] = wide[rows, terms] factor[ranks, terms]^T, 32 rows to a block.
KERNEL(project_to_ranks) {
  using T = typename A::T;
  constexpr int WARPS = A::THREADS / 32, TILES = A::RANKS / 8, AHEAD = TILES > 2 ? 2 : 4;
  const auto [part, block] = place(a);
  const auto &wide = a.wide[part], &factor = a.factor[part];
  const auto& thin = a.thin[part];
  const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, c = threadIdx.x % 4;
  const i64 top = 32 * block, rows = wide.shape[0];
  const int terms = wide.shape[1], ranks = factor.shape[0];
  float sums[2][TILES][4] = {};
  for (int first = 32 * AHEAD * warp; first < terms; first += 32 * AHEAD * WARPS) {
    u32 x[AHEAD][4][4], f[AHEAD][TILES][4];
    UNROLL for (int i = 0; i < AHEAD; ++i) {
      const int term = first + 32 * i + 8 * c;
      UNROLL for (int h = 0; h < 4; ++h)
        load_or_zero(x[i][h], term < terms, wide.at(smaller(top + 8 * h + g, rows - 1), term));
      UNROLL for (int n = 0; n < TILES; ++n)
        load_or_zero(f[i][n], term < terms && 8 * n < ranks, factor.at(8 * n + g, term));
    }
    UNROLL for (int i = 0; i < AHEAD; ++i) UNROLL for (int m = 0; m < 2; ++m)
      UNROLL for (int k = 0; k < 4; k += 2) {
        const auto &high = x[i][2 * m], &low = x[i][2 * m + 1];
        const u32 left[4] = {high[k], low[k], high[k + 1], low[k + 1]};
        UNROLL for (int n = 0; n < TILES; ++n) mma(T{}, sums[m][n], left, f[i][n][k], f[i][n][k + 1]);
      }
  }
  auto& shares = *shared_memory<float[WARPS][32 * A::RANKS]>();
  UNROLL for (int m = 0; m < 2; ++m) UNROLL for (int n = 0; n < TILES; ++n)
    UNROLL for (int e = 0; e < 4; ++e)
      shares[warp][(16 * m + e / 2 * 8 + g) * A::RANKS + 8 * n + 2 * c + e % 2] = sums[m][n][e];
  __syncthreads();
  for (int at = threadIdx.x; at < 32 * A::RANKS; at += A::THREADS)
    if (top + at / A::RANKS < rows && at % A::RANKS < ranks)
      store_float(thin.at(top + at / A::RANKS, at % A::RANKS), total(shares, at));
}

// The j-th 16 bits of each of two words.
DEVICE u32 pair_of(u32 low, u32 high, int j) {
  return j ? (low >> 16) | (high & 0xffff0000u) : (low & 0xffffu) | (high << 16);
}

// out[ranks, columns] (+)= thin[rows, 16]^T wide[rows, columns], 64 columns to a block.
KERNEL(factor_gradients) {
  using T = typename A::T;
  constexpr int WARPS = A::THREADS / 32, AHEAD = 2;
  const auto [part, block] = place(a);
  const auto &wide = a.wide[part], &thin = a.thin[part];
  const auto& out = a.out[part];
  const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, c = threadIdx.x % 4;
  const i64 rows = wide.shape[0], columns = wide.shape[1], column = 64 * block + 8 * g;
  float sums[8][4] = {};
  for (i64 first = 16 * AHEAD * warp; first < rows; first += 16 * AHEAD * WARPS) {
    u32 x[AHEAD][4][4], u[AHEAD][4];
    UNROLL for (int i = 0; i < AHEAD; ++i) UNROLL for (int h = 0; h < 4; ++h) {
      const i64 row = first + 16 * i + 4 * h + c;
      load_or_zero(x[i][h], row < rows && column < columns, wide.at(row, column));
      u[i][h] = row < rows ? *reinterpret_cast<const u32*>(thin.at(row, 2 * g)) : 0;
    }
    UNROLL for (int i = 0; i < AHEAD; ++i) {
      u32 left[4];
      UNROLL for (int e = 0; e < 4; ++e) left[e] = pair_of(u[i][e / 2 * 2], u[i][e / 2 * 2 + 1], e % 2);
      UNROLL for (int j = 0; j < 8; ++j)
        mma(T{}, sums[j], left, pair_of(x[i][0][j / 2], x[i][1][j / 2], j % 2),
            pair_of(x[i][2][j / 2], x[i][3][j / 2], j % 2));
    }
  }
  constexpr int PITCH = 65;
  auto& shares = *shared_memory<float[WARPS][16 * PITCH]>();
  UNROLL for (int j = 0; j < 8; ++j) UNROLL for (int e = 0; e < 4; ++e)
    shares[warp][(2 * g + e / 2) * PITCH + 8 * (2 * c + e % 2) + j] = sums[j][e];
  __syncthreads();
  const bool dense = out.stride[1] == 1;
  for (int at = threadIdx.x; at < 16 * 64; at += A::THREADS) {
    const int rank = dense ? at / 64 : at % 16, own = dense ? at % 64 : at / 16;
    if (rank >= out.shape[0] || 64 * block + own >= columns) continue;
    auto* const to = out.at(rank, 64 * block + own);
    store_float(to, total(shares, rank * PITCH + own) + (A::ADDS ? to_float(*to) : 0.0f));
  }
}
