// Attention for a few queries and many keys: out = softmax(cap(q k^T scale) + mask) v.
//
// Bytes  The keys and values in use, once for each 16 rows of the heads that share them.
// Work   The warps of `splits` blocks take a sequence's tiles of keys in turn, up to its length on
//        the device. Each has its own ring of STAGES buffers and needs no barrier. The first warp
//        joins the others' sums. If the keys were split, attention_join does that for the blocks.
#include "coded_tiles.cuh"
#include "softmax.cuh"

template <class A> constexpr bool STAYS_CODED = PRESENT(A::k_scales) && sizeof(ITEM(A::q)) == 2;

template <class A, int DIM>
DEVICE auto key_tile() {
  if constexpr (STAYS_CODED<A>) return CodedTile<ITEM(A::q), A::KEYS, DIM>{};
  else return Tile<ITEM(A::q), A::KEYS, DIM>{};
}

template <class A>
struct Tiles {
  Tile<ITEM(A::q), 16, A::DIM> q;
  struct {
    decltype(key_tile<A, A::DIM>()) k;
    decltype(key_tile<A, A::V_DIM>()) v;
  } rings[A::THREADS / 32][A::STAGES];
};

// Adds the other warps' sums to those of the first. `room` must no longer be in use.
template <class A, int N>
DEVICE void join_warps(Softmax<A>& softmax, float (&o)[N][4], float* room) {
  using P = Pack<float, 4>;
  const auto slot = [&](int thread, int n) { return room + 4 * (n * A::THREADS + thread); };
  const float own[] = {softmax.peak[0], softmax.peak[1], softmax.sum[0], softmax.sum[1]};
  if (threadIdx.x >= 32) {
    UNROLL for (int n = 0; n < N; ++n) P::of(o[n]).store(slot(threadIdx.x, n));
    P::of(own).store(slot(threadIdx.x, N));
  }
  __syncthreads();
  if (threadIdx.x < 32) for (int thread = threadIdx.x + 32; thread < A::THREADS; thread += 32) {
    const P other = P::load(slot(thread, N));
    float weight[2];
    UNROLL for (int r = 0; r < 2; ++r) {
      const float higher = fmaxf(softmax.peak[r], other[r]);
      softmax.shrink[r] = fast_exp2(softmax.peak[r] - higher), softmax.peak[r] = higher;
      weight[r] = fast_exp2(other[r] - higher);
      softmax.sum[r] = fmaf(other[2 + r], weight[r], softmax.sum[r] * softmax.shrink[r]);
    }
    softmax.rescale(o);
    UNROLL for (int n = 0; n < N; ++n) {
      const P part = P::load(slot(thread, n));
      UNROLL for (int i = 0; i < 4; ++i) o[n][i] = fmaf(part[i], weight[i / 2], o[n][i]);
    }
  }
}

// A warp's way through the keys, for 16 rows from `row` on.
template <class A>
struct Ring {
  static constexpr int WARPS = A::THREADS / 32;

  const Queries<A> queries;
  const Range range;
  const int head, row, step;
  int key;

  DEVICE Ring(const A& a, int batch, int head, int row, int split)
      : queries{Span::of_row(a, batch), a, head * int(a.group), int(a.group)}, range(queries.range(row, 16)),
        head(head), row(row), step(u32(a.splits) * WARPS * A::KEYS),
        key((range.begin / A::KEYS + split * WARPS + threadIdx.x / 32) * A::KEYS) {}

  static DEVICE auto& buffers(int stage) { return shared_memory<Tiles<A>>()->rings[threadIdx.x / 32][stage]; }

  DEVICE void fetch(int stage, int at) const {
    const A& a = queries.a;
    if (at < range.end) {
      const int live = queries.length - at;
      buffers(stage).k.template fetch_keys<32>(a, a.k, a.k_scales, queries.batch, at, head, live);
      buffers(stage).v.template fetch_keys<32>(a, a.v, a.v_scales, queries.batch, at, head, live);
    }
    commit_copies();
  }

  DEVICE void fill() const {
    for (int stage = 0; stage < A::STAGES; ++stage) fetch(stage, key + stage * step);
  }

  DEVICE void attend(Softmax<A>& softmax, float (&o)[1][A::V_DIM / 8][4]) {
    const A& a = queries.a;
    for (u32 turn = 0; key < range.end; key += step, ++turn) {
      auto& own = buffers(turn % A::STAGES);
      wait_copies<A::STAGES - 1>();
      own.k.template widen<32>(a.k_scales), own.v.template widen<32>(a.v_scales);
      __syncwarp();
      float s[1][A::KEYS / 8][4];
      score(s, shared_memory<Tiles<A>>()->q, 0, own.k);
      softmax.adjust(s, queries, row, key);
      if (range.cuts(key, A::KEYS)) softmax.hide(s, queries, row, key);
      if (lanes_where(softmax.raise(a, s[0]))) softmax.rescale(o[0]);
      softmax.weigh(a, s[0]);
      mix(o, s, own.v);
      __syncwarp();
      fetch(turn % A::STAGES, key + A::STAGES * step);
    }
    if constexpr (STAYS_CODED<A>) put_in_order(o[0]);
  }
};

KERNEL(attention_decode) {
  const u32 tiles = a.tiles, heads = a.k.shape[2], splits = a.splits;
  const u32 pair = blockIdx.x / tiles / heads;
  const int row = blockIdx.x % tiles * 16, split = pair % splits;
  Ring<A> ring(a, pair / splits, blockIdx.x / tiles % heads, row, split);
  const Queries<A>& queries = ring.queries;
  shared_memory<Tiles<A>>()->q.template fetch<A::THREADS, A::WHOLE>(
      queries.rows() - row, a.q.shape[3], [&](int i) { return queries.in(a.q, row + i); });
  commit_copies();
  ring.fill();
  wait_copies<A::STAGES>();
  __syncthreads();

  Softmax<A> softmax;
  float o[1][A::V_DIM / 8][4] = {};
  ring.attend(softmax, o);
  __syncthreads();
  join_warps(softmax, o[0], shared_memory<float>());
  if (threadIdx.x < 32) softmax.finish(o[0], queries, row, split * int(a.q.shape[0]));
}

// Joins parts[splits, rows, width] by the peaks and sums in part_stats[splits, rows, 2]. A group
// of `lanes` lanes takes four columns of a row, each lane from its own splits.
KERNEL(attention_join) {
  const int lanes = a.lanes, lane = threadIdx.x & (lanes - 1), dim = a.parts.shape[2];
  const u64 item = (u64(blockIdx.x) * A::THREADS + threadIdx.x) >> (__ffs(lanes) - 1);
  const i64 row = item / (A::V_DIM / 4);
  const int column = item % (A::V_DIM / 4) * 4;
  const bool live = row < a.parts.shape[1] && column < dim;

  float peak = -FLOAT_MAX;
  Sums<5> sums = {};  // the last is that of the weights
  const auto raise = [&](float higher) {
    const float shrink = fast_exp2(peak - higher);
    UNROLL for (float& x : sums.value) x *= shrink;
    peak = higher;
  };
  if (live) for (int split = lane; split < a.splits; split += lanes) {
    const auto stat = Pack<float, 2>::load(a.part_stats.at(split, row));
    const auto part = Pack<float, 4>::load(a.parts.at(split, row, column));
    raise(fmaxf(peak, stat[0]));
    const float weight = stat[1] * fast_exp2(stat[0] - peak);
    UNROLL for (int j = 0; j < 4; ++j) sums[j] = fmaf(part[j], weight, sums[j]);
    sums[4] += weight;
  }
  float highest = peak;
  for (int mask = 1; mask < lanes; mask *= 2) highest = fmaxf(highest, shuffle_xor(highest, mask));
  raise(highest);
  for (int mask = 1; mask < lanes; mask *= 2) sums = sums + shuffle_xor(sums, mask);
  if (!live || lane) return;

  const float factor = close_row(a, row % a.heads, peak, sums[4]);
  auto* out = a.out.row(row);
  const i64 step = a.out.step(a.out.rank - 1);
  UNROLL for (int j = 0; j < 4; ++j)
    if (column + j < dim) store_float(out + (column + j) * step, sums[j] * factor);
  if constexpr (PRESENT(a.lse))
    if (column == 0) *a.lse.element(row) = (peak + fast_log2(sums[4])) * LN_2;
  if constexpr (PRESENT(a.stats))
    if (column == 0) Pack<float, 2>::of({peak, sums[4]}).store(a.stats.at(row));
}
