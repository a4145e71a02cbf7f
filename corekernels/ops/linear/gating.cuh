// Eight columns of a gated MLP's activation. Every value is rounded where separate ops would round it.
#include "gates.cuh"
#include "pack.cuh"

template <class Gate, class P>
DEVICE P gated(const P& gate, const P& up) {
  float f[8], h[8];
  UNROLL for (int j = 0; j < 8; ++j) f[j] = Gate::at(gate[j]).value;
  const P value = P::of(f);
  UNROLL for (int j = 0; j < 8; ++j) h[j] = value[j] * up[j];
  return P::of(h);
}

template <class P>
struct Ungated { P dgate, dup, h; };

template <class Gate, class P>
DEVICE Ungated<P> ungated(const P& gate, const P& up, const P& dh) {
  float f[8], h[8], dgate[8], dup[8];
  UNROLL for (int j = 0; j < 8; ++j) {
    const Activated at = Gate::at(gate[j]);
    f[j] = at.value, dgate[j] = dh[j] * up[j] * at.slope;
  }
  const P value = P::of(f);
  UNROLL for (int j = 0; j < 8; ++j) h[j] = value[j] * up[j], dup[j] = dh[j] * value[j];
  return {P::of(dgate), P::of(dup), P::of(h)};
}
