// Attention for many queries, on any card: out = softmax(cap(q k^T scale) + mask) v.
//
// Bytes  q in and out out once. k and v once for each block of rows, mostly from L2.
// Work   A block takes ROWS rows of the heads that share a key head, and walks the tiles of keys
//        that they see. v arrives during the scores, and the next k during the mixing. The
//        blocks with the most keys start first.
#include "tiles.cuh"
#include "softmax.cuh"

template <class A>
struct Tiles {
  Tile<ITEM(A::q), A::ROWS, A::DIM> q;
  Tile<ITEM(A::q), A::KEYS, A::DIM> k;
  Tile<ITEM(A::q), A::KEYS, A::V_DIM> v;
};

KERNEL(attention_prefill) {
  constexpr int M = A::ROWS / (A::THREADS / 2), N = A::KEYS / 8;
  Tiles<A>& tiles = *shared_memory<Tiles<A>>();

  const u32 heads = a.k.shape[2], pair = blockIdx.x / u32(a.tiles[0]);
  const u32 rank = blockIdx.x % u32(a.tiles[0]);
  if (rank >= Span::tiles(a)) return;
  const int head = pair % heads, group = a.group, own = threadIdx.x / 32 * 16 * M;
  const Queries<A> queries{Span::ranked(a, pair / heads, rank), a, head * group, group};
  const int row = queries.tile * A::ROWS;
  const Range range = queries.range(row, A::ROWS);
  const auto fetch = [&](auto& tile, const auto& array, const auto& scales, int key) {
    if (key < range.end)
      tile.template fetch_keys<A::THREADS>(a, array, scales, queries.batch, queries.first_key + key,
                                           head, queries.length - key);
    commit_copies();
  };

  Softmax<A> softmax[M];
  float o[M][A::V_DIM / 8][4] = {};
  int key = range.begin / A::KEYS * A::KEYS;
  if (key < range.end)
    tiles.q.template fetch<A::THREADS, A::WHOLE>(queries.rows() - row, a.q.shape[3],
                                                 [&](int i) { return queries.in(a.q, row + i); });
  for (fetch(tiles.k, a.k, a.k_scales, key); key < range.end; key += A::KEYS) {
    wait_copies<0>();
    tiles.k.template widen<A::THREADS>(a.k_scales);
    __syncthreads();
    fetch(tiles.v, a.v, a.v_scales, key);
    float s[M][N][4];
    score(s, tiles.q, own, tiles.k);
    wait_copies<0>();
    tiles.v.template widen<A::THREADS>(a.v_scales);
    __syncthreads();
    fetch(tiles.k, a.k, a.k_scales, key + A::KEYS);
    Softmax<A>::adjust(s, queries, row + own, key);
    if (range.cuts(key, A::KEYS)) Softmax<A>::hide(s, queries, row + own, key);
    bool rose = false;
    UNROLL for (int m = 0; m < M; ++m) rose |= softmax[m].raise(a, s[m]);
    if (lanes_where(rose)) UNROLL for (int m = 0; m < M; ++m) softmax[m].rescale(o[m]);
    UNROLL for (int m = 0; m < M; ++m) softmax[m].weigh(a, s[m]);
    mix(o, s, tiles.v);
  }
  UNROLL for (int m = 0; m < M; ++m) softmax[m].finish(o[m], queries, row + own + 16 * m);
}
