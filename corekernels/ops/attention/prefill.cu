// Attention for many queries, on any card: out = softmax(cap(q k^T scale) + mask) v.
//
// Bytes  q in and out out once. k and v once for each block of rows, mostly from L2.
// Work   A block takes ROWS rows of the heads that share a key head, and walks the tiles of keys
//        that they see. v arrives during the scores, and the next k during the mixing. The
//        blocks with the most keys start first.
#include "products.cuh"

KERNEL(attention_prefill) {
  using Tile = Tiles<A>;
  using T = typename Tile::T;
  constexpr int M = A::ROWS / (A::THREADS / 2), N = A::KEYS / 8;
  T* const q = shared_memory<T>();
  T* const k = q + A::ROWS * A::DIM;
  T* const v = k + A::KEYS * A::DIM;

  const u32 tiles = a.tiles, heads = a.k.shape[2], pair = blockIdx.x / tiles;
  const int head = pair % heads, row = (tiles - 1 - blockIdx.x % tiles) * A::ROWS;
  const int own = threadIdx.x / 32 * 16 * M;
  const Queries<A> queries(a, pair / heads, head * int(a.group), a.group);
  const KeyRange range = queries.range(row, A::ROWS);
  const auto fetch = [&](T* tile, const auto& array, int key) {
    if (key < range.end) Tile::template fetch_keys<A::THREADS>(queries, tile, array, head, key);
    commit_copies();
  };

  Softmax<A> softmax[M];
  float o[M][A::DIM / 8][4] = {};
  int key = range.begin / A::KEYS * A::KEYS;
  if (key < range.end) Tile::fetch_queries(queries, q, row);
  for (fetch(k, a.k, key); key < range.end; key += A::KEYS) {
    wait_copies<0>();
    __syncthreads();
    fetch(v, a.v, key);
    float s[M][N][4];
    Tile::score(s, q, own, k);
    wait_copies<0>();
    __syncthreads();
    fetch(k, a.k, key + A::KEYS);
    Softmax<A>::hide(s, queries, row + own, key, range.cuts(key, A::KEYS));
    bool rose = false;
    UNROLL for (int m = 0; m < M; ++m) rose |= softmax[m].raise(a, s[m]);
    if (lanes_where(rose)) UNROLL for (int m = 0; m < M; ++m) softmax[m].rescale(o[m]);
    UNROLL for (int m = 0; m < M; ++m) softmax[m].weigh(a, s[m]);
    Tile::mix(o, s, v);
  }
  UNROLL for (int m = 0; m < M; ++m) softmax[m].finish(o[m], queries, row + own + 16 * m);
}
