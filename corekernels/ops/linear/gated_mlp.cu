// The epilogues of a gated MLP.
//
//   forward   gate = x Wg^T,  up = x Wu^T,  h = f(gate) * up
//   backward  dh = dy Wd,  dgate = dh * up * f',  dup = dh * f,  and h again for Wd's gradient
//
// Bytes  With B the size of h, beside the operands: forward B, or 3B in training, against 5B for
//        separate passes; backward 5B against 7B.
#include "gating.cuh"
#include "product_dense.cuh"

// All arrays are laid out like `h`, without gaps. Counted in packs, a place takes 32 bits, and its
// address one instruction.
template <class A>
DEVICE u32 place_of(const A& a, Staged::Row row, u32 column) {
  return u32(row.index) * (u32(a.h.shape[1]) / 8) + column / 8;
}

template <class Array>
DEVICE auto* pack_at(const Array& array, u32 place) { return array.data + 8 * u64(place); }

// The arrays are usually far larger than L2, so they leave it to the operands.
template <class Array, class P>
DEVICE void put(bool exists, const Array& array, u32 place, const P& values) {
  store_once(Eviction::first(), exists, pack_at(array, place), values.word);
}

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
    const P h = gated<typename A::GATE>(gate, up);
    const bool exists = row.exists && column < int(a.h.shape[1]);
    const u32 at = place_of(a, row, column);
    put(exists, a.h, at, h);
    if constexpr (PRESENT(a.gate)) {
      put(exists, a.gate, at, gate);
      put(exists, a.up, at, up);
    }
  }
};

KERNEL(gate_and_up) { HopperProduct<Halving<A, PacedBands>, Gating<A>, A>::run(a); }

template <class A>
struct Ungating : Staged {
  using P = Pack<typename A::T, 8>;
  struct Fetched { P gate, up; };

  const A& a;
  int own, column;

  DEVICE Ungating(const A& a, const Job& job)
      : a(a), own(threadIdx.x % 32 * 8), column(job.column + own) {}

  DEVICE Fetched fetch(Row row) const {
    const u32 at = place_of(a, row, column < int(a.h.shape[1]) ? column : 0);
    Fetched known;
    load_once(Eviction::first(), known.gate.word, pack_at(a.gate, at));
    load_once(Eviction::first(), known.up.word, pack_at(a.up, at));
    return known;
  }

  template <class Sums>
  DEVICE void finish(Row row, const Fetched& known, Sums sums) const {
    const auto found = ungated<typename A::GATE>(known.gate, known.up, sums(own));
    const bool exists = row.exists && column < int(a.h.shape[1]);
    const u32 at = place_of(a, row, column);
    put(exists, a.dgate, at, found.dgate);
    put(exists, a.dup, at, found.dup);
    put(exists, a.h, at, found.h);
  }
};

KERNEL(gate_and_up_gradients) { HopperProduct<Halving<A, PacedBands>, Ungating<A>, A>::run(a); }
