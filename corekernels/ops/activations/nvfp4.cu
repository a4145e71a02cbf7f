// NVFP4: 4-bit E2M1 codes with one E4M3 scale for each group of 16 columns.
//
//   quantise    y = round(silu(gate) * up),  s = E4M3(G * (max|y| * (1/6)))
//               code = E2M1(y * (1 / (s * (1/G)))),  with G the expert's global scale
//   dequantise  y = code * (s / G)
//
// `codes` is [expert, row, byte]. `scales` is [expert, row / 128, group / 4, row % 32,
// row % 128 / 32, group % 4]. Every division is IEEE's, so the bytes are those of the formula.
//
// Bytes  For each live element: two inputs, half a byte of code and 1/16 of a scale.
// Work   A thread quantises one group at a time, so nothing is shuffled. An expert's blocks stride
//        over its live rows, whose number only the device knows.
#include "fp8.cuh"
#include "gates.cuh"
#include "ptx/fp4.cuh"

constexpr int GROUP = 16, TILE_ROWS = 128;

// Eight codes, the first in the low bits.
DEVICE u32 to_e2m1(const float* values) {
  u32 word = 0;
#if __CUDA_ARCH__ == 1000
  UNROLL for (int j = 0; j < 8; j += 2) word |= round_pair_e2m1(values[j], values[j + 1]) << 4 * j;
#else
  // The code of a magnitude m is min(2m, m + 2, m/2 + 4, 7), rounded to the nearest even integer.
  // Adding 2^23 does that rounding and leaves the integer in the low bits.
  constexpr float SHIFT = 8388608.0f;
  UNROLL for (int j = 0; j < 8; ++j) {
    const float m = fabsf(values[j]);
    const float code = fminf(fminf(fmaf(m, 2.0f, SHIFT), m + (SHIFT + 2)),
                             fminf(fmaf(m, 0.5f, SHIFT + 4), SHIFT + 7));
    word = __funnelshift_r(word, __float_as_uint(code) | (__float_as_uint(values[j]) >> 28 & 8), 4);
  }
#endif
  return word;
}

DEVICE float from_e2m1(u32 code) {
  const u32 doubled = 0xc8643210u >> 4 * (code & 7) & 15;
  return __uint_as_float(__float_as_uint(0.5f * doubled) | (code & 8) << 28);
}

template <class A>
DEVICE i64 live_rows(const A& a, u32 expert) {
  const i64 rows = a.codes.shape[1];
  if constexpr (PRESENT(a.counts)) return smaller(larger<i64>(*a.counts.at(expert), 0), rows);
  else return rows;
}

// An expert's global scale, or NaN if it is out of range.
template <class A>
DEVICE float checked_global_scale(const A& a, u32 expert, bool reports) {
  const float global = *a.global_scale.at(expert);
  if (global >= 0x1p-126f && global <= FLOAT_MAX) return global;
  if (reports) report(a.flag, __float_as_uint(global));
  return not_a_number();
}

template <class Scales>
DEVICE auto scale_at(const Scales& scales, u32 expert, u32 row, u32 group) {
  return scales.at(expert, row / TILE_ROWS, group / 4, row % 32, row % TILE_ROWS / 32, group % 4);
}

template <class Source>
DEVICE auto load_group(const Source& x, u32 expert, u32 row, u32 group) {
  using P = Pack<typename Source::Item, GROUP>;
  const auto* from = x.at(expert, row, i64(group) * GROUP);
  if constexpr (Source::access == Access::aligned) return P::load(from);
  else return P::gather(from, x.step(2), GROUP);
}

// Returns the group's scale.
template <class T>
DEVICE u32 quantise(const Pack<T, GROUP>& gate, const Pack<T, GROUP>& up, float global,
                    float inverse_global, Words<2>& codes) {
  float y[GROUP];
  UNROLL for (int j = 0; j < GROUP; ++j) y[j] = Silu::at(gate[j]).value * up[j];
  const auto narrow = Pack<T, GROUP>::of(y);
  // fmaxf drops a NaN; zero times a NaN or infinity does not.
  float peak = 0.0f, poison = global * 0.0f;
  UNROLL for (int j = 0; j < GROUP; ++j) {
    peak = fmaxf(peak, fabsf(narrow[j]));
    poison = fmaf(narrow[j], 0.0f, poison);
  }
  const u32 scale = to_e4m3(global * (peak * (1.0f / 6)));
  const float factor = scale ? 1.0f / (from_e4m3(scale) * inverse_global) : 0.0f;
  UNROLL for (int j = 0; j < GROUP; ++j) y[j] = narrow[j] * factor;
  codes = {{to_e2m1(y), to_e2m1(y + 8)}};
  return poison == 0.0f ? scale : E4M3_NAN;
}

KERNEL(silu_and_mul_nvfp4) {
  const u32 expert = blockIdx.x / u32(a.blocks_each);
  const u32 first = (blockIdx.x - expert * u32(a.blocks_each)) * A::THREADS + threadIdx.x;
  const u32 leap = u32(a.blocks_each) * A::THREADS;
  const u32 rows = a.codes.shape[1], groups = a.codes.shape[2] / 8;
  const u32 padded_rows = a.scales.shape[1] * TILE_ROWS, padded_groups = a.scales.shape[2] * 4;
  const u32 live = live_rows(a, expert);
  const float global = checked_global_scale(a, expert, live > 0 && first == 0);
  const float inverse_global = 1.0f / global;

  // Tiles of scales with no live row are cleared 16 bytes at a time, if nothing else is to do.
  constexpr bool CLEAR = A::DENSE_SCALES && !A::ZERO_MASKED;
  const u32 end = (CLEAR ? (live + TILE_ROWS - 1) / TILE_ROWS * TILE_ROWS : padded_rows);
  for (u32 i = first; i < end * padded_groups; i += leap) {
    const u32 row = i / padded_groups, group = i - row * padded_groups;
    Words<2> codes{};
    u32 scale = 0;
    if (row < live && group < groups)
      scale = quantise(load_group(a.gate, expert, row, group), load_group(a.up, expert, row, group),
                       global, inverse_global, codes);
    *scale_at(a.scales, expert, row, group) = u8(scale);
    if (row < (A::ZERO_MASKED ? rows : live) && group < groups) {
      u8* to = a.codes.at(expert, row, i64(group) * 8);
      if constexpr (A::DENSE_CODES) *reinterpret_cast<Words<2>*>(to) = codes;
      else UNROLL for (int j = 0; j < 8; ++j)
        to[j * a.codes.step(2)] = u8(codes.word[j / 4] >> j % 4 * 8);
    }
  }
  if constexpr (CLEAR)
    for (u32 i = end * padded_groups / 16 + first; i < padded_rows * padded_groups / 16; i += leap)
      reinterpret_cast<Words<4>*>(a.scales.at(expert))[i] = {};
}

// A thread makes eight elements.
KERNEL(dequantize_nvfp4) {
  using P = Pack<ITEM(a.y), 8>;
  const u32 expert = blockIdx.x / u32(a.blocks_each), words = a.codes.shape[2] / 4;
  const u32 i = (blockIdx.x - expert * u32(a.blocks_each)) * A::THREADS + threadIdx.x;
  const u32 row = i / words, at = i - row * words;
  if (row >= a.codes.shape[1]) return;
  float y[8] = {};
  if (row < live_rows(a, expert)) {
    const u8* from = a.codes.at(expert, row, i64(at) * 4);
    u32 word = 0;
    if constexpr (A::DENSE_CODES) word = *reinterpret_cast<const u32*>(from);
    else UNROLL for (int j = 0; j < 4; ++j) word |= u32(from[j * a.codes.step(2)]) << 8 * j;
    const float scale = from_e4m3(*scale_at(a.scales, expert, row, at / 2));
    const float factor = scale / checked_global_scale(a, expert, i == 0);
    UNROLL for (int j = 0; j < 8; ++j) y[j] = from_e2m1(word >> 4 * j) * factor;
  }
  auto* to = a.y.at(expert, row, i64(at) * 8);
  if constexpr (decltype(a.y)::access == Access::aligned) P::of(y).store(to);
  else P::of(y).scatter(to, a.y.step(2), 0, 8);
}
