// Host twin of corekernels/cuda/ptx/fp4.cuh.
#include "types.cuh"

inline u32 round_e2m1(float x) {
  if (x != x) return 7;
  const float m = fabsf(x);
  const u32 code = (m > .25f) + (m >= .75f) + (m > 1.25f) + (m >= 1.75f) + (m > 2.5f) +
                   (m >= 3.5f) + (m > 5.0f);
  return code | __float_as_uint(x) >> 31 << 3;
}

inline u32 round_pair_e2m1(float low, float high) {
  return round_e2m1(low) | round_e2m1(high) << 4;
}
