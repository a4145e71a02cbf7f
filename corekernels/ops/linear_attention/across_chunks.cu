// The second half of chunked linear attention: carries the state from chunk to chunk and writes
// the output. chunk.cuh has the formula.
//
// Bytes  q, k, v and the records in, y out. No state between chunks reaches memory.
// Work   One block for each sequence, value head and 64 columns of v. Four warps each keep 16
//        columns of the state in float32 registers, transposed: so every product's result is
//        already laid out as the next one's operand, and they exchange nothing. Any further
//        warps take over the copying of the next STAGES - 1 chunks into shared memory.
#include "chunk.cuh"

constexpr int WORKERS = COLUMNS / 16 * 32;

template <class A>
struct alignas(A::WGMMA ? 1024 : 16) Stage {
  using T = typename decltype(A::k)::Item;
  Tokens<T, A::DK> q, k;
  Tokens<T, COLUMNS> v;
  RecordOf<A> record;
};

// One warp's step over a chunk. `s` is its part of the transposed state, for which the caller must
// wait. `y` gets its outputs.
template <bool OUTPUTS, class A>
DEVICE void advance(Block (&s)[A::DK / 16], Block (&y)[BLOCKS], Stage<A>& stage, int warp) {
  using T = typename Stage<A>::T;
  constexpr int DEPTH = A::DK / 16;
  const auto& record = stage.record;

  Block known[BLOCKS] = {};  // (K S)^T
  constexpr bool TOGETHER = A::DELTA && A::WGMMA;
  if constexpr (TOGETHER) Products<A>::template add<DEPTH, false>(known, [&](int d) { return s[d].template to<T>(); }, stage.k);
  UNROLL for (int d = 0; d < DEPTH; ++d) {
    [[maybe_unused]] const Operand<T> state = s[d].template to<T>();
    UNROLL for (int t = 0; t < BLOCKS; ++t) {
      if constexpr (A::DELTA && !TOGETHER) known[t].add(state, stage.k.block(t, d, RIGHT));
      if constexpr (OUTPUTS) y[t].add(stage.q.block(t, d, LEFT), state);
    }
    if constexpr (A::CHANNELS) s[d].scale_columns(record.decay + 16 * d);
    else UNROLL for (int i = 0; i < 8; ++i) s[d][i] *= record.decay[0];
  }
  if constexpr (TOGETHER) Products<A>::wait(known);

  Operand<T> u[BLOCKS], errors[BLOCKS], written[BLOCKS];  // all transposed
  UNROLL for (int t = 0; t < BLOCKS; ++t) {
    written[t] = u[t] = stage.v.transposed(t, warp, LEFT);
    Block values = Block::of(u[t]);
    if constexpr (A::DELTA) {
      Block k_in = Block::by_column(record.k_in + 16 * t);
      UNROLL for (int i = 0; i < 8; ++i) values[i] = fmaf(-k_in[i], known[t][i], values[i]);
      errors[t] = values.to<T>(), values = {};
      UNROLL for (int j = 0; j <= t; ++j) values.add(errors[j], record.solve.block(t, j, RIGHT));
      u[t] = values.to<T>();
    }
    if constexpr (!A::CHANNELS) {
      values.scale_columns(record.k_out + 16 * t);
      written[t] = values.to<T>();
      UNROLL for (int i = 0; i < 8; ++i) y[t][i] *= record.q_in[16 * t + Block::row(i)];
    }
  }

  Products<A>::template add<BLOCKS, true>(s, [&](int t) { return written[t]; }, stage.k);
  if constexpr (OUTPUTS) UNROLL for (int t = 0; t < BLOCKS; ++t)
    UNROLL for (int j = t; j < BLOCKS; ++j) y[j].add(record.scores.block(j, t, LEFT), u[t]);
}

// The same step backward, with dY in the place of V:
//
//   dS = decay dS + Q^T diag(q_in) dY - K^T diag(k_in) dV
template <class A>
DEVICE void retreat(Block (&ds)[A::DK / 16], Stage<A>& stage, int warp) {
  using T = typename Stage<A>::T;
  constexpr int DEPTH = A::DK / 16;
  const auto& record = stage.record;
  [[maybe_unused]] Block du[BLOCKS] = {};
  if constexpr (A::DELTA) Products<A>::template add<DEPTH, false>(du, [&](int d) { return ds[d].template to<T>(); }, stage.k);
  UNROLL for (int d = 0; d < DEPTH; ++d) UNROLL for (int i = 0; i < 8; ++i) ds[d][i] *= record.decay[0];
  const auto add = [&](const Operand<T> (&x)[BLOCKS], const float* factors, float sign, auto& tile) {
    Products<A>::template add<BLOCKS, true>(ds, [&](int t) {
      Block scaled = Block::by_column(factors + 16 * t);
      UNROLL for (int i = 0; i < 8; ++i) scaled[i] *= sign * x[t][i];
      return scaled.to<T>();
    }, tile);
  };
  Operand<T> dy[BLOCKS];
  UNROLL for (int t = 0; t < BLOCKS; ++t) dy[t] = stage.v.transposed(t, warp, LEFT);
  if constexpr (A::DELTA) Products<A>::wait(du);
  add(dy, record.q_in, 1, stage.q);
  if constexpr (A::DELTA) {
    Operand<T> dv[BLOCKS];
    solve_back<A>(dv, du, dy, record);
    Products<A>::wait(ds), add(dv, record.k_in, -1, stage.k);
  }
}

// Neighbouring lanes trade a word, so that each stores four columns of a token at once.
template <class A, class T>
DEVICE void store_outputs(const A& a, Block (&y)[BLOCKS], T* to, int tokens, i64 cols) {
  const int lane = lane_index(), odd = lane % 2, col = odd * 8 + lane % 4 / 2 * 4;
  const i64 count = A::WHOLE ? 4 : cols - col;
  to += lane / 4 * a.y.stride[1] + col * a.y.step(3);
  UNROLL for (int t = 0; t < BLOCKS; ++t) {
    const Operand<T> x = y[t].to<T>();
    UNROLL for (int h = 0; h < 2; ++h, to += 8 * a.y.stride[1]) {
      const u32 got = shuffle_xor_word(odd ? x.word[h] : x.word[h + 2], 1);
      const Pack<T, 4> four{{odd ? got : x.word[h], odd ? x.word[h + 2] : got}};
      if (16 * t + 8 * h + lane / 4 < tokens) store_some(a.y, to, count, four);
    }
  }
}

enum Scan { OUTPUTS, STATES, STATE_GRADIENTS };

// Takes a state from `initial` through the chunks of `values` to `last`. Either may be absent.
template <Scan SCAN, class A, class Values, class Initial, class Last>
DEVICE void scan(const A& a, u32 block, const Values& values, const Initial& initial, const Last& last) {
  constexpr int DEPTH = A::DK / 16, STAGES = A::STAGES;
  constexpr int COPIERS = A::THREADS > WORKERS ? A::THREADS - WORKERS : WORKERS;
  static_assert(STAGES * sizeof(Stage<A>) == A::SHARED, "chunked.py must agree on the stages");
  Stage<A>* stages = shared_memory<Stage<A>>();

  const u32 heads = a.v.shape[2], pair = block / u32(a.parts), head = pair % heads;
  const u32 key_head = head / u32(a.group);
  const Sequence sequence = Sequence::at<CHUNK>(a, pair / heads);
  const int chunks = int((sequence.length + CHUNK - 1) / CHUNK);
  const int warp = warp_index(), copier = int(threadIdx.x) - (A::THREADS - COPIERS);
  const i64 first = i64(block % u32(a.parts)) * COLUMNS, left = first + 16 * warp;
  const i64 dk = a.key_dim, cols = a.v.shape[3] - left;
  const bool works = warp < WORKERS / 32 && (cols > 0 || SCAN != OUTPUTS || A::WGMMA);
  const auto nth = [&](int turn) { return SCAN == STATE_GRADIENTS ? chunks - 1 - turn : turn; };
  const bool copies = warp >= (A::THREADS - COPIERS) / 32;

  const auto fetch = [&](int chunk) {
    if (chunk < chunks) {
      Stage<A>& stage = stages[chunk % STAGES];
      const i64 before = i64(nth(chunk)) * CHUNK, tokens = sequence.length - before;
      const auto copy = [&](auto& tile, const auto& x, u32 head, i64 col) {
        const auto* from = x.at(sequence.row, sequence.start + before, head, col);
        tile.template fetch<COPIERS>(copier, from, x.stride[1], tokens, x.shape[3] - col);
      };
      if constexpr (SCAN != STATES) copy(stage.q, a.q, key_head, 0);
      copy(stage.k, a.k, key_head, 0), copy(stage.v, values, head, first);
      fetch_bytes<COPIERS>(copier, stage.record, record_at(a, sequence.first_slot + nth(chunk), head));
    }
    commit_copies();
  };
  // After this a chunk has arrived, and everyone has finished the one before it.
  const auto meet = [&](int chunk) {
    if constexpr (STAGES == 1) {
      __syncthreads();
      if (copies) fetch(chunk);
    }
    if (copies) wait_copies<(STAGES > 1 ? STAGES - 2 : 0)>(), Products<A>::publish();
    __syncthreads();
    if (STAGES > 1 && copies) fetch(chunk + STAGES - 1);
  };
  if (copies)
    for (int chunk = 0; chunk < STAGES - 1; ++chunk) fetch(chunk);

  Block s[DEPTH] = {};
  const auto each_of_state = [&](const auto& state, auto visit) {
    auto* corner = state.at(sequence.index, head, 0, left);
    UNROLL for (int d = 0; d < DEPTH; ++d) UNROLL for (int i = 0; i < 8; ++i) {
      const int row = 16 * d + Block::col(i), col = Block::row(i);
      if (A::WHOLE ? cols > 0 : row < dk && col < cols)
        visit(s[d][i], corner[row * state.stride[2] + col * state.step(3)]);
    }
  };
  if constexpr (Initial::access != Access::absent)
    if (works) each_of_state(initial, [](float& own, float stored) { own = stored; });

  for (int chunk = 0; chunk < chunks; ++chunk) {
    meet(chunk);
    if (!works) continue;
    if constexpr (SCAN != OUTPUTS) {
      using T = typename Stage<A>::T;
      const i64 slot = sequence.first_slot + nth(chunk);
      auto& kept = *(States<T, A::DK>*)a.states.at(SCAN == STATE_GRADIENTS, slot, head, first / COLUMNS);
      UNROLL for (int d = 0; d < DEPTH; ++d) kept.put(warp * DEPTH + d, s[d].template to<T>());
    }
    [[maybe_unused]] Block y[BLOCKS] = {};
    if constexpr (SCAN == STATE_GRADIENTS) retreat<A>(s, stages[chunk % STAGES], warp);
    else advance<SCAN == OUTPUTS, A>(s, y, stages[chunk % STAGES], warp);
    if constexpr (SCAN == OUTPUTS) {
      const i64 before = i64(chunk) * CHUNK;
      const int tokens = int(smaller<i64>(sequence.length - before, CHUNK));
      store_outputs(a, y, a.y.at(sequence.row, sequence.start + before, head, left), cols > 0 ? tokens : 0, cols);
    }
    Products<A>::wait(s);
  }
  if constexpr (Last::access != Access::absent)
    if (works) each_of_state(last, [](float own, float& stored) { stored = own; });
}

KERNEL(linear_attention_scan) { scan<OUTPUTS>(a, blockIdx.x, a.v, a.state, a.final_state); }

// For backward, the state before each chunk and the gradient of the one after it. Neither scan needs
// the other, and each alone would leave much of a card idle.
KERNEL(linear_attention_both_scans) {
  const u32 each = gridDim.x / 2;
  if (blockIdx.x < each) scan<STATE_GRADIENTS>(a, blockIdx.x, a.dy, a.dfinal_state, a.dstate);
  else scan<STATES>(a, blockIdx.x - each, a.v, a.state, Absent{});
}
