// cu_seqlens: the offsets of sequences that are packed into one row.
#include "numbers.cuh"

// Reports the offsets that don't rise from 0 to `total`, and says whether this thread found one.
template <int THREADS, class Offsets, class Flag>
DEVICE bool finds_bad_offset(const Offsets& offsets, i64 total, const Flag& flag) {
  bool bad = false;
  for (i64 n = threadIdx.x; n < offsets.shape[0]; n += THREADS) {
    const i64 offset = *offsets.at(n);
    const bool rises = n == 0 ? offset == 0 : offset >= *offsets.at(n - 1);
    if (!rises || (n == offsets.shape[0] - 1 && offset != total)) bad = true, report(flag, offset);
  }
  return bad;
}
