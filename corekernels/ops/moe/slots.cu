// The first and last steps of a mixture of experts. A slot is one choice of one token:
// slot = token * top_k + j.
#include "pack.cuh"
#include "reduce.cuh"

struct Counts {
  int slots, tiles;
  DEVICE Counts operator+(Counts other) const { return {slots + other.slots, tiles + other.tiles}; }
};

// The sum of `own` over the threads before this one, and in `all` over the block's 32 warps.
DEVICE Counts sum_before(Counts own, Counts* of_warps, Counts& all) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  Counts through = own;
  UNROLL for (int distance = 1; distance < 32; distance *= 2) {
    const Counts lower = shuffle(through, lane - distance);
    if (lane >= distance) through = through + lower;
  }
  if (lane == 31) of_warps[warp] = through;
  __syncthreads();
  all = warp_reduce(of_warps[lane]);
  return warp_reduce(lane < warp ? of_warps[lane] : Counts{}) +
         Counts{through.slots - own.slots, through.tiles - own.tiles};
}

// Sorts the slots by expert into `order`, and cuts each expert's run into tiles of at most `height`
// slots: rows (expert, start in `order`, count, padded start) of `tiles`, followed by rows of
// zeros. `runs` gets (start, count, padded start) of each expert, and `placed` the number of slots
// whose id is in range. `ranked` gets the experts from the longest run to the shortest. It also
// clears `claims`, from which persistent blocks take their jobs.
//
// Atomics decide the order within a run, unless it must be STABLE for sums over the slots.
//
// Work   Every block counts all slots, and places its own `share` of them.
KERNEL(moe_group) {
  static_assert(A::THREADS == 1024, "sum_before has a lane for each warp");
  constexpr int BATCH = 16;
  if (blockIdx.x == 0 && threadIdx.x < a.claims.shape[0]) *a.claims.at(threadIdx.x) = 0;
  const int experts = a.experts, height = a.height;
  Counts* of_warps = shared_memory<Counts>();
  int* earlier = shared_memory<int>() + 64;  // counts before this block's share, then cursors
  int* later = earlier + experts;
  for (int e = threadIdx.x; e < 2 * experts; e += A::THREADS) earlier[e] = 0;
  __syncthreads();

  const auto each_slot = [&](int from, int to, auto visit) {
    for (int slot = from + threadIdx.x; slot < to; slot += BATCH * A::THREADS) {
      ITEM(a.ids) ids[BATCH];
      UNROLL for (int b = 0; b < BATCH; ++b)
        ids[b] = slot + b * A::THREADS < to ? *a.ids.element(slot + b * A::THREADS) : -1;
      UNROLL for (int b = 0; b < BATCH; ++b)
        if (ids[b] >= 0 && ids[b] < experts) visit(slot + b * A::THREADS, int(ids[b]));
    }
  };
  const int slots = a.order.shape[0], share = a.share, own_first = blockIdx.x * share;
  each_slot(0, slots, [&](int slot, int e) {
    atomicAdd((slot < own_first ? earlier : later) + e, 1);
  });
  __syncthreads();

  if constexpr (PRESENT(a.ranked))
    for (int e = 32 * blockIdx.x + threadIdx.x / 32; e < experts; e += 32 * gridDim.x) {
      int ahead = 0;
      for (int other = threadIdx.x % 32; other < experts; other += 32)
        ahead += earlier[other] + later[other] + (other < e) > earlier[e] + later[e];
      ahead = warp_reduce(ahead);
      if (threadIdx.x % 32 == 0) *a.ranked.at(ahead) = e;
    }

  const int each = (experts + A::THREADS - 1) / A::THREADS;
  const int first = threadIdx.x * each, last = smaller(first + each, experts);
  Counts own{}, all;
  for (int e = first; e < last; ++e)
    own = own + Counts{earlier[e] + later[e], (earlier[e] + later[e] + height - 1) / height};
  Counts at = sum_before(own, of_warps, all);
  auto* tiles = reinterpret_cast<Words<4>*>(a.tiles.data);
  auto* runs = reinterpret_cast<Words<4>*>(a.runs.data);
  if (blockIdx.x == 0 && threadIdx.x == 0) *a.placed.data = all.slots;
  for (int e = first; e < last; ++e) {
    const int count = earlier[e] + later[e];
    if (blockIdx.x == 0) {
      runs[e] = {{u32(at.slots), u32(count), u32(at.tiles * height), 0}};
      for (int done = 0; done < count; done += height, ++at.tiles)
        tiles[at.tiles] = {{u32(e), u32(at.slots + done), u32(smaller(height, count - done)),
                            u32(at.tiles * height)}};
    }
    earlier[e] += at.slots;
    at.slots += count;
  }
  if (blockIdx.x == 0)
    for (i64 t = all.tiles + threadIdx.x; t < a.tiles.shape[0]; t += A::THREADS) tiles[t] = {};
  __syncthreads();

  const int own_end = smaller(own_first + share, slots);
  if constexpr (!A::STABLE)
    each_slot(own_first, own_end, [&](int slot, int e) {
      a.order.data[atomicAdd(earlier + e, 1)] = slot;
    });
  for (int first = own_first; A::STABLE && first < own_end; first += A::THREADS) {
    const int slot = first + threadIdx.x, lane = threadIdx.x % 32;
    const i64 id = slot < own_end ? *a.ids.element(slot) : -1;
    const bool valid = u64(id) < u64(experts);
    u32 alike = lanes_where(valid);
    for (int bit = 1; bit < experts; bit *= 2) alike &= lanes_where(id & bit) ^ (id & bit ? 0 : ~0u);
    int position = 0;
    for (int warp = 0; warp < 32; ++warp) {
      if (warp == threadIdx.x / 32) {
        if (valid) position = earlier[id] + __popc(alike & ((1u << lane) - 1));
        __syncwarp();
        if (valid && alike >> lane == 1) earlier[id] = position + 1;
      }
      __syncthreads();
    }
    if (valid) a.order.data[position] = slot;
  }
}

// y[token] = sum_j weights[token, j] * parts[token * top_k + j], in the order of j, or without weights the plain sum. An id of -1
// adds nothing, and any other out of range makes the token NaN.
//
// Bytes  parts in, y out.
// Work   One thread for each vector of y.
KERNEL(moe_combine) {
  using T = ITEM(a.parts);
  constexpr int VEC = 16 / sizeof(T), BATCH = 4;
  using P = Pack<T, VEC>;
  const u32 token = blockIdx.x / u32(a.blocks_per_token);
  const i64 column = ((blockIdx.x - token * a.blocks_per_token) * A::THREADS + threadIdx.x) * VEC;
  const i64 left = a.parts.shape[1] - column;
  if (left <= 0) return;

  float sums[VEC] = {};
  for (int first = 0; first < a.top_k; first += BATCH) {
    i64 ids[BATCH];
    float weights[BATCH];
    P parts[BATCH] = {};
    const i64 slot = token * a.top_k + first;
    UNROLL for (int b = 0; b < BATCH; ++b) {
      ids[b] = first + b < a.top_k ? *a.ids.element(slot + b) : -1;
      weights[b] = first + b < a.top_k ? value_or(a.weights, slot + b, 1.0f) : 0.0f;
    }
    UNROLL for (int b = 0; b < BATCH; ++b)
      if (u64(ids[b]) < u64(a.experts)) parts[b] = P::load(a.parts.at(slot + b, column));
    UNROLL for (int b = 0; b < BATCH; ++b) {
      if (ids[b] == -1) continue;
      if (u64(ids[b]) >= u64(a.experts)) {
        weights[b] = not_a_number();
        if (column == 0) report(a.flag, ids[b]);
      }
      UNROLL for (int k = 0; k < VEC; ++k) sums[k] = fmaf(weights[b], parts[b][k], sums[k]);
    }
  }
  const i64 step = a.y.step(a.y.rank - 1);
  T* to = a.y.row(token) + column * step;
  if (a.y.access == Access::aligned && left >= VEC) P::of(sums).store(to);
  else P::of(sums).scatter(to, step, 0, smaller<i64>(left, VEC));
}
