// LayerNorm over the last axis. standardize.cuh has the formulas.
//
// Bytes  With B the size of x: forward 2B, backward 3B.
// Work   Backward blocks walk many rows, and each writes one partial dweight and dbias.
#include "standardize.cuh"

#undef BEFORE_WAITING
#define BEFORE_WAITING(a) prefetch_x(a, 0)

KERNEL(layer_norm_forward) {
  for (Row<A> row(a); row.more(); row.next()) {
    auto x = row.read(a.x);
    // The parameters are read late, from the cache, so that more rows fit in the registers.
    const Scaling scaling = find_scaling(row, x);
    standardize(row, x, scaling, row.read(a.weight), row.read(a.bias));
  }
}

KERNEL(layer_norm_backward) {
  Row<A> row(a);
  auto dweight = row.total(a.dweight);
  auto dbias = row.total(a.dbias);
  for (; row.more(); row.next()) {
    auto x = row.read(a.x);
    auto dy = row.read(a.dy);
    standardize_backward(row, x, dy, row.read(a.weight), dweight, dbias);
  }
  row.finish(dweight);
  row.finish(dbias);
}
