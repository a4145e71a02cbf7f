// What every linear attention kernel reads of a token. All variants are one recurrence on a state
// S[dk, dv], with a = exp(gate) for the whole head or for each row of S:
//
//   S = a S + k u^T,  y = scale S^T q,  where u = beta v, or with DELTA beta (v - (a S)^T k)
//
// With RWKV the output comes first: y = scale (S + diag(bonus) k v^T)^T q.
#include "reduce.cuh"
#include "sequences.cuh"

DEVICE float inverse_norm(float sum_of_squares) { return rsqrtf(sum_of_squares + 1e-6f); }

// The logarithm to base 2 of a decay that is common to the head.
template <class A>
DEVICE float log2_decay(const A& a, i64 row, i64 token, u32 head) {
  if constexpr (PRESENT(a.gate)) return to_float(*a.gate.at(row, token, head)) * LOG2_E;
  else if constexpr (A::RETENTION) return log1pf(-fast_exp2(-5.0f - head)) * LOG2_E;
  else return 0.0f;
}

template <class A>
DEVICE float beta_at(const A& a, i64 row, i64 token, u32 head) {
  if constexpr (PRESENT(a.beta)) return to_float(*a.beta.at(row, token, head));
  else return 1.0f;
}

// N channels of RWKV's bonus, of which `count` exist.
template <int N, class A>
DEVICE void load_bonus(const A& a, float (&bonus)[N], u32 head, int channel, i64 count) {
  UNROLL for (float& value : bonus) value = 1.0f;
  if constexpr (PRESENT(a.bonus)) {
    const auto pack = load_some<N>(a.bonus, a.bonus.at(head, channel), count);
    UNROLL for (int e = 0; e < N; ++e) bonus[e] = pack[e];
  }
}
