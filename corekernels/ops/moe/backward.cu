// What the backward of a mixture of experts adds to the grouped products of prefill.cu. With w a
// slot's routing weight, and e its expert:
//
//   dh = dy[token] W_down[e]                          a grouped product
//   dgate, dup = w dh times the activation's slopes;  dw = dh . h + dy . down_bias[e]
//   dx[token] = sum_slots dgate W_gate[e] + dup W_up[e]   a grouped product, and moe_combine
//   dW_down[e] = dy[tokens]^T (w h);  dW_gate[e] = dgate^T x[tokens]
//
// The slots' rows of dh, h, dgate and dup are PADDED: each expert's are followed by zeros up to a
// whole STEP of the last products, which so need not mask their box copies.
#include "grouped.cuh"
#include "product_fp8.cuh"
#include "product_portable.cuh"

// h = GATE(gate, up), where the product before could not apply it. A warp takes a position.
KERNEL(moe_activate) {
  const i64 row = i64(blockIdx.x) * (A::THREADS / 32) + threadIdx.x / 32, inner = a.h.shape[1];
  if (row >= a.h.shape[0]) return;
  const bool live = row < *a.placed.data;
  for (i64 column = threadIdx.x % 32 * 8; column < inner; column += 256) {
    float h[8] = {};
    if (live) {
      const auto gate = load_some<8>(a.gate, a.gate.at(row, column), inner - column);
      const auto up = load_some<8>(a.up, a.up.at(row, column), inner - column);
      UNROLL for (int j = 0; j < 8; ++j) h[j] = A::GATE::at(gate[j], up[j]).value;
    }
    Pack<ITEM(a.h), 8>::of(h).store(a.h.at(row, column));
  }
}

// Padding slots have no position, so no product writes the last rows of what forward keeps.
KERNEL(moe_clear_unplaced) {
  for (i64 row = *a.placed.data + blockIdx.x; row < a.kept.shape[0]; row += gridDim.x)
    for (i64 column = threadIdx.x; column < a.kept.shape[1]; column += A::THREADS)
      store_float(a.kept.at(row, column), 0.0f);
}

// Whether nothing reads this row of a tile. Casts to FP8 read all rows.
template <class A>
DEVICE bool is_unread(const A&, const int* tile, int own) {
  return A::STEP < TILE_ROWS && own >= tiles(tile[2], A::STEP) * A::STEP;
}

// A warp takes a padded row. It finds dh in `h`, and leaves w h there.
//
// Bytes  dh, gate and up in; h, dgate and dup out.
KERNEL(moe_slot_gradients) {
  using P = Pack<ITEM(a.h), 8>;
  const i64 row = i64(blockIdx.x) * (A::THREADS / 32) + threadIdx.x / 32, inner = a.h.shape[1];
  const int* const tile = a.tiles.at(row / TILE_ROWS);
  const int own = row % TILE_ROWS, lane = threadIdx.x % 32, position = tile[1] + own;
  if (is_unread(a, tile, own)) return;
  const bool live = own < tile[2];
  const int slot = live ? *a.order.at(position) : 0;
  const float w = live ? value_or(a.weights, slot, 0.0f) : 0.0f;
  float dw = 0.0f;
  for (i64 column = 8 * lane; column < inner; column += 256) {
    float h[8] = {}, dgate[8] = {}, dup[8] = {};
    if (live) {
      const P gate = load_some<8>(a.gate, a.gate.at(position, column), inner - column);
      const P up = load_some<8>(a.up, a.up.at(position, column), inner - column);
      const P dh = load_some<8>(a.h, a.h.at(row, column), inner - column);
      UNROLL for (int j = 0; j < 8; ++j) {
        const Gated at = A::GATE::at(gate[j], up[j]);
        dw = fmaf(dh[j], at.value, dw), h[j] = w * at.value;
        dgate[j] = w * dh[j] * at.by_gate, dup[j] = w * dh[j] * at.by_up;
      }
    }
    P::of(h).store(a.h.at(row, column));
    store_some(a.dgate, a.dgate.at(row, column), inner - column, P::of(dgate));
    store_some(a.dup, a.dup.at(row, column), inner - column, P::of(dup));
  }
  if constexpr (PRESENT(a.dweights)) {
    if constexpr (PRESENT(a.down_bias))
      for (i64 column = lane; live && column < a.dy.shape[1]; column += 32)
        dw += to_float(*a.dy.at(slot / a.top_k, column)) * to_float(*a.down_bias.at(tile[0], column));
    dw = warp_reduce(dw);
    if (live && lane == 0) store_float(a.dweights.element(slot), dw);
  }
}

// out[padded row] = x[its token].
//
// Work   A warp takes 256 columns of ROWS rows. All rows go before the next columns, so that L2 still
//        has a token's when its next expert comes.
KERNEL(moe_gather) {
  using P = Pack<ITEM(a.x), 8>;
  const u32 band = blockIdx.x / u32(a.down), block = blockIdx.x % u32(a.down);
  const i64 row = (i64(block) * (A::THREADS / 32) + threadIdx.x / 32) * A::ROWS;
  const i64 column = i64(band) * 256 + threadIdx.x % 32 * 8, room = a.x.shape[1] - column;
  const int* const tile = a.tiles.at(row / TILE_ROWS);
  const int own = row % TILE_ROWS, start = tile[1] + own, live = tile[2] - own;
  if (room <= 0 || is_unread(a, tile, own)) return;
  u32 slots[A::ROWS];
  P packs[A::ROWS] = {};
  UNROLL for (int i = 0; i < A::ROWS; ++i) slots[i] = i < live ? *a.order.at(start + i) : 0;
  UNROLL for (int i = 0; i < A::ROWS; ++i)
    if (i < live) packs[i] = load_some<8>(a.x, a.x.at(slots[i] / u32(a.top_k), column), room);
  UNROLL for (int i = 0; i < A::ROWS; ++i) packs[i].store(a.out.at(row + i, column));
}

// out[e] = the sum of the expert's padded rows of `x`, or with `weights` of w x[token].
KERNEL(moe_bias_gradient) {
  const u32 across = tiles(a.out.shape[1], A::THREADS), expert = blockIdx.x / across;
  const i64 column = blockIdx.x % across * A::THREADS + threadIdx.x;
  if (column >= a.out.shape[1]) return;
  const Run run = Run::of(a, expert);
  const auto value = [&](int i) {
    const u32 slot = PRESENT(a.weights) ? *a.order.at(run.start + i) : 0;
    const u32 row = PRESENT(a.weights) ? slot / u32(a.top_k) : run.padded + i;
    return value_or(a.weights, slot, 1.0f) * to_float(*a.x.at(row, column));
  };
  float sum = 0.0f;
  for (int first = 0; first < run.count; first += 16) {
    float some = 0.0f;
    UNROLL for (int i = first; i < first + 16; ++i) some += i < run.count ? value(i) : 0.0f;
    sum += some;
  }
  store_float(a.out.at(expert, column), sum);
}

// out[e] = left^T right, summed over the expert's slots. `tokens` is the left operand if
// TOKENS_LEFT, and `padded` the other. A job's `result_row` holds its expert's first position.
template <class A>
struct OverSlots {
  using T = typename A::T;
  static constexpr int STEP = 128 / sizeof(T);
  static constexpr bool PAIRED = false, FLIP_LEFT = true, FLIP_RIGHT = true;

  const A& a;

  DEVICE OverSlots(const A& a) : a(a) {}

  DEVICE Job job(u32 number) const {
    const u32 across = tiles(a.out.shape[2], TILE_COLUMNS);
    const u32 each = across * tiles(a.out.shape[1], TILE_ROWS);
    if (number / each >= a.out.shape[0]) return {};
    Job job{};
    const Run run = Run::of(a, job.part = number / each);
    job.steps = larger(tiles(run.count, STEP), 1), job.first_step = run.padded / STEP;
    job.row = number % each / across * TILE_ROWS, job.rows = a.out.shape[1] - job.row;
    job.column = number % across * TILE_COLUMNS, job.result_row = run.start;
    return job;
  }

  // The token of the job's i-th slot, or -1.
  DEVICE int token(const Job& job, int i) const {
    if (i >= Run::of(a, job.part).count) return -1;
    return u32(*a.order.at(job.result_row + i)) / u32(a.top_k);
  }

  template <bool LEFT>
  DEVICE Line<T> line(const Job& job, int i) const {
    const int first = LEFT ? job.row : job.column, row = token(job, i);
    if (row < 0) return {a.tokens.data, 0};
    if constexpr (LEFT == A::TOKENS_LEFT) return {a.tokens.at(row, first), int(a.tokens.shape[1]) - first};
    else return {a.padded.at(job.first_step * STEP + i, first), int(a.padded.shape[1]) - first};
  }
};

// The same on Hopper, where both operands are padded. A job has few steps, so copies by threads
// would cost more than `moe_gather` does.
//
// A router gives some experts many times their share. So the longest sums go first, and are dealt
// to the clusters back and forth.
template <class Whole, class A>
struct OverPadded : Whole {
  using Whole::Whole;

  DEVICE Job job(u32 number) const {
    const A& a = this->a;
    const u32 each = this->down * u32(a.across), experts = a.out.shape[0];
    if (const u32 clusters = gridDim.x / 2; number / clusters % 2) number += clusters - 1 - number % clusters * 2;
    if (number >= experts * each) return {};
    Job job = Whole::job(number % each);
    const Run run = Run::of(a, job.part = *a.ranked.at(number / each));
    job.steps = larger(tiles(run.count, A::STEP), 1), job.first_step = run.count ? run.padded / A::STEP : 0;
    return job;
  }
};

template <class A> constexpr bool HAS_SCALES<OverPadded<Scaled<A, Dense<A>>, A>> = true;

template <class A>
struct StoringExperts : InRegisters {
  using Out = Backlog<typename A::T, 32, 2>;

  const A& a;
  int expert, row, count;

  DEVICE StoringExperts(const A& a, const Job& job, int row)
      : a(a), expert(job.part), row(job.row + row), count(Run::of(a, job.part).count) {}

  template <int N, class Writer>
  DEVICE void finish(const Strip<N>& sums, int column, Writer& out) const {
    UNROLL for (int h = 0; h < 2; ++h) {
      const int room = row + 8 * h < a.out.shape[1] ? int(a.out.shape[2]) - column : 0;
      auto* const to = a.out.at(expert, row + 8 * h, column);
      // Without slots, the box copies brought the rows of some other expert.
      out.template put<N>(h, to, room, [&](int i, int e) { return count ? sums[i][2 * h + e] : 0.0f; });
    }
  }
};

KERNEL(moe_weight_gradient) { PortableProduct<OverSlots<A>, StoringExperts<A>, A>::run(a); }
KERNEL(moe_weight_gradient_hopper) { HopperProduct<OverPadded<Dense<A>, A>, StoringExperts<A>, A>::run(a); }
KERNEL(moe_weight_gradient_fp8) { HopperProduct<OverPadded<Scaled<A, Dense<A>>, A>, StoringExperts<A>, A>::run(a); }
