// Linear attention token by token, all in float32: for decoding, and for float32 inputs.
// rule.cuh has the formula.
//
// Bytes  The state in and out, once for all tokens. A decode step moves little else.
// Work   Columns of the state are independent, so each warp keeps a strip of them in registers
//        and meets no other warp. A lane has ROWS rows of four columns.
#include "rule.cuh"

template <int N, class P>
DEVICE void widen(float (&values)[N], const P& pack) {
  UNROLL for (int i = 0; i < N; ++i) values[i] = pack[i];
}

KERNEL(linear_attention_recurrent) {
  constexpr int ROWS = A::ROWS, ACROSS = 32 * ROWS / A::DK;  // lanes side by side in a row
  const int lane = threadIdx.x % 32;
  const auto down_the_column = [](auto sum) {
    UNROLL for (int mask = ACROSS; mask < 32; mask *= 2) sum = sum + shuffle_xor(sum, mask);
    return sum;
  };

  const u32 heads = a.v.shape[2], pair = blockIdx.x / u32(a.parts), head = pair % heads;
  const u32 key_head = head / u32(a.group);
  const i64 strip = i64(blockIdx.x % u32(a.parts)) * (A::THREADS / 32) + threadIdx.x / 32;
  if (strip * ACROSS * 4 >= a.v.shape[3]) return;
  const Sequence sequence = Sequence::at<1>(a, pair / heads);
  const int top = lane / ACROSS * ROWS;
  const i64 left = (strip * ACROSS + lane % ACROSS) * 4;
  const i64 rows = A::WHOLE ? ROWS : a.k.shape[3] - top, cols = A::WHOLE ? 4 : a.v.shape[3] - left;

  float s[ROWS][4] = {};
  if constexpr (PRESENT(a.state)) {
    const float* from = a.state.at(sequence.index, head, top, left);
    UNROLL for (int r = 0; r < ROWS; ++r)
      if (r < rows) widen(s[r], load_some<4>(a.state, from + r * a.state.stride[2], cols));
  }

  const i64 row = sequence.row, end = sequence.start + sequence.length;
  for (i64 t = sequence.start; t < end; ++t) {
    float q[ROWS], k[ROWS], u[4], decay[ROWS];
    widen(q, load_some<ROWS>(a.q, a.q.at(row, t, key_head, top), rows));
    widen(k, load_some<ROWS>(a.k, a.k.at(row, t, key_head, top), rows));
    widen(u, load_some<4>(a.v, a.v.at(row, t, head, left), cols));
    const float beta = beta_at(a, row, t, head);
    if constexpr (decltype(a.gate)::rank == 4) {
      widen(decay, load_some<ROWS>(a.gate, a.gate.at(row, t, head, top), rows));
      UNROLL for (float& value : decay) value = fast_exp(value);
    } else {
      const float common = fast_exp2(log2_decay(a, row, t, head));
      UNROLL for (float& value : decay) value = common;
    }

    float q_factor = a.scale, k_factor = 1.0f;
    if constexpr (A::L2NORM) {
      Sums<2> squares{};
      UNROLL for (int r = 0; r < ROWS; ++r)
        squares[0] = fmaf(q[r], q[r], squares[0]), squares[1] = fmaf(k[r], k[r], squares[1]);
      squares = down_the_column(squares);
      q_factor *= inverse_norm(squares[0]), k_factor = inverse_norm(squares[1]);
    }
    const auto read = [&](const float (&x)[ROWS]) {
      Sums<4> sums{};
      UNROLL for (int r = 0; r < ROWS; ++r)
        UNROLL for (int c = 0; c < 4; ++c) sums[c] = fmaf(x[r], s[r][c], sums[c]);
      return sums;
    };

    Sums<4> y;
    if constexpr (A::RWKV) {
      float bonus[ROWS], own = 0.0f;
      load_bonus(a, bonus, head, top, rows);
      UNROLL for (int r = 0; r < ROWS; ++r) own = fmaf(q[r] * bonus[r], k[r], own);
      y = read(q);
      UNROLL for (int c = 0; c < 4; ++c) y[c] = fmaf(own * k_factor, u[c], y[c]);
    }
    UNROLL for (int r = 0; r < ROWS; ++r)
      UNROLL for (float& value : s[r]) value *= decay[r];
    if constexpr (A::DELTA) {
      Sums<4> known = down_the_column(read(k));
      UNROLL for (int c = 0; c < 4; ++c) u[c] = fmaf(-k_factor, known[c], u[c]);
    }
    UNROLL for (int c = 0; c < 4; ++c) {
      u[c] *= beta * k_factor;
      UNROLL for (int r = 0; r < ROWS; ++r) s[r][c] = fmaf(k[r], u[c], s[r][c]);
    }
    if constexpr (!A::RWKV) y = read(q);
    y = down_the_column(y);
    UNROLL for (float& value : y.value) value *= q_factor;
    if (top == 0)
      store_some(a.y, a.y.at(row, t, head, left), cols, Pack<ITEM(a.y), 4>::of(y.value));
  }

  float* to = a.final_state.at(sequence.index, head, top, left);
  UNROLL for (int r = 0; r < ROWS; ++r)
    if (r < rows)
      store_some(a.final_state, to + r * a.final_state.stride[2], cols, Pack<float, 4>::of(s[r]));
}
