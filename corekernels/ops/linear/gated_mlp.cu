// The epilogues of a gated MLP. Every value is rounded where separate ops would round it.
//
//   forward   gate = x Wg^T,  up = x Wu^T,  h = f(gate) * up
//   backward  dh = dy Wd,  dgate = dh * up * f',  dup = dh * f,  and h again for Wd's gradient
//
// Bytes  With B the size of h, beside the operands: forward B, or 3B in training, against 5B for
//        separate passes; backward 5B against 7B.
#include "gates.cuh"
#include "product_dense.cuh"

template <class A>
struct Gating : Staged {
  using P = Pack<typename A::T, 8>;
  static constexpr int LANES = PAIRED_COLUMNS / 8;

  const A& a;
  int own, column;

  DEVICE Gating(const A& a, const Job& job)
      : a(a), own(threadIdx.x % LANES * 8), column(job.column + own) {}

  template <class Sums>
  DEVICE void finish(Row row, Nothing, Sums sums) const {
    const P gate = sums(own), up = sums(PAIRED_COLUMNS + own);
    float f[8], h[8];
    UNROLL for (int j = 0; j < 8; ++j) f[j] = A::GATE::at(gate[j]).value;
    const P value = P::of(f);
    UNROLL for (int j = 0; j < 8; ++j) h[j] = value[j] * up[j];
    const bool exists = row.exists && column < a.h.shape[1];
    store_once(exists, a.h.at(row.index, column), P::of(h).word);
    if constexpr (PRESENT(a.gate)) {
      store_once(exists, a.gate.at(row.index, column), gate.word);
      store_once(exists, a.up.at(row.index, column), up.word);
    }
  }
};

KERNEL(gate_and_up) { HopperProduct<Dense<A>, Gating<A>, A>::run(a); }

template <class A>
struct Ungating : Staged {
  using P = Pack<typename A::T, 8>;
  static constexpr int BATCH = 2;
  struct Fetched { P gate, up; };

  const A& a;
  int own, column;

  DEVICE Ungating(const A& a, const Job& job)
      : a(a), own(threadIdx.x % 32 * 8), column(job.column + own) {}

  DEVICE Fetched fetch(Row row) const {
    const int inside = column < a.gate.shape[1] ? column : 0;
    Fetched known;
    load_once(known.gate.word, a.gate.at(row.index, inside));
    load_once(known.up.word, a.up.at(row.index, inside));
    return known;
  }

  template <class Sums>
  DEVICE void finish(Row row, const Fetched& known, Sums sums) const {
    const P dh = sums(own);
    float f[8], h[8], dgate[8], dup[8];
    UNROLL for (int j = 0; j < 8; ++j) {
      const Activated at = A::GATE::at(known.gate[j]);
      f[j] = at.value, dgate[j] = dh[j] * known.up[j] * at.slope;
    }
    const P value = P::of(f);
    UNROLL for (int j = 0; j < 8; ++j) h[j] = value[j] * known.up[j], dup[j] = dh[j] * value[j];
    const bool exists = row.exists && column < a.gate.shape[1];
    store_once(exists, a.dgate.at(row.index, column), P::of(dgate).word);
    store_once(exists, a.dup.at(row.index, column), P::of(dup).word);
    store_once(exists, a.h.at(row.index, column), P::of(h).word);
  }
};

KERNEL(gate_and_up_gradients) { HopperProduct<Dense<A>, Ungating<A>, A>::run(a); }
