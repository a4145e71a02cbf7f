// y = x * factor * other_factor, between any floating dtypes and strides. An absent factor is 1,
// and an absent x is 0.
//
// Bytes  x in, y out; none if y is x and the factors come to 1.
#include "rows.cuh"

KERNEL(copy) {
  const float factor = value_or(a.factor, 0, 1.0f) * value_or(a.other_factor, 0, 1.0f);
  if (factor == 1.0f && static_cast<const void*>(a.x.data) == a.y.data) return;
  for (Row<A> row(a); row.more(); row.next())
    row.each([&](float x, float& y) { y = x * factor; }, row.read(a.x), row.write(a.y));
}
