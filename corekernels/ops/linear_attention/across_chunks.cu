// The second half of chunked linear attention: carries the state from chunk to chunk and writes
// the output. chunk.cuh has the formula.
//
// Bytes  q, k, v and the records in, y out. No state between chunks reaches memory.
// Work   One block for each sequence, value head and 64 columns of v. Four warps each keep 16
//        columns of the state in float32 registers, transposed: so every product's result is
//        already laid out as the next one's operand, and they exchange nothing. Any further
//        warps take over the copying of the next STAGES - 1 chunks into shared memory.
#include "chunk.cuh"

constexpr int WORKERS = 128, COLUMNS = 16 * WORKERS / 32;

template <class A>
struct Stage {
  using T = typename decltype(A::k)::Item;
  Tokens<T, A::DK> q, k;
  Tokens<T, COLUMNS> v;
  RecordOf<A> record;
};

// One warp's step over a chunk. `s` is its part of the transposed state; `y` gets its outputs.
template <class A>
DEVICE void advance(Block (&s)[A::DK / 16], Block (&y)[BLOCKS], const Stage<A>& stage, int warp) {
  using T = typename Stage<A>::T;
  constexpr int DEPTH = A::DK / 16;
  const auto& record = stage.record;

  Block known[BLOCKS] = {};  // (K S)^T
  UNROLL for (int d = 0; d < DEPTH; ++d) {
    const Operand<T> state = s[d].template to<T>();
    UNROLL for (int t = 0; t < BLOCKS; ++t) {
      if constexpr (A::DELTA) known[t].add(state, stage.k.block(t, d, RIGHT));
      y[t].add(stage.q.block(t, d, LEFT), state);
    }
    if constexpr (A::CHANNELS) s[d].scale_columns(record.decay + 16 * d);
    else UNROLL for (int i = 0; i < 8; ++i) s[d][i] *= record.decay[0];
  }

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

  UNROLL for (int t = 0; t < BLOCKS; ++t) {
    UNROLL for (int j = t; j < BLOCKS; ++j) y[j].add(record.scores.block(j, t, LEFT), u[t]);
    UNROLL for (int d = 0; d < DEPTH; ++d) s[d].add(written[t], stage.k.transposed(t, d, RIGHT));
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

KERNEL(linear_attention_scan) {
  constexpr int DEPTH = A::DK / 16, STAGES = A::STAGES;
  constexpr int COPIERS = A::THREADS > WORKERS ? A::THREADS - WORKERS : WORKERS;
  static_assert(STAGES * sizeof(Stage<A>) == A::SHARED, "chunked.py must agree on the stages");
  Stage<A>* stages = shared_memory<Stage<A>>();

  const u32 heads = a.v.shape[2], pair = blockIdx.x / u32(a.parts), head = pair % heads;
  const u32 key_head = head / u32(a.group);
  const Sequence sequence = Sequence::at<CHUNK>(a, pair / heads);
  const int chunks = int((sequence.length + CHUNK - 1) / CHUNK);
  const int warp = warp_index(), copier = int(threadIdx.x) - (A::THREADS - COPIERS);
  const i64 first = i64(blockIdx.x % u32(a.parts)) * COLUMNS, left = first + 16 * warp;
  const i64 dk = a.final_state.shape[2], cols = a.v.shape[3] - left;
  const bool works = warp < WORKERS / 32 && cols > 0, copies = warp >= (A::THREADS - COPIERS) / 32;

  const auto fetch = [&](int chunk) {
    if (chunk < chunks) {
      Stage<A>& stage = stages[chunk % STAGES];
      const i64 before = i64(chunk) * CHUNK, tokens = sequence.length - before;
      const auto copy = [&](auto& tile, const auto& x, u32 head, i64 col) {
        const auto* from = x.at(sequence.row, sequence.start + before, head, col);
        tile.template fetch<COPIERS>(copier, from, x.stride[1], tokens, x.shape[3] - col);
      };
      copy(stage.q, a.q, key_head, 0), copy(stage.k, a.k, key_head, 0);
      copy(stage.v, a.v, head, first);
      const u8* from = (const u8*)record_at(a, sequence.first_slot + chunk, head) + 16 * copier;
      u8* to = (u8*)&stage.record + 16 * copier;
      UNROLL for (int at = 0; at < A::RECORD_BYTES; at += 16 * COPIERS)
        if (at + 16 * copier < A::RECORD_BYTES) copy_async(to + at, from + at);
    }
    commit_copies();
  };
  // After this a chunk has arrived, and everyone has finished the one before it.
  const auto meet = [&](int chunk) {
    if constexpr (STAGES == 1) {
      __syncthreads();
      if (copies) fetch(chunk);
    }
    if (copies) wait_copies<(STAGES > 1 ? STAGES - 2 : 0)>();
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
      if (A::WHOLE || (row < dk && col < cols))
        visit(s[d][i], corner[row * state.stride[2] + col * state.step(3)]);
    }
  };
  if constexpr (PRESENT(a.state))
    if (works) each_of_state(a.state, [](float& own, float stored) { own = stored; });

  for (int chunk = 0; chunk < chunks; ++chunk) {
    meet(chunk);
    if (!works) continue;
    Block y[BLOCKS] = {};
    advance<A>(s, y, stages[chunk % STAGES], warp);
    const i64 before = i64(chunk) * CHUNK;
    const int tokens = int(smaller<i64>(sequence.length - before, CHUNK));
    store_outputs(a, y, a.y.at(sequence.row, sequence.start + before, head, left), tokens, cols);
  }
  if (works) each_of_state(a.final_state, [](float own, float& stored) { stored = own; });
}
