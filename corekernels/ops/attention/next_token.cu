// decode.cu for each sequence's newest token, straight from its projections: the QK norm and RoPE
// as in qk_norm_rope.cu, the write to the cache, and attention.
//
// Work   Latency is the limit. The first keys, the tables and the norms are read while the kernel
//        that makes qkv still runs. Eight lanes then take a head, and put it where the products
//        will read it. All threads share the work of joining the warps' sums.
#include "decode.cu"

#undef WAITS_ITSELF
#define WAITS_ITSELF true

// A head of the new token: one of a group's queries, then their key, then their value.
template <class A>
struct NewHead {
  static constexpr int LANES = 8, ITEMS = A::DIM / 2 / LANES;

  const A& a;
  const int row, pairs = a.q.shape[3] / 2;
  const bool is_q = row < a.group, is_v = row > a.group, exists = row < a.group + 2;
  float x[ITEMS][2] = {}, turn[ITEMS][2] = {}, gain[ITEMS][2] = {};

  template <class Visit>
  DEVICE void each_value(Visit visit) const {
    UNROLL for (int i = 0; i < ITEMS; ++i) UNROLL for (int side = 0; side < 2; ++side)
      if (const int at = i * LANES + threadIdx.x % LANES; exists && at < pairs) visit(i, side, side * pairs + at);
  }

  DEVICE void read_constants(int batch) {
    each_value([&](int i, int side, int column) {
      turn[i][side] = is_v ? 1 - side : *a.rotary.at(batch, side, column);
      if constexpr (PRESENT(a.norms)) gain[i][side] = to_float(*a.norms.at(!is_q, column));
    });
  }

  // Calls write(column, value) for this lane's share.
  template <class Write>
  DEVICE void rotate(const ITEM(A::qkv)* from, Write write) {
    each_value([&](int i, int side, int column) { x[i][side] = to_float(from[column * a.qkv.step(2)]); });
    if constexpr (PRESENT(a.norms)) {
      float squares = 0.0f;
      UNROLL for (auto& both : x) UNROLL for (float value : both) squares = fmaf(value, value, squares);
      const float rstd = rsqrtf(warp_reduce<LANES>(squares) / (2 * pairs) + a.eps);
      if (!is_v) each_value([&](int i, int side, int) { x[i][side] *= rstd * gain[i][side]; });
    }
    each_value([&](int i, int side, int column) {
      const float y = fmaf(x[i][side], turn[i][0], (side ? x[i][0] : -x[i][1]) * turn[i][1]);
      write(column, from_float<ITEM(A::qkv)>(is_v ? x[i][side] : y));
    });
  }
};

template <class A>
struct Shares {
  static constexpr int WARPS = A::THREADS / 32;
  float mixed[WARPS][16][A::V_DIM + 8], peaks[16][WARPS], sums[16][WARPS];

  template <int N>
  DEVICE void put(const Softmax<A>& softmax, const float (&o)[N][4], int rows) {
    const int warp = threadIdx.x / 32;
    UNROLL for (int r = 0; r < 2; ++r) {
      const int row = own_row() + 8 * r;
      const float sum = warp_reduce<4>(softmax.sum[r]);
      if (row >= rows) continue;
      if (own_column() == 0) peaks[row][warp] = softmax.peak[r], sums[row][warp] = sum;
      UNROLL for (int n = 0; n < N; ++n)
        Pack<float, 2>::of({o[n][2 * r], o[n][2 * r + 1]}).store(&mixed[warp][row][8 * n + own_column()]);
    }
  }

  // With several splits, `batch` is that of this one's part, and attention_join follows.
  DEVICE void write(const A& a, int batch, int head, bool bad) const {
    _Pragma("unroll 1") for (int i = threadIdx.x; i < a.group * A::V_DIM; i += A::THREADS) {
      const int row = i / A::V_DIM, column = i % A::V_DIM;
      float peak = -FLOAT_MAX, total = bad ? not_a_number() : 0.0f, sum = 0.0f;
      UNROLL for (float each : peaks[row]) peak = fmaxf(peak, each);
      UNROLL for (int warp = 0; warp < WARPS; ++warp) {
        const float weight = fast_exp2(peaks[row][warp] - peak);
        total = fmaf(sums[row][warp], weight, total), sum = fmaf(mixed[warp][row][column], weight, sum);
      }
      if (column < a.out.shape[3]) store_float(a.out.at(batch, 0, head + row, column), sum * close_row(a, 0, peak, total));
      if constexpr (PRESENT(a.stats))
        if (column == 0) Pack<float, 2>::of({peak, total}).store(a.stats.at(batch, 0, head + row));
    }
  }
};

KERNEL(attention_next_token) {
  using T = ITEM(a.qkv);
  constexpr int WARPS = A::THREADS / 32;
  static_assert(sizeof(Shares<A>) <= A::SHARED && A::THREADS >= 16 * NewHead<A>::LANES);
  auto& tiles = *shared_memory<Tiles<A>>();
  const u32 kv_heads = a.k.shape[2], splits = a.splits, pair = blockIdx.x / kv_heads;
  const int head = blockIdx.x % kv_heads, split = pair % splits, group = a.group;
  if (pair / splits >= a.q.shape[0]) return start_next_kernel(), wait_for_previous_kernel();  // it only keeps a place
  Ring<A> ring(a, pair / splits, head, 0, split);
  const int batch = ring.queries.batch, place = ring.queries.length - 1;
  NewHead<A> own{a, int(threadIdx.x) / NewHead<A>::LANES};
  ring.fill();
  own.read_constants(batch);
  for (int i = threadIdx.x; i < sizeof(tiles.q) / 4; i += A::THREADS) reinterpret_cast<u32*>(&tiles.q)[i] = 0;

  // The new key's tile may be among those that have come. Then the key goes there too.
  const u32 tile = place / A::KEYS - ring.range.begin / A::KEYS, taker = tile % (splits * WARPS);
  const u32 stage = tile / (splits * WARPS);
  const bool appends = !own.is_q && place >= 0 && taker / WARPS == split;
  auto& buffers = tiles.rings[taker % WARPS][stage % A::STAGES];
  T* const items = own.is_q ? tiles.q.items : own.is_v ? buffers.v.items : buffers.k.items;
  const int row = own.is_q ? own.row : place & (A::KEYS - 1), height = own.is_q ? 16 : A::KEYS;
  const T* const from = a.qkv.at(batch, own.is_q ? head * group + own.row : a.q.shape[2] + own.is_v * kv_heads + head);
  T* const cached = own.is_v ? a.v_cache.at(batch, place, head) : a.k_cache.at(batch, place, head);
  wait_copies<0>();
  __syncthreads();

  start_next_kernel();
  wait_for_previous_kernel();
  own.rotate(from, [&](int column, T value) {
    constexpr int WIDTH = decltype(tiles.q)::WIDTH;
    if (own.is_q || (appends && stage < A::STAGES))
      items[column / WIDTH * height * WIDTH + tiles.q.place(row, column % WIDTH)] = value;
    if (appends) cached[column] = value;
  });
  __syncthreads();

  Softmax<A> softmax;
  float o[1][A::V_DIM / 8][4] = {};
  ring.attend(softmax, o);
  __syncthreads();
  Shares<A>& shares = *shared_memory<Shares<A>>();
  shares.put(softmax, o[0], group);
  __syncthreads();
  shares.write(a, batch + split * int(a.q.shape[0]), head * group, ring.queries.bad);
}
