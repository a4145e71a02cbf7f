// What the kernels of the divergences share.
#include "rows.cuh"

// The entries of `scales`, which hold for a whole batch.
enum { SCALE, PRESCALE };

template <class A>
DEVICE bool is_live(const A& a, i64 row) {
  if constexpr (PRESENT(a.labels)) return *a.labels.element(row) != a.ignore_index;
  else return true;
}
