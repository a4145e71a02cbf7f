// The epilogues of a gated MLP. Every value is rounded where separate ops would round it.
//
//   forward   gate = x Wg^T,  up = x Wu^T,  h = f(gate) * up
//   backward  dh = dy Wd,  dgate = dh * up * f',  dup = dh * f,  and h again for Wd's gradient
//
// Bytes  With B the size of h, beside the operands: forward B, or 3B in training, against 5B for
//        separate passes; backward 5B against 7B.
#include "gates.cuh"
#include "product_dense.cuh"
#include "ptx/stream.cuh"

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
    if (!row.exists || column >= a.h.shape[1]) return;
    P::of(h).store(a.h.at(row.index, column));
    if constexpr (PRESENT(a.gate))
      gate.store(a.gate.at(row.index, column)), up.store(a.up.at(row.index, column));
  }
};

KERNEL(gate_and_up) { HopperProduct<Dense<A>, Gating<A>, A>::run(a); }

template <class A>
struct Ungating : Staged {
  using P = Pack<typename A::T, 8>;
  struct Fetched { P gate, up; };

  const A& a;
  int own, column;

  // The tile of gate and up is in L2 by the time that its sums are ready.
  DEVICE Ungating(const A& a, const Job& job)
      : a(a), own(threadIdx.x % 32 * 8), column(job.column + own) {
    const u32 bytes = 2 * smaller<int>(a.gate.shape[1] - job.column, TILE_COLUMNS);
    if (A::PREFETCH && threadIdx.x < 128)
      for (int i = threadIdx.x - 32; i < smaller(job.rows, TILE_ROWS); i += 96) {
        prefetch_range(a.gate.at(job.row + i, job.column), bytes);
        prefetch_range(a.up.at(job.row + i, job.column), bytes);
      }
  }

  DEVICE Fetched fetch(Row row) const {
    const int inside = column < a.gate.shape[1] ? column : 0;
    return {P::load(a.gate.at(row.index, inside)), P::load(a.up.at(row.index, inside))};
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
    if (!row.exists || column >= a.gate.shape[1]) return;
    P::of(dgate).store(a.dgate.at(row.index, column));
    P::of(dup).store(a.dup.at(row.index, column));
    P::of(h).store(a.h.at(row.index, column));
  }
};

KERNEL(gate_and_up_gradients) { HopperProduct<Dense<A>, Ungating<A>, A>::run(a); }
