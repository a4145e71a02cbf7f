// What the forward kernels share: a sequence's queries, and the running softmax of a warp's 16.
#include "scores.cuh"
#include "spans.cuh"

// One sequence's queries in `group` neighbouring heads. Row r is token r / group of head
// `head` + r % group, so heads that share keys can share a tile. Any row that does not
// exist stands for the last token.
template <class A>
struct Queries : Span {
  const A& a;
  int head, group;

  DEVICE int rows() const { return tokens * group; }
  DEVICE int token(int row) const { return smaller<u32>(row, rows() - 1) / u32(group); }
  DEVICE int head_of(int row) const { return head + u32(row) % u32(group); }
  DEVICE Band band() const { return Band::of(a, *this); }
  DEVICE Range range(int row, int count) const {
    return band().range(token(row), token(row + count - 1));
  }

  // The row in an array [batch, tokens, heads, ...].
  template <class Source>
  DEVICE auto* in(const Source& array, int row, int skipped_batches = 0) const {
    return array.at(batch + skipped_batches, first_token + token(row), head_of(row));
  }
};

// Lets a head's sink join a row's peak and sum, and gives what multiplies the row's mixed values.
template <class A>
DEVICE float close_row(const A& a, int head, float& peak, float& total) {
  float shrink = 1.0f;
  if constexpr (PRESENT(a.sinks)) {
    const float sink = to_float(*a.sinks.at(head)) * LOG2_E, higher = fmaxf(peak, sink);
    shrink = fast_exp2(peak - higher), peak = higher;
    total = fmaf(total, shrink, fast_exp2(sink - higher));
  }
  return total == 0.0f ? 0.0f : shrink * fast_reciprocal(total);
}

template <class A>
struct Softmax {
  static constexpr bool MASKED = PRESENT(A::mask);
  static constexpr bool ADJUSTED = MASKED || A::CAPPED;
  static constexpr int HEADROOM = 8;  // weights may reach 2^8, so sums seldom need rescaling

  // In powers of two. The peak starts finite, so that a hidden key weighs 0 and not NaN. Each
  // lane sums its own columns until `finish`.
  float peak[2] = {-FLOAT_MAX, -FLOAT_MAX}, sum[2] = {}, shrink[2];

  // The products of M times 16 rows from `row` on, with the keys from `key` on, become weights in
  // four steps: `adjust`, `hide`, `raise`, `weigh`. The first applies the soft cap and the mask.
  template <int M, int N>
  static DEVICE void adjust(float (&s)[M][N][4], const Queries<A>& queries, int row, int key) {
    if constexpr (ADJUSTED) UNROLL for (int m = 0; m < M; ++m) {
      UNROLL for (auto& part : s[m]) UNROLL for (float& x : part) x = score_of(queries.a, x);
      if constexpr (MASKED) add_mask(s[m], queries, row + own_row() + 16 * m, key + own_column());
    }
  }

  // Needed only if some row doesn't see all these keys.
  template <int M, int N>
  static DEVICE void hide(float (&s)[M][N][4], const Queries<A>& queries, int row, int key) {
    UNROLL for (int r = 0; r < 2 * M; ++r) {
      const int token = queries.token(row + own_row() + 8 * r);
      const int first = queries.band().first(token), skip = first - key - own_column();
      const u32 seen = larger(queries.band().end(token) - first, 0);
      UNROLL for (int j = 0; j < 2 * N; ++j)
        if (u32(j / 2 * 8 + j % 2 - skip) >= seen) s[r / 2][j / 2][r % 2 * 2 + j % 2] = -infinity();
    }
  }

  // Says whether one of this lane's peaks rose. It stays while no score is over HEADROOM above it.
  template <int N>
  DEVICE bool raise(const A& a, const float (&s)[N][4]) {
    UNROLL for (int r = 0; r < 2; ++r) {
      float even = s[0][2 * r], odd = s[0][2 * r + 1];
      UNROLL for (int n = 1; n < N; ++n)
        even = fmaxf(even, s[n][2 * r]), odd = fmaxf(odd, s[n][2 * r + 1]);
      const float top = warp_reduce<4>(fmaxf(even, odd), Max{}) * scale(a);
      const float higher = top > peak[r] + HEADROOM ? top : peak[r];
      shrink[r] = fast_exp2(peak[r] - higher), peak[r] = higher;
    }
    return shrink[0] != 1.0f || shrink[1] != 1.0f;
  }

  // The same, after a quicker test of whether any of the warp's peaks may rise. Hopper finds the
  // largest of three integers at once, and scores above 0 have the order of their bits.
  template <int N>
  DEVICE bool raise_seldom(const A& a, const float (&s)[N][4]) {
    const auto may_rise = [&](int r) {
      int even = 0, odd = 0;
      UNROLL for (const auto& part : s)
        even = larger(even, int(__float_as_uint(part[2 * r]))), odd = larger(odd, int(__float_as_uint(part[2 * r + 1])));
      return __uint_as_float(larger(even, odd)) * scale(a) > peak[r] + HEADROOM;
    };
    if (lanes_where(fminf(peak[0], peak[1]) < -HEADROOM) || lanes_where(may_rise(0) | may_rise(1))) return raise(a, s);
    shrink[0] = shrink[1] = 1.0f;
    return false;
  }

  template <int N>
  DEVICE void weigh(const A& a, float (&s)[N][4]) {
    UNROLL for (int r = 0; r < 2; ++r) sum[r] *= shrink[r];
    UNROLL for (int n = 0; n < N; ++n) UNROLL for (int i = 0; i < 4; ++i) {
      s[n][i] = fast_exp2(fmaf(s[n][i], scale(a), -peak[i / 2]));
      sum[i / 2] += s[n][i];
    }
  }

  // Brings what was summed before the last `raise` to its peaks.
  template <int N>
  DEVICE void rescale(float (&o)[N][4]) const {
    UNROLL for (int n = 0; n < N; ++n) UNROLL for (int i = 0; i < 4; ++i) o[n][i] *= shrink[i / 2];
  }

  // Writes the rows, and in `stats` their peaks and sums. Those of a share of the keys go
  // `skipped_batches` further on.
  template <int N>
  DEVICE void finish(const float (&o)[N][4], const Queries<A>& queries, int row,
                     int skipped_batches = 0) const {
    const A& a = queries.a;
    UNROLL for (int r = 0; r < 2; ++r) {
      const int own = row + own_row() + 8 * r;
      const float all = warp_reduce<4>(sum[r]);
      float top = peak[r], total = queries.bad ? not_a_number() : all;
      const float factor = close_row(a, queries.head_of(own), top, total);
      const bool live = u32(own) < u32(queries.rows()), leads = live && own_column() == 0;
      if constexpr (PRESENT(a.lse))
        if (leads) *queries.in(a.lse, own) = (top + fast_log2(total)) * LN_2;
      if constexpr (PRESENT(a.stats))
        if (leads) Pack<float, 2>::of({top, total}).store(queries.in(a.stats, own, skipped_batches));
      store_row<A::VECTORS>(a.out, queries.in(a.out, own, skipped_batches),
                            live ? int(a.out.shape[3]) : 0, o, r,
                            [=](float x) { return x * factor; });
    }
  }

 private:
  static DEVICE float scale(const A& a) { return ADJUSTED ? 1.0f : a.scale; }

  template <int N>
  static DEVICE void add_mask(float (&s)[N][4], const Queries<A>& queries, int row, int key) {
    const A& a = queries.a;
    const int width = int(a.mask.shape[3]), column = mask_origin(a, queries) + key;
    const bool inside = column >= 0 && column + 8 * N - 7 < width;
    UNROLL for (int r = 0; r < 2; ++r) {
      const auto* mask = queries.in(a.mask, A::KEY_MASK ? 0 : row + 8 * r) + column * a.mask.step(3);
      const auto add = [&](int j) {
        float& x = s[j / 2][2 * r + j % 2];
        x = masked(x, mask[(j / 2 * 8 + j % 2) * a.mask.step(3)]);
      };
      if (inside) UNROLL for (int j = 0; j < 2 * N; ++j) add(j);
      else UNROLL for (int j = 0; j < 2 * N; ++j)
        if (u32(column + j / 2 * 8 + j % 2) < u32(width)) add(j);
    }
  }
};
