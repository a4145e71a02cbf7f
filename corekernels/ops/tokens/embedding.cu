// y[i] = weight[ids[i]], and dweight[id] = the sum of dy over that id's places, in a fixed order.
//
// Bytes  Forward, the rows in and y out. Backward, dy in and all of dweight out, or if it ADDS only
//        the rows in use.
// Work   A warp takes a Stretch of a row. Backward sorts nothing: a first kernel links each id's
//        places. A sum is a chain of loads, so the ids with MANY places get the first blocks and
//        narrow stretches, and each warp of such a block searches a part of the ids.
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

// `places` starts as zeros, and gets each id's count and one of its places, from which `links`
// leads to the others. Its last row counts the ids that have MANY, which `frequent` lists.
KERNEL(embedding_places) {
  const i64 i = i64(blockIdx.x) * A::THREADS + threadIdx.x, rows = a.places.shape[0] - 1;
  const i64 id = i < a.tokens ? *a.ids.element(i) : -1;
  if (u64(id) >= u64(rows) || id == a.padding) return;
  const int before = atomicAdd(a.places.at(id), 1);
  if (before < MANY - 1) *a.links.at(i) = atomicExch(a.places.at(id, 1), int(i));
  if (before == MANY - 1) *a.frequent.at(atomicAdd(a.places.at(rows), 1)) = id;
}

template <class A, int PACKS>
struct RowSum {
  const A& a;
  const Stretch<A, PACKS>& own;
  float sums[PACKS][8] = {};

  // Lane n holds the n-th place.
  DEVICE void add(int place, int count) {
    constexpr int BATCH = (PACKS == 1 ? 16 : 4) / sizeof(ITEM(a.dy));
    for (int done = 0; done < count; done += BATCH) {
      Pack<ITEM(a.dy), 8> dy[BATCH][PACKS] = {};
      UNROLL for (int b = 0; b < BATCH; ++b)
        if (const int at = shuffle(place, done + b); done + b < count) own.load(dy[b], a.dy, at);
      UNROLL for (int b = 0; b < BATCH; ++b) UNROLL for (int j = 0; j < 8 * PACKS; ++j)
        sums[j / 8][j % 8] += dy[b][j / 8][j % 8];
    }
  }

  DEVICE void write() {
    Pack<ITEM(a.dweight), 8> out[PACKS] = {};
    if constexpr (A::ADDS) own.load(out, a.dweight, own.row);
    UNROLL for (int i = 0; i < PACKS; ++i) {
      UNROLL for (int j = 0; j < 8; ++j) sums[i][j] += out[i][j];
      out[i] = out[i].of(sums[i]);
    }
    own.store(out, a.dweight);
  }
};

template <class A>
DEVICE void sum_linked(const A& a, const Stretch<A, WIDE>& own, int count, int link) {
  const int lane = threadIdx.x % 32;
  int found = link, rank = 0, place = 0;
  for (int n = 1; n < count; ++n)
    if (link = *a.links.at(link); lane == n) found = link;
  for (int n = 0; n < count; ++n) rank += shuffle(found, n) < found;
  for (int n = 0; n < count; ++n)
    if (const int other = shuffle(found, n); shuffle(rank, n) == lane) place = other;
  RowSum<A, WIDE> sum{a, own};
  sum.add(place, count), sum.write();
}

template <class A>
DEVICE void sum_frequent(const A& a, const Stretch<A, 1>& own) {
  constexpr int WARPS = A::THREADS / 32, AHEAD = 16;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  RowSum<A, 1> sum{a, own};
  int queued = 0, place = 0;
  for (i64 start = 32 * AHEAD * warp; start < a.tokens; start += 32 * AHEAD * WARPS) {
    u32 hits = 0;
    UNROLL for (int i = 0; i < AHEAD; ++i)
      if (const i64 at = start + 32 * i + lane; at < a.tokens) hits |= u32(*a.ids.element(at) == own.row) << i;
    _Pragma("unroll 1") for (int i = 0; i < AHEAD; ++i) {
      for (u32 found = lanes_where(hits >> i & 1); found; found &= found - 1) {
        if (lane == queued++) place = int(start) + 32 * i + __popc((found & -found) - 1);
        if (queued == 32) sum.add(place, queued), queued = 0;
      }
    }
  }
  sum.add(place, queued);
  float* const parts = shared_memory<float>();
  UNROLL for (int j = 0; j < 8; ++j) parts[j * A::THREADS + threadIdx.x] = sum.sums[0][j];
  __syncthreads();
  if (warp == 0) {
    for (int other = 32 + lane; other < A::THREADS; other += 32)
      UNROLL for (int j = 0; j < 8; ++j) sum.sums[0][j] += parts[j * A::THREADS + other];
    sum.write();
  }
  __syncthreads();
}

// Each warp of the later blocks takes ROWS rows, which lie `band` apart.
KERNEL(embedding_backward) {
  const i64 rows = a.dweight.shape[0], width = a.dweight.shape[1];
  if (blockIdx.x < a.early) {
    for (i64 number = blockIdx.x;; number += a.early) {
      Stretch<A, 1> own(number, width);
      if (own.row >= *a.places.at(rows)) return;
      own.row = *a.frequent.at(own.row);
      sum_frequent(a, own);
    }
  }
  Stretch<A, WIDE> own(warp_number(a) - a.early * (A::THREADS / 32), width);
  if (own.row >= a.band) return;
  const int* const places = a.places.at(smaller(own.row + threadIdx.x % A::ROWS * a.band, rows));
  const int counts = places[0], links = places[1];
  _Pragma("unroll 1") for (int i = 0; own.row < rows; ++i, own.row += a.band) {
    const int count = shuffle(counts, i), link = shuffle(links, i);
    const Pack<ITEM(a.dweight), 8> zeros[WIDE] = {};
    if (count == 0 && !A::ADDS) own.store(zeros, a.dweight);
    if (count > 0 && count < MANY) sum_linked(a, own, count, link);
  }
}
