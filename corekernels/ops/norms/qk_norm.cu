// RMSNorm of q and of k, in one launch.
//
// Bytes  Twice the size of q and k.
// Work   Each block runs rms_norm_forward on q or on k, in the layout that its width calls for.
//        k's blocks are spread evenly among q's, so that a qkv buffer is walked once, in order.
#include "../norms/rms_norm.cu"

// An array whose rows are numbered from `first`.
template <class Source>
struct Renumbered : Source {
  i64 first;
  DEVICE auto row(i64 index) const { return Source::row(index - first); }
};

// The arguments of rms_norm_forward for one side.
template <class A, bool IS_K, class X, class Weight, class Y>
struct Side : A {
  static constexpr int LANES = IS_K ? A::K_LANES : A::Q_LANES;
  static constexpr int ITEMS = IS_K ? A::K_ITEMS : A::Q_ITEMS;
  static constexpr bool STREAM = IS_K ? A::K_STREAM : A::Q_STREAM;
  static constexpr bool WHOLE = IS_K ? A::K_WHOLE : A::Q_WHOLE;
  static constexpr int CLUSTER = 1;
  static constexpr bool SPLIT = false, PERSISTENT = false, PREFETCH = false, LAZY = false;
  static constexpr bool FILLED = false, ROUND_FIRST = false, EXACT_SUM = false;
  static constexpr i64 parts = 1;
  static constexpr float offset = -0.0f;  // adding it changes nothing, so it compiles to nothing

  Renumbered<X> x;
  Weight weight;
  Renumbered<Y> y;
  i64 rows, cols;
  float inverse_cols;
  Absent residual, s, rstd;
};

template <bool IS_K, class A, class X, class Weight, class Y>
DEVICE void normalise(const A& a, X x, Weight weight, Y y, i64 first, i64 rows, float inverse) {
  rms_norm_forward(Side<A, IS_K, X, Weight, Y>{
      a, {x, first}, weight, {y, first}, first + rows, weight.shape[0], inverse, {}, {}, {}});
}

KERNEL(qk_norm) {
  // k_share is k's part of the grid, in units of 2^-32.
  const u64 passed = blockIdx.x * u64(a.k_share);
  const i64 k_blocks = passed >> 32, q_blocks = blockIdx.x - k_blocks;  // before this one
  if (i64((passed + a.k_share) >> 32) == k_blocks) {
    const i64 first = k_blocks * (A::THREADS / A::Q_LANES);
    normalise<false>(a, a.q, a.q_weight, a.q_out, first, a.q_rows, a.q_inverse);
  } else {
    const i64 first = q_blocks * (A::THREADS / A::K_LANES);
    normalise<true>(a, a.k, a.k_weight, a.k_out, first, a.k_rows, a.k_inverse);
  }
}
