// FP8. A block of values is stored as one float32 scale and an E4M3 code for each:
//
//   scale = max(peak / 448, 2^-80),  code = E4M3(x / scale),  x ~ code * scale
//
// The peak is the largest finite magnitude. E4M3 has no infinity, so one becomes NaN. Divisions
// are IEEE's, and the least scale makes a subnormal x zero whether or not it is flushed. For the
// product's operands the scale is rounded up to a power of two, which makes dividing one multiply.
#include "pack.cuh"
#include "ptx/fp8.cuh"

constexpr u32 E4M3_NAN = 0x7f;
constexpr int FP8_BLOCK = 128;  // terms that share a scale in the product

// For x >= 0. Adding 2^20 times its power of two leaves three bits after the point, rounded.
DEVICE u32 to_e4m3(float x) {
  x = fminf(fmaxf(x, 0.0f), 448.0f);
  const u32 exponent = larger(__float_as_uint(x) >> 23 & 255, 121u), shift = (exponent + 20) << 23;
  return __float_as_uint(x + __uint_as_float(shift)) - shift + 8 * (exponent - 121);
}

DEVICE float from_e4m3(u32 byte) {
  const u32 bits = byte & 0x7f;
  const float m = bits < 8 ? bits * 0x1p-9f : __uint_as_float((bits + 120 * 8) << 20);
  return bits == E4M3_NAN ? not_a_number() : byte & 0x80 ? -m : m;
}

// An infinity becomes NaN, which fmaxf passes over.
DEVICE float finite_or_nan(float x) { return fmaf(x, 0.0f, x); }
DEVICE float raised_peak(float peak, float x) { return fmaxf(peak, fabsf(finite_or_nan(x))); }
DEVICE float scale_for(float peak) { return fmaxf(peak / 448.0f, 0x1p-80f); }

// 448 is 1.75 * 2^8, and a fraction above 0.75 carries.
DEVICE float power_for(float peak) { return __uint_as_float(larger(int((__float_as_uint(peak) + 0x1fffff) >> 23) - 8, 127 - 80) << 23); }
DEVICE float inverse_of_power(float power) { return __uint_as_float((254 << 23) - __float_as_uint(power)); }

// x / scale, correctly rounded wherever its code is not zero. An infinity gives NaN.
DEVICE float divided(float x, float scale, float inverse) {
  const float guess = x * inverse;
  return fmaf(-fmaf(guess, scale, -x), inverse, guess);
}

// N neighbouring codes, for N of 4, 8 or 16.
template <int N>
struct Codes {
  Words<N / 4> raw;

  // Of value(0) to value(N - 1).
  template <class Value>
  static DEVICE Codes of(Value value, float scale) { return of(value, scale, 1.0f / scale); }

  template <class Value>
  static DEVICE Codes of(Value value, float scale, float inverse) {
    return of([&](int j) { return divided(value(j), scale, inverse); });
  }

  // Of values that are scaled already, and not infinite.
  template <class Value>
  static DEVICE Codes of(Value value) {
    Codes codes{};
    UNROLL for (int j = 0; j < N; j += 2) {
      const float low = value(j), high = value(j + 1);
#if __CUDA_ARCH__ >= 890
      const u32 pair = round_pair_e4m3(low, high);
#else
      const auto code = [](float x) {
        return x != x ? E4M3_NAN : to_e4m3(fabsf(x)) | __float_as_uint(x) >> 31 << 7;
      };
      const u32 pair = code(low) | code(high) << 8;
#endif
      codes.raw.word[j / 4] |= pair << j % 4 * 8;
    }
    return codes;
  }

  DEVICE float operator[](int j) const {
#if __CUDA_ARCH__ >= 890
    const u32 halves = e4m3_pair_to_halves(u16(raw.word[j / 4] >> j % 4 / 2 * 16));
    return to_float(half{u16(halves >> j % 2 * 16)});
#else
    return from_e4m3(raw.word[j / 4] >> j % 4 * 8);
#endif
  }

  // Each times scale(j), rounded to T.
  template <class T, class Scale>
  DEVICE Pack<T, N> scaled(Scale scale) const {
    float values[N];
    UNROLL for (int j = 0; j < N; ++j) values[j] = (*this)[j] * scale(j);
    return Pack<T, N>::of(values);
  }

  // These two are like load_some and store_some.
  template <class Source>
  static DEVICE Codes load(const Source& array, const u8* from, i64 count) {
    if (Source::access == Access::aligned && count >= N)
      return {*reinterpret_cast<const Words<N / 4>*>(from)};
    Codes codes{};
    UNROLL for (int j = 0; j < N; ++j)
      if (j < count) codes.raw.word[j / 4] |= u32(from[j * array.step(Source::rank - 1)]) << j % 4 * 8;
    return codes;
  }

  template <class Target>
  DEVICE void store(const Target& array, u8* to, i64 count) const {
    if (Target::access == Access::aligned && count >= N)
      return store_words(reinterpret_cast<Words<N / 4>*>(to), raw);
    UNROLL for (int j = 0; j < N; ++j)
      if (j < count) to[j * array.step(Target::rank - 1)] = u8(raw.word[j / 4] >> j % 4 * 8);
  }
};
