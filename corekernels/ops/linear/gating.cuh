// Eight columns of a gated MLP's activation. Every value is rounded where separate ops would round it.
#include "gates.cuh"
#include "pack.cuh"
#include "ptx/hopper.cuh"

template <class T>
DEVICE Pack<T, 8> times(Pack<T, 8> x, const Pack<T, 8>& y) {
  UNROLL for (int w = 0; w < 4; ++w) x.word[w] = multiply_pairs(T{}, x.word[w], y.word[w]);
  return x;
}

template <class Gate, class P>
DEVICE P gated(const P& gate, const P& up) {
  float f[8];
  UNROLL for (int j = 0; j < 8; ++j) f[j] = Gate::at(gate[j]).value;
  return times(P::of(f), up);
}

template <class P>
struct Ungated { P dgate, dup, h; };

template <class Gate, class P>
DEVICE Ungated<P> ungated(const P& gate, const P& up, const P& dh) {
  float f[8], dgate[8];
  UNROLL for (int j = 0; j < 8; ++j) {
    const Activated at = Gate::at(gate[j]);
    f[j] = at.value, dgate[j] = dh[j] * up[j] * at.slope;
  }
  const P value = P::of(f);
  return {P::of(dgate), times(value, dh), times(value, up)};
}
