// Blackwell's conversion to E2M1. Only the sm_100a target has it.
#include "types.cuh"

#if __CUDA_ARCH__ == 1000
// Two values rounded to nearest even and saturated, the first in the low four bits.
DEVICE u32 round_pair_e2m1(float low, float high) {
  u32 pair;
  asm("{ .reg .b8 codes; cvt.rn.satfinite.e2m1x2.f32 codes, %1, %2; cvt.u32.u8 %0, codes; }"
      : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
#endif
