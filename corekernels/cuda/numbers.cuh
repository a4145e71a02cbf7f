// Conversions and the functions that several ops need. Arithmetic is always float32.
#include "ptx/basic.cuh"

constexpr float LOG2_E = 1.4426950408889634f;
constexpr float LN_2 = 0.6931471805599453f;
constexpr float FLOAT_MAX = 3.402823466e38f;

DEVICE float infinity() { return __uint_as_float(0x7f800000u); }
DEVICE float not_a_number() { return __uint_as_float(0x7fffffffu); }

template <class T> DEVICE constexpr T smaller(T a, T b) { return b < a ? b : a; }
template <class T> DEVICE constexpr T larger(T a, T b) { return a < b ? b : a; }

DEVICE float to_float(bf16 x) { return __uint_as_float(u32(x.bits) << 16); }
template <class T> DEVICE float to_float(T x) { return float(x); }

template <class T>
DEVICE T from_float(float x) {
  if constexpr (same<T, bf16> || same<T, half>) return T{u16(round_pair(T{}, x, 0.0f))};
  else return T(x);
}

// x as it would be after a trip through an array of T.
template <class T> DEVICE float rounded(float x) { return to_float(from_float<T>(x)); }

template <class T> DEVICE void store_float(T* to, float x) { *to = from_float<T>(x); }

// The index-th element of an array that may be absent.
template <class Source>
DEVICE float value_or(const Source& array, i64 index, float otherwise) {
  if constexpr (Source::access == Access::absent) return otherwise;
  else return to_float(*array.element(index));
}

DEVICE float fast_exp(float x) { return fast_exp2(x * LOG2_E); }
DEVICE float sigmoid(float x) { return fast_reciprocal(1.0f + fast_exp2(x * -LOG2_E)); }

// Tells the host of a bad index, through the flag that Plan.error_flag gives.
template <class Flag>
DEVICE void report(const Flag& flag, i64 value) {
  volatile i64* words = flag.data;
  words[1] = value;
  words[0] = 1;
}
