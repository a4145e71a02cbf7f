// y = sums + bias, rounded once. `sums` is a float32 product from cuBLAS.
//
// Bytes  sums in, y out.
#include "rows.cuh"

KERNEL(linear_add_bias) {
  for (Row<A> row(a); row.more(); row.next())
    row.each([](float sum, float bias, float& y) { y = sum + bias; },
             row.read(a.sums), row.read(a.bias), row.write(a.y));
}
