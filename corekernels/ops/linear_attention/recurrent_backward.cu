// The backward of linear attention token by token, all in float32: for float32 inputs, and for
// gates of each channel. With P = a S the decayed state, and D the gradient of the next one:
//
//   D += scale q dy^T;  du = D^T k;  dq = scale (P + k u^T) dy;  dk = D u
//   with DELTA  dk -= P dv  and  D -= k dv^T,  where dv = beta du
//   dgate = sum(D * P) along each row;  D = a D
//
// Bytes  Each token's state, three times through L2. It suits checking more than long training.
// Work   A block takes a sequence's head at a time. It keeps the state before each chunk, and goes
//        back through the chunks, making those within one again. A warp has whole rows.
#include "rule.cuh"

constexpr int CHUNK = 64, MOST = 256;  // rows of a state

template <class A>
struct Head {
  static constexpr int WARPS = A::THREADS / 32;
  struct Memory {
    float q[MOST], k[MOST], decay[MOST], bonus[MOST], dq[MOST], dk[MOST], dgate[MOST], dbonus[MOST];
    float shares[2][WARPS][32];
  };

  const A& a;
  Memory& m;
  const Sequence sequence;
  const u32 head;
  const int dk, dv, warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  float beta, q_factor, k_factor;

  // Of a value for each row, which each warp adds up for itself.
  template <class Value>
  DEVICE float over_rows(Value value) const {
    float sum = 0.0f;
    for (int r = lane; r < dk; r += 32) sum += value(r);
    return warp_reduce(sum);
  }

  DEVICE void load_token(i64 t) {
    const auto given = [&](const auto& x, int r) {
      return to_float(*x.at(sequence.row, t, head / u32(a.group), r));
    };
    const auto factor = [&](const auto& x) {
      return A::L2NORM ? inverse_norm(over_rows([&](int r) { return given(x, r) * given(x, r); })) : 1.0f;
    };
    beta = beta_at(a, sequence.row, t, head), q_factor = factor(a.q), k_factor = factor(a.k);
    __syncthreads();
    if (const int r = threadIdx.x; r < dk) {
      m.q[r] = given(a.q, r) * q_factor, m.k[r] = given(a.k, r) * k_factor;
      if constexpr (decltype(a.gate)::rank == 4) m.decay[r] = expf(to_float(*a.gate.at(sequence.row, t, head, r)));
      else m.decay[r] = fast_exp2(log2_decay(a, sequence.row, t, head));
      m.dq[r] = m.dk[r] = m.dgate[r] = 0.0f;
    }
    __syncthreads();
  }

  // The totals over the warps of two values for each lane.
  DEVICE Sums<2> down_columns(float first, float second) const {
    m.shares[0][warp][lane] = first, m.shares[1][warp][lane] = second;
    __syncthreads();
    Sums<2> sums{};
    UNROLL for (int w = 0; w < WARPS; ++w) sums[0] += m.shares[0][w][lane], sums[1] += m.shares[1][w][lane];
    __syncthreads();
    return sums;
  }

  // A thread alone touches its elements of every state: visit(row, index).
  template <class Visit>
  DEVICE void own_rows(int column, Visit visit) const {
    if (column < dv) _Pragma("unroll 4") for (int r = warp; r < dk; r += WARPS) visit(r, r * dv + column);
  }

  template <class Visit>
  DEVICE void own_elements(Visit visit) const {
    for (int column = lane; column < dv; column += 32)
      own_rows(column, [&](int r, int at) { visit(r, column, at); });
  }

  template <class Source>
  DEVICE float at_column(const Source& x, i64 t, int column) const {
    return column < dv ? to_float(*x.at(sequence.row, t, head, column)) : 0.0f;
  }

  DEVICE void advance(i64 t, const float* from, float* to) {
    load_token(t);
    for (int column = lane; column - lane < dv; column += 32) {
      float known = 0.0f;
      if constexpr (A::DELTA) {
        own_rows(column, [&](int r, int at) { known += m.k[r] * m.decay[r] * from[at]; });
        known = down_columns(known, 0.0f)[0];
      }
      const float u = beta * (at_column(a.v, t, column) - known);
      own_rows(column, [&](int r, int at) { to[at] = fmaf(m.k[r], u, m.decay[r] * from[at]); });
    }
  }

  DEVICE void retreat(i64 t, const float* s, float* d) {
    load_token(t);
    const float direct = A::RWKV ? over_rows([&](int r) { return m.q[r] * m.bonus[r] * m.k[r]; }) : 0.0f;
    Sums<2> of_token{};  // dbeta, and dy . v
    for (int column = lane; column - lane < dv; column += 32) {
      const float v = at_column(a.v, t, column), dy = a.scale * at_column(a.dy, t, column);
      float known = 0.0f, du = 0.0f;
      own_rows(column, [&](int r, int at) {
        if constexpr (!A::RWKV) d[at] = fmaf(m.q[r], dy, d[at]);
        if constexpr (A::DELTA) known += m.k[r] * m.decay[r] * s[at];
        du += m.k[r] * d[at];
      });
      Sums<2> sums = down_columns(known, du);
      const float error = v - sums[0], u = beta * error, dvalue = fmaf(direct, dy, beta * sums[1]);
      of_token[0] += sums[1] * error, of_token[1] += dy * v;
      if (warp == 0 && column < dv) store_float(a.dv.at(sequence.row, t, head, column), dvalue);
      for (int r = warp; r < dk; r += WARPS) {
        Sums<3> row{};
        if (const int at = r * dv + column; column < dv) {
          const float decayed = m.decay[r] * s[at], back = A::DELTA ? dvalue : 0.0f;
          const float ddecayed = d[at] - m.k[r] * back;
          row = {dy * (A::RWKV ? s[at] : fmaf(m.k[r], u, decayed)), d[at] * u - decayed * back, ddecayed * decayed};
          d[at] = ddecayed * m.decay[r] + (A::RWKV ? m.q[r] * dy : 0.0f);
        }
        row = warp_reduce(row);
        if (lane == 0) m.dq[r] += row[0], m.dk[r] += row[1], m.dgate[r] += row[2];
      }
    }
    of_token = warp_reduce(of_token);
    __syncthreads();
    const float own = A::RWKV ? of_token[1] : 0.0f;
    const auto dq = [&](int r) { return m.dq[r] + own * m.bonus[r] * m.k[r]; };
    const auto dkey = [&](int r) { return m.dk[r] + own * m.bonus[r] * m.q[r]; };
    const float along_q = A::L2NORM ? over_rows([&](int r) { return dq(r) * m.q[r]; }) : 0.0f;
    const float along_k = A::L2NORM ? over_rows([&](int r) { return dkey(r) * m.k[r]; }) : 0.0f;
    const float dgate = over_rows([&](int r) { return m.dgate[r]; });
    const int r = threadIdx.x;
    if (r >= dk) return;
    store_float(a.dq.at(sequence.row, t, head, r), q_factor * (dq(r) - along_q * m.q[r]));
    store_float(a.dk.at(sequence.row, t, head, r), k_factor * (dkey(r) - along_k * m.k[r]));
    m.dbonus[r] += own * m.q[r] * m.k[r];
    if constexpr (decltype(a.dgate)::rank == 4) store_float(a.dgate.at(sequence.row, t, head, r), m.dgate[r]);
    else if constexpr (PRESENT(a.dgate)) if (r == 0) store_float(a.dgate.at(sequence.row, t, head), dgate);
    if constexpr (PRESENT(a.dbeta)) if (r == 0) store_float(a.dbeta.at(sequence.row, t, head), of_token[0]);
  }

  template <class Source>
  DEVICE void start_from(const Source& given, float* to) const {
    own_elements([&](int r, int column, int at) {
      if constexpr (Source::access == Access::absent) to[at] = 0.0f;
      else to[at] = *given.at(sequence.index, head, r, column);
    });
  }

  DEVICE void run() {
    const auto kept = [&](i64 chunk) { return a.kept.at(sequence.first_slot + chunk, head); };
    const auto within = [&](i64 chunk, int i) { return i ? a.recent.at(blockIdx.x, i) : kept(chunk); };
    float* const d = a.recent.at(blockIdx.x, 0);
    const i64 chunks = (sequence.length + CHUNK - 1) / CHUNK;
    __syncthreads();
    if (const int r = threadIdx.x; r < dk) m.bonus[r] = value_or(a.bonus, head * dk + r, 1.0f), m.dbonus[r] = 0.0f;
    start_from(a.state, kept(0)), start_from(a.dfinal_state, d);
    for (i64 t = 0; t < (chunks - 1) * CHUNK; ++t)
      advance(sequence.start + t, kept((t + CHUNK - 1) / CHUNK), kept(t / CHUNK + 1));
    for (i64 chunk = chunks - 1; chunk >= 0; --chunk) {
      const i64 first = sequence.start + chunk * CHUNK;
      const int tokens = int(smaller<i64>(sequence.length - chunk * CHUNK, CHUNK));
      for (int i = 0; i + 1 < tokens; ++i) advance(first + i, within(chunk, i), within(chunk, i + 1));
      for (int i = tokens - 1; i >= 0; --i) retreat(first + i, within(chunk, i), d);
    }
    if constexpr (PRESENT(a.dstate))
      own_elements([&](int r, int column, int at) { *a.dstate.at(sequence.index, head, r, column) = d[at]; });
    if constexpr (PRESENT(a.dbonus))
      if (threadIdx.x < dk) *a.dbonus.at(sequence.index, head * dk + threadIdx.x) = m.dbonus[threadIdx.x];
  }
};

KERNEL(linear_attention_recurrent_backward) {
  static_assert(A::THREADS >= MOST && sizeof(typename Head<A>::Memory) <= A::SHARED, "see backward.py");
  auto& memory = *shared_memory<typename Head<A>::Memory>();
  const i64 heads = a.v.shape[2];
  for (i64 pair = blockIdx.x; pair < a.sequences * heads; pair += gridDim.x) {
    const Sequence sequence = Sequence::at<CHUNK>(a, pair / heads);
    Head<A>{a, memory, sequence, u32(pair % heads), int(a.k.shape[3]), int(a.v.shape[3])}.run();
  }
}

// The gradient of a key head, from those for the value heads that share it.
KERNEL(sum_over_group) {
  const i64 at = i64(blockIdx.x) * A::THREADS + threadIdx.x, packs = (a.out.shape[1] + 7) / 8;
  const i64 row = at / packs, column = at % packs * 8, count = a.out.shape[1] - column;
  if (row >= a.out.shape[0]) return;
  float sums[8] = {};
  for (int member = 0; member < a.parts.shape[1]; ++member) {
    const auto part = load_some<8>(a.parts, a.parts.at(row, member, column), count);
    UNROLL for (int j = 0; j < 8; ++j) sums[j] += part[j];
  }
  store_some(a.out, a.out.at(row, column), count, Pack<ITEM(a.out), 8>::of(sums));
}
