// y = x + scale * branch, rounded as two separate steps would. An absent x is 0.
//
// Bytes  x and branch in, y out.
#include "rows.cuh"

KERNEL(add) {
  for (Row<A> row(a); row.more(); row.next())
    row.each([&](float x, float branch, float& y) { y = x + rounded<ITEM(a.branch)>(a.scale * branch); },
             row.read(a.x), row.read(a.branch), row.write(a.y));
}
