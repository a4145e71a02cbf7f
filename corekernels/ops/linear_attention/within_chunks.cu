// The first half of chunked linear attention: all that does not depend on the state, for every
// chunk and head at once. Each leaves a Record (chunk.cuh). Every decay in it runs forward in
// time, so none is above 1 and strong decay can only underflow.
//
// Bytes  q and k in, a record out. With a gate for each channel: that in, and q and k out again.
// Work   One block for each chunk and value head; each of its four warps has 16 tokens.
#include "chunk.cuh"

template <class T, int DK>
struct HeadGateMemory {
  union {
    Tokens<T, DK> q;
    float system[CHUNK][CHUNK + 4];  // -A, once the warps have read q
  };
  Tokens<T, DK> k;
  float sum[CHUNK], beta[CHUNK], q_factor[CHUNK], k_factor[CHUNK];  // sum: of the log2 decays
};

// One row of (I + A)^-1 diag(beta), by substitution in float32. Two warps share the rows.
template <class T, class Memory>
DEVICE void solve_row(Triangle<T>& solve, Memory& memory, int row) {
  float x[CHUNK];
  UNROLL for (int j = 0; j < CHUNK; ++j) x[j] = j == row;
  const auto eliminate = [&](int m) {
    UNROLL for (int first = 0; first < CHUNK; first += 4) {
      if (first >= m) continue;
      const auto entries = Pack<float, 4>::load(memory.system[m] + first);
      UNROLL for (int j = 0; j < 4; ++j)
        if (first + j < m) x[first + j] = fmaf(x[m], entries[j], x[first + j]);
    }
  };
  if (row >= 32) UNROLL for (int m = CHUNK - 1; m >= 32; --m) eliminate(m);
  UNROLL for (int m = 31; m > 0; --m) eliminate(m);
  UNROLL for (int col = 0; col < CHUNK; col += 8) {
    const auto beta = Pack<float, 8>::load(memory.beta + col);
    float values[8];
    UNROLL for (int j = 0; j < 8; ++j) values[j] = x[col + j] * beta[j];
    if (col / 16 <= row / 16) solve.put_in_row(row, col, Pack<T, 8>::of(values));
  }
}

// For a gate that is common to the head. With D[i, j] the decay from token j to token i:
//
//   scores = lower(D * Q K^T),  A = diag(beta) strictly_lower(D * K K^T)
//
// Without DELTA there is no A, and beta goes with k.
KERNEL(linear_attention_head_gates) {
  using T = ITEM(a.k);
  constexpr int DEPTH = A::DK / 16;
  auto& memory = *shared_memory<HeadGateMemory<T, A::DK>>();
  static_assert(sizeof(memory) == A::SHARED, "chunked.py must agree on the shared memory");
  const Chunk<A> chunk(a);
  if (!chunk.tokens) return;
  auto& record = *record_at(a, chunk.slot, chunk.head);
  const int warp = chunk.warp;

  const Gates<A> gates(a, chunk, warp == 0);
  chunk.fetch(a, memory.q, a.q), chunk.fetch(a, memory.k, a.k);
  if (warp == 0) sum_gates(a, chunk, gates, memory);
  wait_copies<0>();
  __syncthreads();
  chunk.find_factors(memory.q_factor, memory.q, a.scale);
  chunk.find_factors(memory.k_factor, memory.k, 1.0f);
  Operand<T> q[DEPTH];
  UNROLL for (int d = 0; d < DEPTH; ++d) q[d] = memory.q.block(warp, d, LEFT);
  __syncthreads();

  for (int j = 0; j <= warp; ++j) {
    Block scores{}, system{};
    UNROLL for (int d = 0; d < DEPTH; ++d) {
      const Operand<T> k = memory.k.block(j, d, RIGHT);
      scores.add(q[d], k);
      if constexpr (A::DELTA) system.add(memory.k.block(warp, d, LEFT), k);
    }
    Block sums = Block::by_column(memory.sum + 16 * j);
    Block factors = Block::by_column(memory.k_factor + 16 * j);
    if constexpr (!A::DELTA && PRESENT(a.beta)) factors.scale_columns(memory.beta + 16 * j);
    UNROLL for (int i = 0; i < 8; ++i) {
      const int row = 16 * warp + Block::row(i), col = 16 * j + Block::col(i);
      const float factor = fast_exp2(memory.sum[row] - sums[i]) * factors[i];
      scores[i] = col <= row ? scores[i] * factor * memory.q_factor[row] : 0.0f;
      system[i] *= factor * (-memory.beta[row] * memory.k_factor[row]);
    }
    record.scores.put(warp, j, scores.to<T>());
    if constexpr (A::DELTA) UNROLL for (int i = 0; i < 8; i += 2) {
      float* to = memory.system[16 * warp + Block::row(i)] + 16 * j + Block::col(i);
      Pack<float, 2>::of({system[i], system[i + 1]}).store(to);
    }
  }

  const int t = 32 * warp + lane_index();
  if (t < CHUNK) {
    const float last = memory.sum[CHUNK - 1], since_start = fast_exp2(memory.sum[t]);
    const float weight = memory.k_factor[t] * (A::DELTA ? 1.0f : memory.beta[t]);
    record.q_in[t] = memory.q_factor[t] * since_start;
    record.k_out[t] = weight * fast_exp2(last - memory.sum[t]);
    if (t < 4) record.decay[t] = fast_exp2(last);
    if constexpr (A::DELTA) record.k_in[t] = weight * since_start;
  }
  if constexpr (A::DELTA) {
    __syncthreads();
    // The record is found anew: holding its address would spill a register.
    if (t < CHUNK) solve_row(record_at(a, chunk.slot, chunk.head)->solve, memory, t);
  }
}

template <class T, int DK>
struct ChannelGateMemory {
  Tokens<T, DK> q, k;
  float q_factor[CHUNK], k_factor[CHUNK];
  struct {
    T keys[BLOCKS][2][32][8];  // each warp's two Operands
    float decay[BLOCKS][32];   // over each warp's tokens
  } slabs[2];                // taken in turns, so that one barrier for each is enough
};

// 16 tokens by 32 channels, of which a lane has 8 channels of tokens lane / 4 and lane / 4 + 8.
struct Slab {
  float at[2][8];

  // Half of the channels. Their order does not matter in a product of two slabs.
  template <class T>
  DEVICE Operand<T> operand(int half) const {
    float values[8];
    UNROLL for (int i = 0; i < 8; ++i) values[i] = at[i / 2 % 2][4 * half + i / 4 * 2 + i % 2];
    return Operand<T>::of(values);
  }

  template <class T>
  DEVICE Block times_own_transpose() const {
    Block product{};
    UNROLL for (int half = 0; half < 2; ++half) product.add(operand<T>(half), operand<T>(half));
    return product;
  }

  DEVICE void scale(const Pack<float, 8>& factors) {
    UNROLL for (int e = 0; e < 8; ++e) at[0][e] *= factors[e], at[1][e] *= factors[e];
  }
};

// Adds the scores among a warp's own 16 tokens, below the diagonal. Spans of 1, 2, 4 and 8 tokens
// are joined in pairs. At each level q has decayed since the start of its span and k until the
// end of its own, so the later span's q times the earlier one's k is just what the pair needs.
// `decay` is that over each span: in the end over all 16 tokens, in its first row.
template <class T>
DEVICE void join_spans(Block& scores, Slab& q, Slab& k, Slab& decay) {
  UNROLL for (int span = 1; span < 16; span *= 2) {
    [[maybe_unused]] Slab facing;  // NVRTC 12.1 misses its use
    Slab other;
    UNROLL for (int h = 0; h < 2; ++h) UNROLL for (int e = 0; e < 8; ++e)
      other.at[h][e] = span < 8 ? shuffle_xor(decay.at[h][e], 4 * span) : decay.at[1 - h][e];
    UNROLL for (int h = 0; h < 2; ++h) UNROLL for (int e = 0; e < 8; ++e) {
      const bool later = span < 8 ? lane_index() & 4 * span : h;
      facing.at[h][e] = later ? q.at[h][e] : k.at[h][e];
      if (later) q.at[h][e] *= other.at[h][e];
      else k.at[h][e] *= other.at[h][e];
      decay.at[h][e] *= other.at[h][e];
    }
    Block product = facing.times_own_transpose<T>();
    UNROLL for (int i = 0; i < 8; ++i)
      if ((Block::row(i) ^ Block::col(i)) / span == 1 && Block::row(i) & span)
        scores[i] += product[i];
  }
}

// For a gate for each channel, where the decay can't be taken out of the product:
//
//   scores[i, j] = sum_c q[i, c] k[j, c] decay_c(j to i)
//
// It also writes q as decayed since the chunk's start, and k as decayed until its end.
KERNEL(linear_attention_channel_gates) {
  using T = ITEM(a.k);
  auto& memory = *shared_memory<ChannelGateMemory<T, A::DK>>();
  static_assert(sizeof(memory) == A::SHARED, "chunked.py must agree on the shared memory");
  const Chunk<A> chunk(a);
  if (!chunk.tokens) return;
  auto& record = *record_at(a, chunk.slot, chunk.head);
  const int warp = chunk.warp, lane = lane_index(), own = lane % 4 * 8;
  const int tokens[2] = {16 * warp + lane / 4, 16 * warp + lane / 4 + 8};

  const auto channels_from = [&](int channel) { return A::WHOLE ? 8 : a.k.shape[3] - channel; };
  Pack<ITEM(a.gate), 8> gates[2] = {};
  const auto load_gates = [&](int channel) {
    if constexpr (PRESENT(a.gate)) UNROLL for (int h = 0; h < 2; ++h) {
      const auto* from = a.gate.at(chunk.row, chunk.start + tokens[h], chunk.head, channel);
      if (tokens[h] < chunk.tokens) gates[h] = load_some<8>(a.gate, from, channels_from(channel));
    }
  };
  chunk.fetch(a, memory.q, a.q), chunk.fetch(a, memory.k, a.k);
  load_gates(own);
  wait_copies<0>();
  __syncthreads();
  chunk.find_factors(memory.q_factor, memory.q, a.scale);
  chunk.find_factors(memory.k_factor, memory.k, 1.0f);
  __syncwarp();

  Block within{}, across[BLOCKS - 1] = {};
  Sums<2> diagonal{};
  _Pragma("unroll 1") for (int first = 0; first < A::DK; first += 32) {
    const int channel = first + own;
    auto& slab = memory.slabs[first / 32 % 2];
    Slab q, k, decay;
    float bonus[8];
    load_bonus(a, bonus, chunk.head, channel, channels_from(channel));
    UNROLL for (int h = 0; h < 2; ++h) {
      const auto raw_q = Pack<T, 8>::load(memory.q.place(warp, u32(first) / 16, 8 * h + lane / 4, own));
      const auto raw_k = Pack<T, 8>::load(memory.k.place(warp, u32(first) / 16, 8 * h + lane / 4, own));
      UNROLL for (int e = 0; e < 8; ++e) {
        q.at[h][e] = raw_q[e] * memory.q_factor[tokens[h]];
        k.at[h][e] = A::L2NORM ? raw_k[e] * memory.k_factor[tokens[h]] : raw_k[e];
        decay.at[h][e] = fast_exp(gates[h][e]);
        diagonal[h] = fmaf(q.at[h][e] * bonus[e], k.at[h][e], diagonal[h]);
        if constexpr (!A::RWKV) q.at[h][e] *= decay.at[h][e];
      }
    }
    join_spans<T>(within, q, k, decay);
    if (first + 32 < A::DK) load_gates(channel + 32);

    UNROLL for (int half = 0; half < 2; ++half)
      k.operand<T>(half).store(slab.keys[warp][half][lane]);
    if (lane < 4) Pack<float, 8>::of(decay.at[0]).store(slab.decay[warp] + own);
    __syncthreads();
    const auto decay_over = [&](int j) { return Pack<float, 8>::load(slab.decay[j] + own); };
    UNROLL for (int j = BLOCKS - 2; j >= 0; --j) {
      if (j >= warp) {
        k.scale(decay_over(j + 1));
        continue;
      }
      UNROLL for (int half = 0; half < 2; ++half)
        across[j].add(q.operand<T>(half), Operand<T>::load(slab.keys[j][half][lane]));
      q.scale(decay_over(j));
    }
    if (warp == 0) {
      float whole = 1.0f;
      UNROLL for (int j = 0; j < BLOCKS; ++j) whole *= slab.decay[j][lane];
      record.decay[first + lane] = whole;
    }
    UNROLL for (int h = 0; h < 2; ++h) {
      if (tokens[h] >= chunk.tokens) continue;
      const i64 token = chunk.start + tokens[h];
      Pack<T, 8>::of(q.at[h]).store(a.decayed_q.at(chunk.row, token, chunk.head, channel));
      Pack<T, 8>::of(k.at[h]).store(a.decayed_k.at(chunk.row, token, chunk.head, channel));
    }
  }

  diagonal = warp_reduce<4>(diagonal);
  UNROLL for (int i = 0; i < 8; ++i)
    if (Block::row(i) == Block::col(i)) within[i] = diagonal[i / 4];
  record.scores.put(warp, warp, within.to<T>());
  UNROLL for (int j = 0; j < BLOCKS - 1; ++j)
    if (j < warp) record.scores.put(warp, j, across[j].to<T>());
}
