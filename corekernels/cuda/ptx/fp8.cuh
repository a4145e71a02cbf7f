// Conversions to and from E4M3, which cards have from Ada on. A pair's first is in the low bits.
#include "types.cuh"

#if __CUDA_ARCH__ >= 890
// To nearest even. Infinities saturate too, and NaN becomes 0x7f.
DEVICE u32 round_pair_e4m3(float low, float high) {
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}

DEVICE u32 e4m3_pair_to_halves(u16 pair) {
  u32 halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
  return halves;
}

DEVICE Words<2> e4m3_word_to_halves(u32 codes) {
  Words<2> halves;
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2;"
      "cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
      : "=r"(halves.word[0]), "=r"(halves.word[1]) : "r"(codes));
  return halves;
}
#endif

// For each half of the words, the larger of `peak` and the magnitude of x, or NaN if either is.
DEVICE u32 larger_magnitudes(bf16, u32 peak, u32 x) {
  asm("{ .reg .b32 t; abs.bf16x2 t, %1; max.NaN.bf16x2 %0, %0, t; }" : "+r"(peak) : "r"(x));
  return peak;
}

DEVICE u32 larger_magnitudes(half, u32 peak, u32 x) {
  asm("{ .reg .b32 t; abs.f16x2 t, %1; max.NaN.f16x2 %0, %0, t; }" : "+r"(peak) : "r"(x));
  return peak;
}
