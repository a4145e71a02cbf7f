// The divisor that a caller may give any loss.
#include "numbers.cuh"

// `divisor`, or NaN after reporting it. It may be 0 only if no row is live.
template <class Flag>
DEVICE float checked_divisor(float divisor, bool any_live, const Flag& flag) {
  if (divisor >= (any_live ? 0x1p-126f : 0.0f) && divisor <= FLOAT_MAX) return divisor;
  report(flag, __float_as_uint(divisor));
  return not_a_number();
}
