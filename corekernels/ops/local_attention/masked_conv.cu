// The two-dimensional convolutions of multi-token attention, on the causal part of their arrays.
//
//   masked_conv         y[o, i, j] = bias[o] + sum over c, u, v of weight[o, c, u, v] * x[c, I, J]
//                       I = (i * step + u * DILATION + origin) / divisor, and J likewise;
//                       x is 0 where that is no whole number or is outside it
//   masked_conv_weight  dweight[o, c, u, v] = sum of dy[o, i, j] * x[c, I, J] for j <= i,
//                       dbias[o] = sum of dy[o, i, j] for j <= i
//
// Forward has divisor 1. The gradient of x is the same kernel on dy, with the weight flipped and
// transposed, step 1 and the stride as divisor.
//
// Bytes  With B the size of x or y: B/2 for each array read, B/2 for dx, B for y with its zeros.
// Work   A block makes 16 x 64 positions, and skips those past the diagonal. It stages a patch of
//        x as float32, which TAPS_Y x TAPS_X taps share; a larger or strided kernel takes several
//        patches. A thread holds 8 rows of one column for OUTS channels, so a value read from
//        shared memory feeds up to OUTS * TAPS_Y multiplications. Lanes move neighbouring single
//        elements, so that no width or alignment is slower than another.
#include "pack.cuh"
#include "reach.cuh"
#include "reduce.cuh"

constexpr int HEIGHT = 16, WIDTH = 64;  // of a tile
constexpr int STRIP = 8, STRIPS = 4;    // rows of a warp's 32 columns, and such parts in a tile

// Copies ROWS x COLUMNS positions of CHANNELS channels to shared memory. `place(r, c, i, j)` finds
// each in the array or says that it is 0, and `note(channel, value)` sees what is copied.
template <int THREADS, int CHANNELS, int ROWS, int COLUMNS, class Source, class Place, class Note>
DEVICE void stage(float* to, const Source& array, i64 batch, i64 channel, Place place, Note note) {
  constexpr int SIZE = ROWS * COLUMNS, TRIPS = (SIZE + THREADS - 1) / THREADS;
  constexpr int BATCH = smaller(TRIPS, larger(16 / CHANNELS, 1));  // loads in flight together
  const auto* base = array.at(batch, channel);
  _Pragma("unroll 1") for (int first = threadIdx.x; first < SIZE; first += BATCH * THREADS) {
    typename Source::Item values[BATCH][CHANNELS] = {};
    UNROLL for (int b = 0; b < BATCH; ++b) {
      const u32 at = first + b * THREADS;
      int i, j;
      if (!place(at / COLUMNS, at % COLUMNS, i, j) || at >= SIZE) continue;
      const auto* from = base + i * array.stride[2] + j * array.step(3);
      UNROLL for (int c = 0; c < CHANNELS; ++c, from += array.stride[1]) values[b][c] = *from;
    }
    UNROLL for (int b = 0; b < BATCH; ++b)
      if (first + b * THREADS < SIZE) UNROLL for (int c = 0; c < CHANNELS; ++c)
        note(c, to[c * SIZE + first + b * THREADS] = to_float(values[b][c]));
  }
}

// What a tile sees of INS channels of x through one piece of the kernel.
template <class A>
struct Patch {
  static constexpr int ROWS = HEIGHT + (A::TAPS_Y - 1) * A::DILATION_Y;
  static constexpr int COLUMNS = WIDTH + (A::TAPS_X - 1) * A::DILATION_X;
  static constexpr int FLOATS = (A::INS * ROWS * COLUMNS + 3) / 4 * 4;

  // (u, v) is the piece's first tap.
  static DEVICE void fill(const A& a, i64 batch, i64 channel, int top, int left, int u, int v) {
    top = top * int(a.step_y) + u * int(a.dilation_y) + int(a.origin_y);
    left = left * int(a.step_x) + v * int(a.dilation_x) + int(a.origin_x);
    stage<A::THREADS, A::INS, ROWS, COLUMNS>(
        shared_memory<float>(), a.x, batch, channel, [&](int r, int c, int& i, int& j) {
          const int y = top + r * int(a.step_y), x = left + c * int(a.step_x);
          i = y / A::DIVISOR_Y, j = x / A::DIVISOR_X;
          return y % A::DIVISOR_Y == 0 && x % A::DIVISOR_X == 0 && u32(i) < u32(a.x.shape[2]) &&
                 u32(j) < u32(a.x.shape[3]) && (!A::MASK_X || j <= i);
        }, [](int, float) {});
  }

  static DEVICE float at(int channel, int r, int c, int u, int v) {
    return shared_memory<float>()[(channel * ROWS + r + u * A::DILATION_Y) * COLUMNS + c +
                                  v * A::DILATION_X];
  }
};

DEVICE int strip_row(int strip) { return strip / 2 * STRIP; }
DEVICE int strip_column(int strip) { return strip % 2 * 32 + threadIdx.x % 32; }

// Takes the remainder off a flat index.
DEVICE int peel(u32& index, i64 size) {
  const u32 digit = index % u32(size);
  index /= u32(size);
  return digit;
}

template <class A>
DEVICE void clear_tile(const A& a, i64 batch, i64 channel, int top, int left) {
  using T = ITEM(a.y);
  constexpr int VEC = decltype(a.y)::access == Access::aligned ? 16 / sizeof(T) : 1;
  for (int at = threadIdx.x * VEC; at < HEIGHT * WIDTH; at += A::THREADS * VEC) {
    const int i = top + at / WIDTH, j = left + at % WIDTH, room = int(a.y.shape[3]) - j;
    if (i < a.y.shape[2] && room > 0) UNROLL for (int o = 0; o < A::OUTS; ++o) {
      if (room >= VEC) Pack<T, VEC>{}.store(a.y.at(batch, channel + o, i, j));
      else Pack<T, VEC>{}.scatter(a.y.at(batch, channel + o, i, j), 1, 0, room);
    }
  }
}

// weight is (groups, outputs, inputs, rows, columns). Unless x is masked, y is.
KERNEL(masked_conv) {
  constexpr int TAPS = A::TAPS_Y * A::TAPS_X, LOAD = A::OUTS % 4 ? 1 : 4;
  const i64* sizes = a.weight.shape;
  u32 index = blockIdx.x;
  const int out = peel(index, sizes[1] / A::OUTS) * A::OUTS, left = peel(index, a.tiles_x) * WIDTH;
  const int top = peel(index, a.tiles_y) * HEIGHT, group = peel(index, sizes[0]);
  const i64 batch = index, channel = group * sizes[1] + out;
  if (left > last_column(a, top + HEIGHT - 1)) {
    if constexpr (!A::MASK_X) clear_tile(a, batch, channel, top, left);
    return;
  }
  float* weights = shared_memory<float>() + Patch<A>::FLOATS;  // [input][v][u][output]
  const int row = strip_row(threadIdx.x / 32), column = strip_column(threadIdx.x / 32);
  float sums[STRIP][A::OUTS];
  UNROLL for (int o = 0; o < A::OUTS; ++o) {
    const float bias = value_or(a.bias, channel + o, 0.0f);
    UNROLL for (int r = 0; r < STRIP; ++r) sums[r][o] = bias;
  }
  for (int in = 0; in < sizes[2]; in += A::INS)
    for (int u0 = 0; u0 < sizes[3]; u0 += A::TAPS_Y)
      for (int v0 = 0; v0 < sizes[4]; v0 += A::TAPS_X) {
        __syncthreads();
        _Pragma("unroll 3")
        for (u32 at = threadIdx.x; at < A::INS * TAPS * A::OUTS; at += A::THREADS) {
          u32 c = at;
          const int o = peel(c, A::OUTS), u = peel(c, A::TAPS_Y), v = peel(c, A::TAPS_X);
          weights[at] = to_float(*a.weight.at(group, out + o, in + c, u0 + u, v0 + v));
        }
        Patch<A>::fill(a, batch, group * sizes[2] + in, top, left, u0, v0);
        __syncthreads();
        _Pragma("unroll 1") for (int c = 0; c < A::INS; ++c)
          _Pragma("unroll 3") for (int v = 0; v < A::TAPS_X; ++v)
            UNROLL for (int u = 0; u < A::TAPS_Y; ++u)
              UNROLL for (int o = 0; o < A::OUTS; o += LOAD) {
                const int tap = (c * A::TAPS_X + v) * A::TAPS_Y + u;
                const auto w = Pack<float, LOAD>::load(weights + tap * A::OUTS + o);
                UNROLL for (int r = 0; r < STRIP; ++r) {
                  const float x = Patch<A>::at(c, row + r, column, u, v);
                  UNROLL for (int n = 0; n < LOAD; ++n)
                    sums[r][o + n] = fmaf(w[n], x, sums[r][o + n]);
                }
              }
      }
  const int j = left + column;
  if (j >= a.y.shape[3]) return;
  UNROLL for (int r = 0; r < STRIP; ++r) {
    const int i = top + row + r;
    auto* to = a.y.at(batch, channel, i, j);
    if (i < a.y.shape[2]) UNROLL for (int o = 0; o < A::OUTS; ++o, to += a.y.stride[1])
      store_float(to, A::MASK_X || j <= i ? sums[r][o] : 0.0f);
  }
}

// A block takes one piece of the weight, with a warp for each input, and every `slices`-th tile.
// dweight is (partial sums, groups, outputs, inputs, rows, columns).
KERNEL(masked_conv_weight) {
  constexpr int SHARERS = A::THREADS / 32 / A::INS;  // warps that have the same input
  const i64* sizes = a.dweight.shape + 1;
  u32 index = blockIdx.x;
  const int v0 = peel(index, sizes[4] / A::TAPS_X) * A::TAPS_X;
  const int u0 = peel(index, sizes[3] / A::TAPS_Y) * A::TAPS_Y;
  const int in = peel(index, sizes[2] / A::INS) * A::INS;
  const int out = peel(index, sizes[1] / A::OUTS) * A::OUTS, group = peel(index, sizes[0]);
  const int slice = index, warp = threadIdx.x / 32, c = warp % A::INS;
  float* dy = shared_memory<float>() + Patch<A>::FLOATS;
  float sums[A::TAPS_Y][A::TAPS_X][A::OUTS] = {}, bias[A::OUTS] = {};
  for (u32 tile = slice; tile < u32(a.tiles); tile += u32(a.slices)) {
    u32 batch = tile;
    const int left = peel(batch, a.tiles_x) * WIDTH, top = peel(batch, a.tiles_y) * HEIGHT;
    if (left >= top + HEIGHT) continue;
    __syncthreads();
    Patch<A>::fill(a, batch, group * sizes[2] + in, top, left, u0, v0);
    stage<A::THREADS, A::OUTS, HEIGHT, WIDTH>(
        dy, a.dy, batch, group * sizes[1] + out, [&](int r, int c, int& i, int& j) {
          i = top + r, j = left + c;
          return i < int(a.dy.shape[2]) && j < int(a.dy.shape[3]) && j <= i;
        }, [&](int o, float value) { bias[o] += value; });
    __syncthreads();
    _Pragma("unroll 1") for (int strip = warp / A::INS; strip < STRIPS; strip += SHARERS) {
      const int row = strip_row(strip), column = strip_column(strip);
      UNROLL for (int r = 0; r < STRIP; ++r) UNROLL for (int o = 0; o < A::OUTS; ++o) {
        const float g = dy[(o * HEIGHT + row + r) * WIDTH + column];
        UNROLL for (int u = 0; u < A::TAPS_Y; ++u) UNROLL for (int v = 0; v < A::TAPS_X; ++v)
          sums[u][v][o] = fmaf(g, Patch<A>::at(c, row + r, column, u, v), sums[u][v][o]);
      }
    }
  }
  const int part = slice * SHARERS + warp / A::INS;
  const bool leads = threadIdx.x % 32 == 0;
  UNROLL for (int o = 0; o < A::OUTS; ++o) {
    UNROLL for (int u = 0; u < A::TAPS_Y; ++u) UNROLL for (int v = 0; v < A::TAPS_X; ++v) {
      const float sum = warp_reduce(sums[u][v][o]);
      if (leads) *a.dweight.at(part, group, out + o, in + c, u0 + u, v0 + v) = sum;
    }
    if constexpr (PRESENT(a.dbias)) {
      const float sum = warp_reduce(bias[o]);
      if (leads && in + u0 + v0 == 0)
        *a.dbias.at(slice * (A::THREADS / 32) + warp, group * sizes[1] + out + o) = sum;
    }
  }
}
