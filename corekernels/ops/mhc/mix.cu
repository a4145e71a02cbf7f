// Mixes the streams of each token: y[o] = sum_i(h[o, i] * x[i]) + h_post[o] * f, where the last
// term may be absent. x has STREAMS rows for each token and y has OUTPUTS.
//
//   backward  dx[i] = sum_o(h[o, i] * dy[o]),  dh[o, i] = dot(dy[o], x[i]),  and the same for f
//
// Bytes  Forward reads x and f and writes y. Backward reads x, f and dy and writes dx and df.
// Work   Forward, a thread takes one vector of every stream. Backward, LANES threads walk along a
//        token and keep their parts of dh in registers. Both take CHUNK rows or columns of h at a
//        time; with more streams than that, backward reads dy again from the cache.
#include "reduce.cuh"
#include "vectors.cuh"

// Row `index` of a token's matrix, which is the array's last two axes.
template <class Source, int LEAD = Source::rank - 2>
DEVICE auto row_of(const Source& array, i64 token, int index) {
  if constexpr (Source::access == Access::absent) return array.data;
  else return array.template unravel<LEAD>(token) + index * array.step(LEAD);
}

template <class Source>
DEVICE float entry(const Source& array, i64 token, int row, int column) {
  if constexpr (Source::access == Access::absent) return 0.0f;
  else return to_float(row_of(array, token, row)[column * array.step(Source::rank - 1)]);
}

template <class Target>
DEVICE void store_entry(const Target& array, i64 token, int row, int column, float value) {
  if constexpr (Target::access != Access::absent)
    store_float(row_of(array, token, row) + column * array.step(Target::rank - 1), value);
}

KERNEL(mhc_mix_forward) {
  constexpr int N = A::STREAMS, VEC = A::VEC;
  const u32 group = blockIdx.x / u32(a.parts), part = blockIdx.x - group * u32(a.parts);
  const i64 token = i64(group) * (A::THREADS / A::LANES) + threadIdx.x / A::LANES;
  const i64 column = (i64(part) * A::LANES + threadIdx.x % A::LANES) * VEC;
  if (token >= a.tokens || column >= a.cols) return;
  const i64 left = columns_left<VEC, A::WHOLE>(column, a.cols);

  Pack<ITEM(a.x), VEC> x[N];
  UNROLL for (int i = 0; i < N; ++i)
    x[i] = load_vector<VEC>(a.x, row_of(a.x, token, i), column, left);
  const auto f = load_vector<VEC>(a.f, row_of(a.f, token, 0), column, left);
  _Pragma("unroll 1")
  for (int first = 0; first < A::OUTPUTS; first += A::CHUNK) {
    float h[A::CHUNK][N], h_post[A::CHUNK];
    UNROLL for (int k = 0; k < A::CHUNK; ++k) {
      const int o = smaller(first + k, A::OUTPUTS - 1);
      UNROLL for (int i = 0; i < N; ++i) h[k][i] = entry(a.h, token, o, i);
      h_post[k] = entry(a.h_post, token, o, 0);
    }
    UNROLL for (int k = 0; k < A::CHUNK; ++k) {
      float y[VEC];
      UNROLL for (int j = 0; j < VEC; ++j) {
        y[j] = PRESENT(a.f) ? h_post[k] * f[j] : 0.0f;
        UNROLL for (int i = 0; i < N; ++i) y[j] = fmaf(h[k][i], x[i][j], y[j]);
      }
      if (first + k < A::OUTPUTS) store_vector(a.y, row_of(a.y, token, first + k), column, left, y);
    }
  }
}

// For one vector of one input stream: its gradient, and its share of a column of dh.
template <class X, class Dy, int OUTPUTS, int VEC>
DEVICE void pull_back(const X& x, const Dy (&dy)[OUTPUTS], const float (&h)[OUTPUTS],
                      float (&dh)[OUTPUTS], float (&dx)[VEC]) {
  UNROLL for (int j = 0; j < VEC; ++j) {
    dx[j] = 0.0f;
    UNROLL for (int o = 0; o < OUTPUTS; ++o)
      dx[j] = fmaf(h[o], dy[o][j], dx[j]), dh[o] = fmaf(x[j], dy[o][j], dh[o]);
  }
}

KERNEL(mhc_mix_backward) {
  constexpr int N = A::STREAMS, OUTPUTS = A::OUTPUTS, CHUNK = A::CHUNK, VEC = A::VEC;
  constexpr int GROUP = A::LANES < 32 ? A::LANES : 32, WARPS = A::LANES / GROUP;
  constexpr int SUMS = (CHUNK + PRESENT(a.f)) * OUTPUTS;
  const int lane = threadIdx.x % A::LANES;
  const i64 index = i64(blockIdx.x) * (A::THREADS / A::LANES) + threadIdx.x / A::LANES;
  const i64 token = smaller(index, a.tokens - 1), cols = index < a.tokens ? a.cols : 0;
  float* slots = shared_memory<float>() + threadIdx.x / A::LANES * WARPS * SUMS;

  _Pragma("unroll 1")
  for (int first = 0; first < N; first += CHUNK) {
    // The last row of h and dh is f's, which goes with the first chunk.
    const bool with_f = PRESENT(a.f) && first == 0;
    float h[CHUNK + 1][OUTPUTS], dh[CHUNK + 1][OUTPUTS] = {};
    UNROLL for (int o = 0; o < OUTPUTS; ++o) {
      UNROLL for (int k = 0; k < CHUNK; ++k)
        h[k][o] = entry(a.h, token, o, smaller(first + k, N - 1));
      h[CHUNK][o] = entry(a.h_post, token, o, 0);
    }
    _Pragma("unroll 1")
    for (i64 column = lane * VEC; column < cols; column += A::LANES * VEC) {
      const i64 left = columns_left<VEC, A::WHOLE>(column, cols);
      Pack<ITEM(a.dy), VEC> dy[OUTPUTS];
      Pack<ITEM(a.x), VEC> x[CHUNK];
      UNROLL for (int o = 0; o < OUTPUTS; ++o)
        dy[o] = load_vector<VEC>(a.dy, row_of(a.dy, token, o), column, left);
      UNROLL for (int k = 0; k < CHUNK; ++k)
        x[k] = load_vector<VEC>(a.x, row_of(a.x, token, smaller(first + k, N - 1)), column, left);
      float dx[VEC];
      if (with_f) {
        const auto f = load_vector<VEC>(a.f, row_of(a.f, token, 0), column, left);
        pull_back(f, dy, h[CHUNK], dh[CHUNK], dx);
        store_vector(a.df, row_of(a.df, token, 0), column, left, dx);
      }
      UNROLL for (int k = 0; k < CHUNK; ++k) {
        pull_back(x[k], dy, h[k], dh[k], dx);
        if (first + k < N) store_vector(a.dx, row_of(a.dx, token, first + k), column, left, dx);
      }
    }

    if (first > 0) __syncthreads();
    UNROLL for (int s = 0; s < SUMS; ++s) {
      const float sum = warp_reduce<GROUP>(dh[s / OUTPUTS][s % OUTPUTS]);
      if (lane % GROUP == 0) slots[lane / GROUP * SUMS + s] = sum;
    }
    __syncthreads();
    for (int s = lane; s < SUMS && index < a.tokens; s += A::LANES) {
      const int k = s / OUTPUTS, o = s % OUTPUTS;
      float sum = 0.0f;
      UNROLL for (int warp = 0; warp < WARPS; ++warp) sum += slots[warp * SUMS + s];
      if (k < CHUNK && first + k < N) store_entry(a.dh, token, o, first + k, sum);
      if (k == CHUNK && with_f) store_entry(a.dh_post, token, o, 0, sum);
    }
  }
}
