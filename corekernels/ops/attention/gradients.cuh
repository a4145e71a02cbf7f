// What the backward kernels share. With weights p = softmax(s) and delta = sum(out * dout):
//
//   dp = dout v^T      ds = p * (dp - delta)      dq = ds k      dk = ds^T q      dv = p^T dout
//
// Every run gives the same bits. Unless blocks take turns to add to dq (query_sums.cuh), the weights
// are found twice for that, in passes that mirror each other. A task has rows of X and Y as its own,
// and walks the rows of the others, X' and Y', that they see:
//
//   s = X X'^T      dp = Y Y'^T      dX += ds X'      dY += p Y'
//
// X and Y are q and dout, or BY_KEYS k and v. Then the task walks all the heads of its group.
#include "ptx/mma.cuh"
#include "scores.cuh"
#include "spans.cuh"

// The planes of `terms` [planes, batch, heads, tokens]. A weight is 2^(score - SHIFT - LOG_SUM).
// Only with a mask, whose values may dwarf it, is LOG_SUM kept apart from SHIFT.
enum Plane { SHIFT, DELTA, LOG_SUM };
template <class A> constexpr int PLANES = PRESENT(A::mask) ? 3 : 2;

// The terms of this thread's two rows.
template <class A>
struct RowTerms {
  float value[PLANES<A>][2];
  DEVICE float operator()(Plane plane, int, int i) const { return value[plane][i / 2]; }
};

// Those of a tile's columns, in shared memory.
template <class A, int TILE>
struct alignas(16) ColumnTerms {
  float value[PLANES<A>][TILE];
  DEVICE float operator()(Plane plane, int n, int i) const {
    return Pack<float, 2>::load(&value[plane][8 * n + own_column()])[i % 2];
  }
};

// `terms`, with the first N times 8 columns of one plane in registers. Products keep shared memory so
// busy that a load is worth starting early.
template <Plane PLANE, int N, class Terms>
struct HeldTerms {
  const Terms& terms;
  float held[N + 1][2];

  DEVICE void load(int n) { if (n < N) held[n][0] = terms(PLANE, n, 0), held[n][1] = terms(PLANE, n, 1); }
  DEVICE float operator()(Plane plane, int n, int i) const {
    return plane == PLANE && n < N ? held[n][i % 2] : terms(plane, n, i);
  }
};

template <Plane PLANE, int N, class Terms>
DEVICE HeldTerms<PLANE, N, Terms> holding(const Terms& terms) { return {terms}; }

template <bool FIRST, class One, class Other>
DEVICE const auto& either(const One& one, const Other& other) {
  if constexpr (FIRST) return one;
  else return other;
}

// The tiles of the others that some rows see.
struct Walk {
  int first, count;

  template <int TILE>
  static DEVICE Walk over(const Range& range) {
    const int first = range.begin / TILE;
    return {first, range.end > range.begin ? (range.end + TILE - 1) / TILE - first : 0};
  }
};

template <class A, bool BY_KEYS_, bool DX_, bool DY_>
struct Task : Span {
  using T = ITEM(A::q);
  static constexpr bool BY_KEYS = BY_KEYS_, DX = DX_, DY = DY_;
  static constexpr int TILE = BY_KEYS ? A::TOKENS : A::KEYS;
  int head;

  static DEVICE int heads(const A& a) { return BY_KEYS ? a.k.shape[2] : a.q.shape[2]; }
  static DEVICE int other_heads(const A& a) { return BY_KEYS ? a.group : 1; }
  DEVICE int other_head(const A& a, int which) const {
    return BY_KEYS ? head * int(a.group) + which : u32(head) / u32(a.group);
  }

  DEVICE int first_own() const { return BY_KEYS ? first_key : first_token; }
  DEVICE int first_other() const { return BY_KEYS ? first_token : first_key; }
  DEVICE int rows() const { return BY_KEYS ? length : tokens; }
  DEVICE Band band(const A& a) const { return Band::of<BY_KEYS>(a, *this); }
  DEVICE Range range(const A& a, int row, int count) const {
    return row < rows() ? band(a).range(row, smaller(row + count, rows()) - 1) : Range{};
  }

  DEVICE RowTerms<A> row_terms(const A& a, int row) const {
    RowTerms<A> terms = {};
    if constexpr (!BY_KEYS) UNROLL for (int r = 0; r < 2; ++r) {
      const int token = first_token + smaller(row + own_row() + 8 * r, tokens - 1);
      UNROLL for (int i = 0; i < PLANES<A>; ++i) terms.value[i][r] = *a.terms.at(i, batch, head, token);
    }
    return terms;
  }

  template <int THREADS>
  DEVICE void fetch_terms(const A& a, ColumnTerms<A, TILE>& terms, int other, int which) const {
    const float* from = a.terms.at(0, batch, other_head(a, which), first_token);
    UNROLL for (int column = threadIdx.x % THREADS; column < TILE; column += THREADS) {
      const int token = smaller(other + column, tokens - 1);
      UNROLL for (int i = 0; i < PLANES<A>; ++i)
        copy_few_async<4>(&terms.value[i][column], from + i * a.terms.stride[0] + token);
    }
  }

  // Turns the products s of 16 rows from `row` on into what multiplies dp - delta, and hands the
  // weights of each 16 columns to take(k, weights). CUT: whether some row doesn't see them all.
  template <bool CUT, class Terms, class Take>
  DEVICE void weigh(const A& a, float (&s)[TILE / 8][4], const Terms& terms, const Band& band,
                    int row, int other, int which, Take take) const {
    row += own_row(), other += own_column();
    if constexpr (CUT && PRESENT(a.sums)) forget(reinterpret_cast<u32&>(row));  // no room to keep its band
    UNROLL for (int k = 0; k < TILE / 16; ++k) {
      float weights[2][4];
      UNROLL for (int n = 2 * k; n < 2 * k + 2; ++n) UNROLL for (int i = 0; i < 4; ++i) {
        const int own = row + i / 2 * 8, column = other + 8 * n + i % 2;
        float x = fmaf(s[n][i], a.scale, -terms(SHIFT, n, i)), slope = 1.0f;
        if constexpr (A::CAPPED || PRESENT(a.mask)) {
          x = score_of(a, s[n][i]);
          if constexpr (A::CAPPED) slope = fmaf(x * a.per_cap, -x * a.per_cap, 1.0f);
          if constexpr (PRESENT(a.mask)) x = with_mask(a, x, own, column, which);
          x -= terms(SHIFT, n, i);
          if constexpr (PRESENT(a.mask)) x -= terms(LOG_SUM, n, i), x = x > 0.0f ? 0.0f : x;
        }
        const int first = band.first(own), end = PRESENT(a.sums) && own >= length ? 0 : band.end(own);
        const bool hidden = CUT && u32(column - first) >= u32(larger(end - first, 0));
        weights[n % 2][i] = hidden ? 0.0f : fast_exp2(x);
        s[n][i] = A::CAPPED ? weights[n % 2][i] * slope : weights[n % 2][i];
      }
      take(k, weights);
    }
  }

  // The columns 16 k... of s become ds.
  template <class Terms>
  static DEVICE void differentiate(float (&s)[TILE / 8][4], const float (&dp)[TILE / 8][4],
                                   const Terms& terms, int k) {
    UNROLL for (int n = 2 * k; n < 2 * k + 2; ++n) UNROLL for (int i = 0; i < 4; ++i)
      s[n][i] *= dp[n][i] - terms(DELTA, n, i);
  }

  template <int N, int V>
  DEVICE void finish(const A& a, const float (&dx)[N][4], const float (&dy)[V][4], int row) const {
    if constexpr (!BY_KEYS) store(a.dq, dx, row, a.product_scale);
    else if constexpr (DX) store(a.dk, dx, row, a.product_scale);
    if constexpr (DY) store(a.dv, dy, row, 1.0f);
  }

 private:
  DEVICE float with_mask(const A& a, float score, int own, int other, int which) const {
    const int token = A::KEY_MASK ? 0 : BY_KEYS ? other : own, key = BY_KEYS ? own : other;
    const int column = mask_origin(a, *this) + key;
    if (token >= tokens || key >= length || column < 0) return score;
    const int query_head = BY_KEYS ? other_head(a, which) : head;
    return masked(score, *a.mask.at(batch, first_token + token, query_head, column));
  }

  // Keys beyond the length get zeros, whatever they hold.
  template <class Target, int N>
  DEVICE void store(const Target& out, const float (&sums)[N][4], int row, float factor) const {
    const int room = BY_KEYS ? keys : tokens;
    UNROLL for (int r = 0; r < 2; ++r) {
      const int own = row + own_row() + 8 * r;
      const bool exists = !(BY_KEYS && PRESENT(A::lengths)) || own < length || bad;
      const float scale = bad ? not_a_number() : factor;
      store_row<A::VECTORS>(out, out.at(batch, first_own() + smaller(own, room - 1), head),
                            own < room ? int(out.shape[3]) : 0, sums, r,
                            [=](float x) { return exists ? x * scale : 0.0f; });
    }
  }
};

// Calls run(task, number) with the type of each pass's tasks. Those with the longest come first.
// APART: the registers can't hold dk and dv together.
template <class A, class Run>
DEVICE void each_pass(Run run) {
  constexpr bool DK = PRESENT(A::dk), DV = PRESENT(A::dv), TOGETHER = DK && DV && !A::APART;
  if constexpr (DK) run(Task<A, true, true, TOGETHER>{}, 0);
  if constexpr (DV && !TOGETHER) run(Task<A, true, false, true>{}, 1);
  if constexpr (PRESENT(A::dq) && !PRESENT(A::sums)) run(Task<A, false, true, false>{}, 2);
}
