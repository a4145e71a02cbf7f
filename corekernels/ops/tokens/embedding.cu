// y[i] = weight[ids[i]], and dweight[id] = the sum of dy over that id's places, in their order.
//
// Bytes  Forward, the rows in and y out. Backward, dy in and all of dweight out, or if it ADDS only
//        the rows in use.
// Work   A warp takes SPAN columns of a row. Backward sorts nothing: a first kernel finds each id's
//        first and last place, and only the warps of a repeated id search between them.
#include "pack.cuh"
#include "reduce.cuh"

constexpr int PACKS = 4, SPAN = 32 * 8 * PACKS;

struct Stretch {
  i64 row, column;  // this lane's first

  template <class A>
  DEVICE Stretch(const A& a) {
    const i64 warp = i64(blockIdx.x) * (A::THREADS / 32) + threadIdx.x / 32;
    row = warp / a.spans, column = warp % a.spans * SPAN + threadIdx.x % 32 * 8;
  }

  template <class Source, class P>
  DEVICE void load(P (&packs)[PACKS], const Source& x, i64 index) const {
    const i64 room = x.shape[Source::rank - 1] - column, step = x.step(Source::rank - 1);
    const auto* const from = x.row(index) + column * step;
    UNROLL for (int i = 0; i < PACKS; ++i) packs[i] = load_some<8>(x, from + 256 * i * step, room - 256 * i);
  }

  template <class Target, class P>
  DEVICE void store(const P (&packs)[PACKS], const Target& y) const {
    const i64 room = y.shape[Target::rank - 1] - column, step = y.step(Target::rank - 1);
    auto* const to = y.row(row) + column * step;
    UNROLL for (int i = 0; i < PACKS; ++i) store_some(y, to + 256 * i * step, room - 256 * i, packs[i]);
  }
};

KERNEL(embedding) {
  const Stretch own(a);
  if (own.row >= a.tokens) return;
  const i64 id = *a.ids.element(own.row);
  Pack<ITEM(a.y), 8> packs[PACKS];
  if (u64(id) < u64(a.weight.shape[0])) {
    own.load(packs, a.weight, id);
  } else {
    UNROLL for (auto& pack : packs) UNROLL for (u32& word : pack.word) word = 0x7fff7fffu;  // NaN
    if (own.column == 0) report(a.flag, id);
  }
  own.store(packs, a.y);
}

// `places` starts as zeros, and gets (tokens - the first place, the last place + 1) of each id.
KERNEL(embedding_places) {
  const i64 i = i64(blockIdx.x) * A::THREADS + threadIdx.x;
  const i64 id = i < a.tokens ? *a.ids.element(i) : -1;
  if (u64(id) >= u64(a.places.shape[0]) || id == a.padding) return;
  int* const own = reinterpret_cast<int*>(a.places.at(id));
  atomicMax(own, int(a.tokens - i)), atomicMax(own + 1, int(i + 1));
}

KERNEL(embedding_backward) {
  constexpr int AHEAD = 8, BATCH = sizeof(ITEM(a.dy)) == 4 ? 1 : 2;
  const Stretch own(a);
  if (own.row >= a.dweight.shape[0]) return;
  const auto places = *reinterpret_cast<const Words<2>*>(a.places.at(own.row));
  const int first = a.tokens - places.word[0], end = places.word[1], lane = threadIdx.x % 32;
  if (A::ADDS && end == 0) return;
  Pack<ITEM(a.dweight), 8> out[PACKS] = {};
  if constexpr (A::ADDS) own.load(out, a.dweight, own.row);
  float sums[PACKS][8] = {};
  int queued = 0, place = first;  // lane n holds the n-th place that waits
  const auto add_queued = [&] {
    for (int done = 0; done < queued; done += BATCH) {
      Pack<ITEM(a.dy), 8> dy[BATCH][PACKS] = {};
      UNROLL for (int b = 0; b < BATCH; ++b)
        if (const int at = shuffle(place, done + b); done + b < queued) own.load(dy[b], a.dy, at);
      UNROLL for (int b = 0; b < BATCH; ++b) UNROLL for (int j = 0; j < 8 * PACKS; ++j)
        sums[j / 8][j % 8] += dy[b][j / 8][j % 8];
    }
    queued = 0;
  };
  for (i64 start = first; start < end; start += 32 * AHEAD) {
    u32 hits = 0;
    UNROLL for (int i = 0; i < AHEAD; ++i)
      if (const i64 at = start + 32 * i + lane; at < end) hits |= u32(*a.ids.element(at) == own.row) << i;
    _Pragma("unroll 1") for (int i = 0; i < AHEAD; ++i) {
      for (u32 found = lanes_where(hits >> i & 1); found; found &= found - 1) {
        if (lane == queued++) place = int(start) + 32 * i + __popc((found & -found) - 1);
        if (queued == 32) add_queued();
      }
    }
  }
  add_queued();
  UNROLL for (int i = 0; i < PACKS; ++i) {
    UNROLL for (int j = 0; j < 8; ++j) sums[i][j] += out[i][j];
    out[i] = out[i].of(sums[i]);
  }
  own.store(out, a.dweight);
}
