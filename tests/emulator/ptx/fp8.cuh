// Host twins of corekernels/cuda/ptx/fp8.cuh.
#include "types.cuh"

extern "C" float emu_e4m3(u8 code);

inline u32 round_e4m3(float x) {
  if (x != x) return 0x7f;
  u32 code = 0;
  for (u32 bit = 64; bit; bit /= 2) {
    const float middle = (emu_e4m3(code + bit - 1) + emu_e4m3(code + bit)) / 2;
    if (fabsf(x) > middle || (fabsf(x) == middle && bit > 1)) code += bit;
  }
  return code | __float_as_uint(x) >> 31 << 7;
}

inline u32 round_pair_e4m3(float low, float high) { return round_e4m3(low) | round_e4m3(high) << 8; }

inline u32 e4m3_pair_to_halves(u16 pair) {
  const auto widen = [](u8 code) { return u32(__builtin_bit_cast(u16, _Float16(emu_e4m3(code)))); };
  return widen(pair) | widen(pair >> 8) << 16;
}

inline Words<2> e4m3_word_to_halves(u32 codes) { return {e4m3_pair_to_halves(codes), e4m3_pair_to_halves(codes >> 16)}; }

template <class T>
inline u32 larger_magnitudes(T, u32 peak, u32 x) {
  const auto of = [&](u32 mask) { return (peak & mask) > (x & mask) ? peak & mask : x & mask; };
  return of(0x7fff) | of(0x7fff0000);
}
