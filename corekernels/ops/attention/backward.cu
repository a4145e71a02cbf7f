// The gradients of attention, on any card. gradients.cuh has the formulas.
#include "tiles.cuh"
#include "gradients.cuh"

// Finds each query's terms, and its share of the sink's gradient.
//
// Bytes  out and dout in, once.
// Work   LANES lanes take a row. A head's rows go in runs of RUN tokens, whose terms fill a sector.
//        The Hopper kernel's counters are cleared too.
KERNEL(attention_terms) {
  using T = ITEM(a.out);
  constexpr int VEC = 16 / sizeof(T);
  if constexpr (PRESENT(a.tickets))
    if (blockIdx.x == 0 && threadIdx.x < a.tickets.shape[0]) *a.tickets.at(threadIdx.x) = 0;
  const u32 heads = a.out.shape[2], tiles = a.tiles, batch = blockIdx.x / tiles;
  const u64 index = u64(blockIdx.x % tiles) * (A::THREADS / A::LANES) + threadIdx.x / A::LANES;
  const u32 run = index / A::RUN, head = run % heads;
  const i64 token = i64(run / heads) * A::RUN + index % A::RUN;
  const bool live = token < a.out.shape[1];
  const float peak = live ? *a.stats.at(batch, token, head, 0) : 0.0f;
  const float total = live ? *a.stats.at(batch, token, head, 1) : 0.0f;

  constexpr int ITEMS = A::V_DIM / A::LANES / VEC;
  Pack<T, VEC> out[ITEMS] = {}, dout[ITEMS] = {};
  if (live) UNROLL for (int i = 0; i < ITEMS; ++i) {
    const int column = (i * A::LANES + threadIdx.x % A::LANES) * VEC;
    const int count = A::WHOLE ? VEC : int(a.out.shape[3]) - column;
    out[i] = load_some<VEC>(a.out, a.out.at(batch, token, head, column), count);
    dout[i] = load_some<VEC>(a.dout, a.dout.at(batch, token, head, column), count);
  }
  float delta = 0.0f;
  UNROLL for (int i = 0; i < ITEMS; ++i) UNROLL for (int j = 0; j < VEC; ++j)
    delta = fmaf(out[i][j], dout[i][j], delta);
  delta = warp_reduce<A::LANES>(delta);
  // No tile of keys may come to a query that sees none. Its output is all 0, or all NaN.
  if constexpr (PRESENT(a.dq))
    if (const float first = shuffle(out[0][0], threadIdx.x / A::LANES * A::LANES); live && !(first < 0 || first > 0))
      _Pragma("unroll 1") for (int column = threadIdx.x % A::LANES; column < a.dq.shape[3]; column += A::LANES)
        store_float(a.dq.at(batch, token, head, column), first);
  if (!live || threadIdx.x % A::LANES) return;

  if constexpr (PRESENT(a.counts))
    UNROLL for (int plane = 0; plane < 2 && plane < a.counts.shape[0]; ++plane)
      *a.counts.at(plane, (batch * heads + head) * a.out.shape[1] + token) = 0;
  if constexpr (PRESENT(a.dlse)) delta -= to_float(*a.dlse.at(batch, token, head));
  const float log_sum = total == 0.0f ? infinity() : fast_log2(total);  // no key has a weight
  *a.terms.at(SHIFT, batch, head, token) = A::MASKED ? peak : peak + log_sum;
  *a.terms.at(DELTA, batch, head, token) = total == 0.0f ? 0.0f : delta;
  if constexpr (A::MASKED) *a.terms.at(LOG_SUM, batch, head, token) = log_sum;
  if constexpr (PRESENT(a.shares)) {
    const float weight = fast_exp2(to_float(*a.sinks.at(head)) * LOG2_E - peak - log_sum);
    *a.shares.at(batch, token, head) = total == 0.0f ? 0.0f : -weight * delta;
  }
}

template <class A, class Task>
struct Tiles {
  using T = ITEM(A::q);
  Tile<T, A::ROWS, A::DIM> own_x;
  Tile<T, A::ROWS, A::V_DIM> own_y;
  Tile<T, Task::TILE, A::DIM> x;
  Tile<T, Task::TILE, A::V_DIM> y;
  ColumnTerms<A, Task::TILE> terms;
};

template <class A, class Task>
DEVICE void run(const A& a, const Task& task) {
  constexpr bool BY_KEYS = Task::BY_KEYS;
  constexpr int TILE = Task::TILE, N = TILE / 8;
  auto& tiles = *shared_memory<Tiles<A, Task>>();
  const int first = task.tile * A::ROWS, own = threadIdx.x / 32 * 16, heads = task.other_heads(a);
  const Range range = task.range(a, first, A::ROWS);
  const Band band = task.band(a);
  const Walk walk = Walk::over<TILE>(range);
  const auto fetch = [&](auto& tile, const auto& array, int token, int head, int live) {
    tile.template fetch<A::THREADS, A::WHOLE>(array, task.batch, token, head, live);
  };
  if (walk.count) {
    const int token = task.first_own() + first, live = task.rows() - first;
    fetch(tiles.own_x, either<BY_KEYS>(a.k, a.q), token, task.head, live);
    if (Task::DX) fetch(tiles.own_y, either<BY_KEYS>(a.v, a.dout), token, task.head, live);
  }

  const RowTerms<A> row_terms = task.row_terms(a, first + own);
  const auto& terms = either<BY_KEYS>(tiles.terms, row_terms);
  float dx[1][A::DIM / 8][4] = {}, dy[1][A::V_DIM / 8][4] = {};
  for (int step = 0; step < walk.count * heads; ++step) {
    const int other = (walk.first + step / heads) * TILE, which = step % heads;
    const int token = task.first_other() + other, head = task.other_head(a, which);
    __syncthreads();
    fetch(tiles.x, either<BY_KEYS>(a.q, a.k), token, head, band.others - other);
    if constexpr (BY_KEYS) task.template fetch_terms<A::THREADS>(a, tiles.terms, other, which);
    commit_copies();
    fetch(tiles.y, either<BY_KEYS>(a.dout, a.v), token, head, band.others - other);
    commit_copies();
    wait_copies<1>();
    __syncthreads();

    float s[1][N][4], weights[1][N][4];
    const auto take = [&](int k, const float (&some)[2][4]) {
      UNROLL for (int i = 0; i < 8; ++i) weights[0][2 * k + i / 4][i % 4] = some[i / 4][i % 4];
    };
    score(s, tiles.own_x, own, tiles.x);
    task.template weigh<true>(a, s[0], terms, band, first + own, other, which, take);
    wait_copies<0>();
    __syncthreads();
    if constexpr (Task::DY) mix(dy, weights, tiles.y);
    if constexpr (Task::DX) {
      float dp[1][N][4];
      score(dp, tiles.own_y, own, tiles.y);
      UNROLL for (int k = 0; k < TILE / 16; ++k) task.differentiate(s[0], dp[0], terms, k);
      mix(dx, s, tiles.x);
    }
  }
  task.finish(a, dx[0], dy[0], first + own);
}

// Bytes  Each pass reads its own rows once, and the others once for each block, mostly from L2.
// Work   A block is one task of ROWS rows. Y' arrives during the scores.
KERNEL(attention_backward) {
  i64 index = blockIdx.x;
  each_pass<A>([&](auto task, int) {
    using Task = decltype(task);
    const u32 tiles = a.tiles[Task::BY_KEYS], heads = task.heads(a);
    const i64 count = a.q.shape[0] * heads * tiles;
    const u32 pair = u32(index) / tiles, rank = u32(index) % tiles;
    if (index >= 0 && index < count && rank < Span::tiles<Task::BY_KEYS>(a))
      run(a, Task{Span::ranked<Task::BY_KEYS>(a, pair / heads, rank), int(pair % heads)});
    index -= count;
  });
}
