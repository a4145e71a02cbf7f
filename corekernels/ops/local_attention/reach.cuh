// How much of a row of a causal array matters: the columns up to
// floor((row + reach_shift) / reach_rows) * reach_columns + reach_extra.
#include "types.cuh"

template <class A>
DEVICE i64 last_column(const A& a, int row) {
  return u32(row + int(a.reach_shift)) / u32(a.reach_rows) * a.reach_columns + a.reach_extra;
}
