// Checks the pages that each sequence uses, so that the kernels after it can trust them. A sequence
// with a bad one gets the length -1, which makes its result NaN and stops any write.
//
// Work   A block for each sequence.
#include "reduce.cuh"

KERNEL(check_pages) {
  const i64 length = *a.lengths.at(blockIdx.x), end = length + a.tokens;
  const bool fits = length >= 0 && length <= a.pages.shape[1] * a.page_size - a.tokens;
  float bad = 0.0f;
  for (i64 i = threadIdx.x; fits && i * a.page_size < end; i += A::THREADS) {
    const i64 page = *a.pages.at(blockIdx.x, i);
    if (u64(page) >= u64(a.count)) bad = 1.0f, report(a.bad_page, page);
  }
  bad = Reducer<A::THREADS>()(bad);
  if (threadIdx.x > 0) return;
  if (!fits) report(a.bad_length, length);
  *a.checked.at(blockIdx.x) = fits && bad == 0.0f ? length : -1;
}
