// The gradients of a chunk's tokens, given the state S before it and the gradient dS of the state
// after it (across_chunks.cu). With the names of chunk.cuh, D the decays between tokens, and for
// the delta rule L = strictly_lower(D * K K^T) and E = V - diag(k_in) K S:
//
//   dU = scores^T dY + diag(k_out) K dS     dV = solve^T dU, or dU
//   dscores = dY U^T                        dL = -dV U^T
//   dQ = diag(q_in) dY S^T + ...            dK = diag(k_out) U dS^T - diag(k_in) dV S^T + ...
//   dbeta = (dU - L^T dV) . (E - L U), along each row
//
// A gate's gradient is the sum of all terms whose decay passes it. Shorter formulas exist, but they
// subtract rounded terms that strong decay makes equal.
//
// Bytes  q, k, v, dy, a record and two states in; dq, dk and dv out.
// Work   One block for each chunk and value head, which takes 64 columns of v at a time. First each
//        warp has 16 of those: four find U, and four dV. Then each has 16 tokens: four add up dQ,
//        dscores and dL, and four dK.
#include "chunk.cuh"
#include "ptx/stream.cuh"

template <class A>
struct Memory {
  using T = typename decltype(A::k)::Item;
  Tokens<T, A::DK> q, k;
  struct {
    Tokens<T, A::DK> s, ds;  // transposed
    Tokens<T, COLUMNS> v, dy;
  } stages[A::STAGES];
  Tokens<T, CHUNK> u;                            // transposed, as are the next three
  Blocks<T, BLOCKS * BLOCKS> dv, error, dtotal;  // (16 columns, 16 tokens) each
  RecordOf<A> record;
  Triangle<T> system;                            // L
  float sum[CHUNK], beta[CHUNK], q_factor[CHUNK], k_factor[CHUNK];
  // Terms of the gates' gradients, by the token that reads or that writes.
  float read[2][CHUNK], written[CHUNK], crossed[BLOCKS][CHUNK], carried[BLOCKS];
};

DEVICE int half_of(int i) { return i / 2 % 2; }

template <class A>
struct Gradients {
  using T = typename Memory<A>::T;
  using P = Products<A>;
  static constexpr int DEPTH = A::DK / 16;

  const A& a;
  Memory<A>& m;
  const Chunk<A> chunk;
  mutable int warp;

  DEVICE int token(int h) const { return 16 * warp + 8 * h + lane_index() / 4; }

  DEVICE void fetch_columns(int part) const {
    if (part < a.states.shape[3]) {
      auto& stage = m.stages[part % A::STAGES];
      stage.s.template fetch_blocks<A::THREADS>(a.states.at(0, chunk.slot, chunk.head, part));
      stage.ds.template fetch_blocks<A::THREADS>(a.states.at(1, chunk.slot, chunk.head, part));
      const auto copy = [&](auto& tile, const auto& x) {
        const auto* from = x.at(chunk.row, chunk.start, chunk.head, part * COLUMNS);
        tile.template fetch<A::THREADS>(threadIdx.x, from, x.stride[1], chunk.tokens,
                                        x.shape[3] - part * COLUMNS);
      };
      copy(stage.v, a.v), copy(stage.dy, a.dy);
    }
    commit_copies();
  }

  // The decay from each column's token to each row's times the column's key factor, or 0.
  DEVICE Block decays(int j, bool strictly) const {
    Block sums = Block::by_column(m.sum + 16 * j), found = Block::by_column(m.k_factor + 16 * j);
    UNROLL for (int i = 0; i < 8; ++i) {
      const int row = token(half_of(i)), col = 16 * j + Block::col(i);
      found[i] = col + strictly <= row ? found[i] * fast_exp2(m.sum[row] - sums[i]) : 0.0f;
    }
    return found;
  }

  DEVICE void find_system(int first) const {
    for (int j = first; j <= warp; j += 2) {
      Block system{}, factors = decays(j, true);
      UNROLL for (int d = 0; d < DEPTH; ++d) system.add(m.k.block(warp, d, LEFT), m.k.block(j, d, RIGHT));
      UNROLL for (int i = 0; i < 8; ++i) system[i] *= factors[i] * m.k_factor[token(half_of(i))];
      m.system.put(warp, j, system.to<T>());
    }
  }

  template <class Stage>
  DEVICE void find_values(Stage& stage) const {
    Block errors[BLOCKS] = {};
    if constexpr (A::DELTA) {
      P::template add<DEPTH, false>(errors, [&](int d) { return stage.s.block(warp, d, LEFT); }, m.k);
      P::wait(errors);
    }
    [[maybe_unused]] Operand<T> rounded[BLOCKS], u[BLOCKS];
    UNROLL for (int t = 0; t < BLOCKS; ++t) {
      u[t] = stage.v.transposed(t, warp, LEFT);
      if constexpr (A::DELTA) {
        [[maybe_unused]] Block values{};  // NVRTC 12.1 misses its use
        Block k_in = Block::by_column(m.record.k_in + 16 * t), earlier{};
        UNROLL for (int i = 0; i < 8; ++i) errors[t][i] = fmaf(-k_in[i], errors[t][i], u[t][i]);
        rounded[t] = errors[t].template to<T>();
        UNROLL for (int j = 0; j <= t; ++j) values.add(rounded[j], m.record.solve.block(t, j, RIGHT));
        u[t] = values.to<T>();
        UNROLL for (int j = 0; j <= t; ++j) earlier.add(u[j], m.system.block(t, j, RIGHT));
        UNROLL for (int i = 0; i < 8; ++i) errors[t][i] -= earlier[i];
        m.error.put(warp * BLOCKS + t, errors[t].template to<T>());
      }
      m.u.put(warp, t, u[t]);
    }
    P::publish();
  }

  // Returns this lane's part of <S, dS>.
  template <class Stage>
  DEVICE float find_adjoints(Stage& stage) const {
    Block du[BLOCKS] = {}, carried{};
    P::template add<DEPTH, false>(du, [&](int d) {
      const Operand<T> ds = stage.ds.block(warp, d, LEFT);
      return carried.add(ds, stage.s.block(warp, d, RIGHT)), ds;
    }, m.k);
    Operand<T> dy[BLOCKS], dv[BLOCKS];
    UNROLL for (int t = 0; t < BLOCKS; ++t) dy[t] = stage.dy.transposed(t, warp, LEFT);
    P::wait(du);
    solve_back<A>(dv, du, dy, m.record);
    UNROLL for (int t = 0; t < BLOCKS; ++t) {
      m.dv.put(warp * BLOCKS + t, dv[t]);
      if constexpr (A::DELTA) {
        Block later{};
        UNROLL for (int j = t; j < BLOCKS; ++j) later.add(dv[j], m.system.transposed(j, t, RIGHT));
        UNROLL for (int i = 0; i < 8; ++i) du[t][i] -= later[i];
        m.dtotal.put(warp * BLOCKS + t, du[t].template to<T>());
      }
    }
    float own = 0.0f;
    UNROLL for (int i = 0; i < 8; ++i) own += Block::row(i) == Block::col(i) ? carried[i] : 0.0f;
    return own;
  }

  // Calls first(stage) and then second(stage, part) for each 64 columns, all warps in step.
  template <class First, class Second>
  DEVICE void each_part(First first, Second second) const {
    _Pragma("unroll 1") for (int part = 0; part < a.states.shape[3]; ++part) {
      warp = u32(warp_index()) % BLOCKS;  // anew, or addresses would hold registers throughout
      wait_copies<A::STAGES - 1>(), P::publish();
      sync_block();
      first(m.stages[part % A::STAGES]);
      sync_block();
      second(m.stages[part % A::STAGES], part);
      sync_block();
      if constexpr (A::REFILLS) fetch_columns(part + A::STAGES);
      else commit_copies();
    }
  }

  // Writes 32 columns of this warp's tokens.
  template <class Target>
  DEVICE void store(const Target& out, int col, const Operand<T>& left, const Operand<T>& right) const {
    col += lane_index() % 4 * 8;
    UNROLL for (int h = 0; h < 2; ++h) {
      Pack<T, 8> pack{{left.word[h], left.word[h + 2], right.word[h], right.word[h + 2]}};
      transpose_in_fours(pack.word);
      auto* const to = out.at(chunk.row, chunk.start + token(h), chunk.head, col);
      const int room = token(h) < chunk.tokens ? int(out.shape[3]) - col : 0;
      if (room > 0) store_some(out, to, A::WHOLE ? 8 : room, pack);
    }
  }

  template <class Tile>
  DEVICE Sums<2> dot_rows(Block (&g)[DEPTH], Tile& x) const {
    Sums<2> dots{};
    UNROLL for (int d = 0; d < DEPTH; ++d) {
      const Operand<T> own = x.block(warp, d, LEFT);
      UNROLL for (int i = 0; i < 8; ++i) dots[half_of(i)] = fmaf(g[d][i], own[i], dots[half_of(i)]);
    }
    return warp_reduce<4>(dots);
  }

  // Takes a gradient that holds the norm constant back through the norm, and writes it.
  template <class Target, class Tile>
  DEVICE void finish(const Target& out, Block (&g)[DEPTH], Tile& x, const float* factors) const {
    if constexpr (A::L2NORM) {
      Sums<2> along = dot_rows(g, x);
      UNROLL for (int h = 0; h < 2; ++h) along[h] *= factors[token(h)] * factors[token(h)];
      UNROLL for (int d = 0; d < DEPTH; ++d) {
        const Operand<T> own = x.block(warp, d, LEFT);
        UNROLL for (int i = 0; i < 8; ++i) g[d][i] = fmaf(-along[half_of(i)], own[i], g[d][i]);
      }
    }
    UNROLL for (int d = 0; d < DEPTH; d += 2) store(out, 16 * d, g[d].template to<T>(), g[d + 1].template to<T>());
  }

  template <class Target>
  DEVICE void store_for_token(const Target& out, int own, float value) const {
    if constexpr (Target::access != Access::absent)
      if (own < chunk.tokens) store_float(out.at(chunk.row, chunk.start + own, chunk.head), value);
  }

  // It leaves the gradients of Q K^T and K K^T in the places of the scores and of L.
  DEVICE void queries() const {
    Block dq[DEPTH] = {}, dscores[BLOCKS] = {}, dsystem[BLOCKS] = {}, dbeta{};
    each_part([&](auto& stage) { find_values(stage); }, [&](auto& stage, int part) {
      Operand<T> dy[BLOCKS], dv[BLOCKS];
      UNROLL for (int c = 0; c < BLOCKS; ++c) dy[c] = stage.dy.block(warp, c, LEFT), dv[c] = m.dv.transposed(c * BLOCKS + warp, LEFT);
      const auto add = [&](auto& sums, const auto& x, auto& tile, int count) {
        P::template add<BLOCKS, true>(sums, [&](int c) { return x[c]; }, tile, 0, {0, BLOCKS}, count);
      };
      add(dq, dy, stage.s, DEPTH), add(dscores, dy, m.u, warp + 1);
      if constexpr (A::DELTA) {
        add(dsystem, dv, m.u, warp + 1);
        UNROLL for (int c = 0; c < BLOCKS; ++c)
          dbeta.add(m.dtotal.transposed(c * BLOCKS + warp, LEFT), m.error.transposed(c * BLOCKS + warp, RIGHT));
      }
      UNROLL for (int c = 0; c < BLOCKS; c += 2) store(a.dv, part * COLUMNS + 16 * c, dv[c], dv[c + 1]);
      P::wait(dq, dscores, dsystem);
    });
    UNROLL for (int i = 0; i < 8; ++i) {
      if (A::DELTA && Block::row(i) == Block::col(i)) store_for_token(a.dbeta, token(half_of(i)), dbeta[i]);
      UNROLL for (int d = 0; d < DEPTH; ++d) dq[d][i] *= m.record.q_in[token(half_of(i))];
    }
    Sums<2> from_state = dot_rows(dq, m.q), within{};
    UNROLL for (int j = 0; j < BLOCKS; ++j) {
      Sums<4> columns{};
      if (j <= warp) {
        const Operand<T> scores = m.record.scores.block(warp, j, LEFT);
        const Operand<T> system = A::DELTA ? m.system.block(warp, j, LEFT) : Operand<T>{};
        Block factors = decays(j, false);
        UNROLL for (int i = 0; i < 8; ++i) {
          const int row = token(half_of(i));
          const bool below = 16 * j + Block::col(i) < row;
          const float term = below ? dscores[j][i] * scores[i] - dsystem[j][i] * system[i] : 0.0f;
          within[half_of(i)] += term, columns[i / 4 * 2 + i % 2] += term;
          dscores[j][i] *= factors[i] * m.q_factor[row] * a.scale;
          dsystem[j][i] *= below ? -factors[i] * m.k_factor[row] : 0.0f;
        }
        __syncwarp();
        m.record.scores.put(warp, j, dscores[j].template to<T>());
        if constexpr (A::DELTA) m.system.put(warp, j, dsystem[j].template to<T>());
        else dscores[j].scale_columns(m.beta + 16 * j);
        UNROLL for (int mask = 4; mask < 32; mask *= 2) columns = columns + shuffle_xor(columns, mask);
      }
      if (lane_index() < 4)
        UNROLL for (int e = 0; e < 4; ++e) m.crossed[warp][16 * j + Block::col(e / 2 * 4 + e % 2)] = columns[e];
    }
    within = warp_reduce<4>(within);
    if (lane_index() % 4 == 0)
      UNROLL for (int h = 0; h < 2; ++h) m.read[0][token(h)] = from_state[h] + within[h];
    sync_block();
    P::template add<BLOCKS, true>(dq, [&](int j) { return dscores[j].template to<T>(); }, m.k, 0, {0, warp + 1});
    if (PRESENT(a.dgate) && warp == 0) sum_gate_terms();
    P::wait(dq);
    finish(a.dq, dq, m.q, m.q_factor);
  }

  // A token's gate gets what is written before it, and what is read from it on. A lane has two.
  DEVICE void sum_gate_terms() const {
    const int lane = lane_index();
    float read[2], written[2], carried = 0.0f;
    UNROLL for (int h = 0; h < 2; ++h) {
      const int t = 2 * lane + h;
      read[h] = m.read[0][t], written[h] = m.written[t];
      UNROLL for (int w = 0; w < BLOCKS; ++w) read[h] -= m.crossed[w][t];
      read[h] += m.read[1][t];
    }
    UNROLL for (int w = 0; w < BLOCKS; ++w) carried += m.carried[w] * m.record.decay[0];
    float before = shuffle(written[0] + written[1], lane - 1), after = shuffle(read[0] + read[1], lane + 1);
    before = lane > 0 ? before : 0.0f, after = lane < 31 ? after : 0.0f;
    UNROLL for (int step = 1; step < 32; step *= 2) {
      const float earlier = shuffle(before, lane - step), later = shuffle(after, lane + step);
      before += lane >= step ? earlier : 0.0f, after += lane + step < 32 ? later : 0.0f;
    }
    store_for_token(a.dgate, 2 * lane, carried + before + (read[0] + read[1] + after));
    store_for_token(a.dgate, 2 * lane + 1, carried + before + written[0] + (read[1] + after));
  }

  DEVICE void keys() const {
    Block dk[DEPTH] = {};
    Sums<4> terms{};  // what each of the lane's two tokens writes, and reads
    float carried = 0.0f, k_in[2], k_out[2];
    UNROLL for (int h = 0; h < 2; ++h) {
      k_in[h] = -m.k_factor[token(h)] * fast_exp2(m.sum[token(h)]);
      k_out[h] = m.k_factor[token(h)] * fast_exp2(m.sum[CHUNK - 1] - m.sum[token(h)]);
    }
    each_part([&](auto& stage) { carried += find_adjoints(stage); }, [&](auto& stage, int) {
      const auto add = [&](auto x, auto& state, const float (&factors)[2], int term) {
        constexpr int WIDTH = A::WGMMA ? DEPTH : 2;
        Operand<T> left[BLOCKS];
        UNROLL for (int c = 0; c < BLOCKS; ++c) left[c] = x(c);
        UNROLL for (int first = 0; first < DEPTH; first += WIDTH) {
          Block sums[WIDTH] = {};
          P::template add<BLOCKS, true>(sums, [&](int c) { return left[c]; }, state, first);
          P::wait(sums);
          UNROLL for (int n = 0; n < WIDTH; ++n) {
            const Operand<T> k = m.k.block(warp, first + n, LEFT);
            UNROLL for (int i = 0; i < 8; ++i) {
              dk[first + n][i] = fmaf(factors[half_of(i)], sums[n][i], dk[first + n][i]);
              terms[term + half_of(i)] = fmaf(sums[n][i], k[i], terms[term + half_of(i)]);
            }
          }
        }
      };
      add([&](int c) { return m.u.transposed(c, warp, LEFT); }, stage.ds, k_out, 0);
      if constexpr (A::DELTA) add([&](int c) { return m.dv.transposed(c * BLOCKS + warp, LEFT); }, stage.s, k_in, 2);
    });
    terms = warp_reduce<4>(terms), carried = warp_reduce(carried);
    if (lane_index() == 0) m.carried[warp] = carried;
    if (lane_index() % 4 == 0) UNROLL for (int h = 0; h < 2; ++h) {
      m.written[token(h)] = terms[h] * k_out[h] * (A::DELTA ? 1.0f : m.beta[token(h)]);
      m.read[1][token(h)] = terms[2 + h] * k_in[h];
    }
    sync_block();
    const auto add_transposed = [&](const Triangle<T>& weights, auto& tile) {
      P::template add<BLOCKS, true>(dk, [&](int j) { return weights.transposed(j, warp, LEFT); }, tile, 0, {warp, BLOCKS});
    };
    add_transposed(m.record.scores, m.q);
    if constexpr (A::DELTA) {
      add_transposed(m.system, m.k);
      P::template add<BLOCKS, true>(dk, [&](int j) { return m.system.block(warp, j, LEFT); }, m.k, 0, {0, warp + 1});
    }
    P::wait(dk);
    if constexpr (!A::DELTA && PRESENT(a.beta)) {
      Sums<2> dbeta = dot_rows(dk, m.k);
      UNROLL for (int i = 0; i < 8; ++i) {
        if (i < 2 && lane_index() % 4 == 0) store_for_token(a.dbeta, token(i), dbeta[i]);
        UNROLL for (int d = 0; d < DEPTH; ++d) dk[d][i] *= m.beta[token(half_of(i))];
      }
    }
    finish(a.dk, dk, m.k, m.k_factor);
  }

  static DEVICE void sync_block() { sync_apart_at(1, A::THREADS); }
};

// A block has its multiprocessor to itself, so nothing hides its first loads. It asks L2 for those of
// the block that is likely to follow it.
template <class A>
DEVICE void prefetch_next(const A& a) {
  if (blockIdx.x + a.wave >= gridDim.x) return;
  const Chunk<A> next(a, blockIdx.x + a.wave);
  const int token = threadIdx.x % CHUNK, which = threadIdx.x / CHUNK;
  if (token >= next.tokens) return;
  const auto row = [&](const auto& x, u32 head) {
    for (int col = 0; col < x.shape[3]; col += 64) prefetch_l2(x.at(next.row, next.start + token, head, col));
  };
  if (which < 2) row(which ? a.k : a.q, next.head / u32(a.group));
  else row(which > 2 ? a.dy : a.v, next.head);
  if (token == 0 && which < 2) prefetch_range(a.states.at(which, next.slot, next.head), 2 * a.states.stride[2]);
  if (token == 0 && which == 2) prefetch_range(record_at(a, next.slot, next.head), A::RECORD_BYTES);
}

KERNEL(linear_attention_chunk_gradients) {
  static_assert(sizeof(Memory<A>) <= A::SHARED, "chunked.py must give this much memory");
  auto& m = *shared_memory<Memory<A>>();
  Chunk<A> chunk(a);
  if (!chunk.tokens) return;
  chunk.warp = u32(warp_index()) % BLOCKS;  // as a warpgroup's products have them
  const Gradients<A> gradients{a, m, chunk, chunk.warp};
  const int role = warp_index() / BLOCKS;
  const Gates<A> gates(a, chunk, warp_index() == 0);
  fetch_bytes<A::THREADS>(threadIdx.x, m.record, record_at(a, chunk.slot, chunk.head));
  chunk.fetch(a, m.q, a.q), chunk.fetch(a, m.k, a.k);
  gradients.fetch_columns(0);
  if (warp_index() == 0) sum_gates(a, chunk, gates, m);
  wait_copies<1>();
  __syncthreads();
  chunk.find_factors(role ? m.k_factor : m.q_factor, role ? m.k : m.q, 1.0f);
  UNROLL for (int part = 1; part < A::STAGES; ++part) gradients.fetch_columns(part);
  __syncthreads();
  if constexpr (A::DELTA) gradients.find_system(role);
  prefetch_next(a);
  if (role) gradients.keys();
  else gradients.queries();
}
