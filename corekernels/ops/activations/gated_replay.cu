// A gated activation's gradients together with its result, for a caller that did not keep it.
//
//   y = f(gate) * up,  dgate = dy * up * f',  dup = dy * f,  with f rounded to up's dtype
//
// Bytes  With B the size of y: 6B, against 8B for a forward and a backward.
#include "gates.cuh"
#include "rows.cuh"

KERNEL(gated_replay) {
  for (Row<A> row(a); row.more(); row.next())
    row.each([&](float gate, float up, float dy, float& y, float& dgate, float& dup) {
      const Activated f = A::GATE::at(gate);
      const float value = rounded<ITEM(a.up)>(f.value);
      y = value * up;
      dgate = dy * up * f.slope;
      dup = dy * value;
    }, row.read(a.gate), row.read(a.up), row.read(a.dy), row.write(a.y), row.write(a.dgate),
       row.write(a.dup));
}
