// y[i] = weight[ids[i]], and dweight[id] = the sum of dy over that id's places, in their order.
//
// Bytes  Forward, the rows in and y out. Backward, dy in and all of dweight out, or if it ADDS only
//        the rows in use.
// Work   A warp takes a Stretch of a row. Backward sorts nothing: a first kernel finds each id's
//        first and last place, and only the warps of a repeated id search between them. A sum is a
//        chain of loads, so the ids with MANY places get the first warps, and narrow stretches.
#include "pack.cuh"
#include "reduce.cuh"

constexpr int WIDE = 4, MANY = 16;

template <class A>
DEVICE i64 warp_number(const A&) { return i64(blockIdx.x) * (A::THREADS / 32) + threadIdx.x / 32; }

// 256 PACKS columns. With A::WHOLE, rows are multiples of 8 long.
template <class A, int PACKS>
struct Stretch {
  i64 row, column;  // this lane's first

  DEVICE Stretch(i64 number, i64 width) {
    const i64 spans = (width + 256 * PACKS - 1) / (256 * PACKS);
    row = number / spans, column = number % spans * 256 * PACKS + threadIdx.x % 32 * 8;
  }

  template <class Source, class P>
  DEVICE void load(P (&packs)[PACKS], const Source& x, i64 index) const {
    const i64 room = x.shape[Source::rank - 1] - column, step = x.step(Source::rank - 1);
    const auto* const from = x.row(index) + column * step;
    UNROLL for (int i = 0; i < PACKS; ++i)
      if (room <= 256 * i) packs[i] = {};
      else packs[i] = load_some<8>(x, from + 256 * i * step, A::WHOLE ? 8 : room - 256 * i);
  }

  template <class Target, class P>
  DEVICE void store(const P (&packs)[PACKS], const Target& y) const {
    const i64 room = y.shape[Target::rank - 1] - column, step = y.step(Target::rank - 1);
    auto* const to = y.row(row) + column * step;
    UNROLL for (int i = 0; i < PACKS; ++i)
      if (room > 256 * i) store_some(y, to + 256 * i * step, A::WHOLE ? 8 : room - 256 * i, packs[i]);
  }
};

KERNEL(embedding) {
  const Stretch<A, WIDE> own(warp_number(a), a.weight.shape[1]);
  if (own.row >= a.tokens) return;
  const i64 id = *a.ids.element(own.row);
  Pack<ITEM(a.y), 8> packs[WIDE];
  if (u64(id) < u64(a.weight.shape[0])) {
    own.load(packs, a.weight, id);
  } else {
    UNROLL for (auto& pack : packs) UNROLL for (u32& word : pack.word) word = 0x7fff7fffu;  // NaN
    if (own.column == 0) report(a.flag, id);
  }
  own.store(packs, a.y);
}

// `places` starts as zeros, and gets (tokens - the first place, the last place + 1, the count) of
// each id. Its last row counts the ids that have MANY, which `frequent` lists in any order.
KERNEL(embedding_places) {
  const i64 i = i64(blockIdx.x) * A::THREADS + threadIdx.x, rows = a.places.shape[0] - 1;
  const i64 id = i < a.tokens ? *a.ids.element(i) : -1;
  if (u64(id) >= u64(rows) || id == a.padding) return;
  int* const own = a.places.at(id);
  atomicMax(own, int(a.tokens - i)), atomicMax(own + 1, int(i + 1));
  if (atomicAdd(own + 2, 1) == MANY - 1) *a.frequent.at(atomicAdd(a.places.at(rows), 1)) = id;
}

template <class A, int PACKS>
DEVICE void sum_row(const A& a, const Stretch<A, PACKS>& own, Words<4> places) {
  constexpr int AHEAD = PACKS == 1 ? 32 : 16, BATCH = (PACKS == 1 ? 32 : 4) / sizeof(ITEM(a.dy));
  const int first = a.tokens - places.word[0], end = places.word[1], lane = threadIdx.x % 32;
  if (A::ADDS && end == 0) return;
  Pack<ITEM(a.dweight), 8> out[PACKS] = {};
  if (end == 0) return own.store(out, a.dweight);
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

// Each of the later warps takes ROWS rows, which lie `band` apart.
KERNEL(embedding_backward) {
  const i64 rows = a.dweight.shape[0], width = a.dweight.shape[1];
  const auto places_of = [&](i64 row) { return *reinterpret_cast<const Words<4>*>(a.places.at(row)); };
  if (warp_number(a) < a.early) {
    Stretch<A, 1> own(warp_number(a), width);
    if (own.row >= *a.places.at(rows)) return;
    own.row = *a.frequent.at(own.row);
    return sum_row(a, own, places_of(own.row));
  }
  Stretch<A, WIDE> own(warp_number(a) - a.early, width);
  if (own.row >= a.band) return;
  const Words<4> known = places_of(smaller(own.row + threadIdx.x % A::ROWS * a.band, rows));
  _Pragma("unroll 1") for (int i = 0; own.row < rows; ++i, own.row += a.band)
    if (const Words<4> places = shuffle(known, i); places.word[2] < MANY) sum_row(a, own, places);
}
