// The passes around a dense layer's cuBLAS products.
#include "rows.cuh"

// y = sums + either a bias or an addend, rounded once. `sums` is a float32 product.
//
// Bytes  sums and any addend in, y out.
KERNEL(linear_add_bias) {
  for (Row<A> row(a); row.more(); row.next())
    row.each([](float sum, float bias, float addend, float& y) {
      y = sum + (PRESENT(a.addend) ? addend : bias);
    }, row.read(a.sums), row.read(a.bias), row.read(a.addend), row.write(a.y));
}

// dbias = sum_rows(dy).
//
// Bytes  dy in.
KERNEL(bias_gradient) {
  Row<A> row(a);
  auto dbias = row.total(a.dbias);
  for (; row.more(); row.next())
    row.each([](float dy, float& dbias) { dbias += dy; }, row.read(a.dy), dbias);
  row.finish(dbias);
}
