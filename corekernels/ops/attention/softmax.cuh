// What all attention kernels share: which keys a query sees, the running softmax of a warp's
// 16 rows in the tensor cores' layout (ptx/mma.cuh), and the way out of the result.
#include "pack.cuh"
#include "reduce.cuh"

// The keys that some of a run of rows see, and those that all of them see.
struct KeyRange {
  int begin, end, common_begin, common_end;
  DEVICE bool cuts(int key, int count) const {
    return key < common_begin || key + count > common_end;
  }
};

// One sequence's queries in `group` neighbouring heads. Row r is token r / group of head
// `head` + r % group, so heads that share keys can share a tile.
template <class A>
struct Queries {
  const A& a;
  int batch, head, group, rows, length;
  bool bad = false;

  DEVICE Queries(const A& a, int batch, int head, int group)
      : a(a), batch(batch), head(head), group(group), rows(int(a.tokens) * group),
        length(int(a.keys)) {
    if constexpr (PRESENT(a.lengths)) {
      const i64 given = *a.lengths.at(batch);
      bad = u64(given) > u64(a.keys);
      length = bad ? 0 : int(given);
      if (bad && given != -1) report(a.flag, given);
    }
  }

  DEVICE int token(int row) const { return u32(smaller(row, rows - 1)) / u32(group); }
  DEVICE int position(int row) const { return token(row) + length - int(a.tokens); }
  DEVICE int first_key(int row) const { return larger(position(row) - int(a.behind), 0); }
  DEVICE int end_key(int row) const { return smaller(position(row) + int(a.ahead) + 1, length); }

  DEVICE KeyRange range(int row, int count) const {
    const int last = row + count - 1;
    return {first_key(row), larger(end_key(last), 0), first_key(last), end_key(row)};
  }

  // The row in an array [batch, tokens, heads, ...].
  template <class Source>
  DEVICE auto* in(const Source& array, int row, int skipped_batches = 0) const {
    return array.at(batch + skipped_batches, token(row), head + u32(row) % u32(group));
  }
};

// The upper of the two rows that this thread holds of a warp's 16. The other is 8 further.
DEVICE int own_row() { return threadIdx.x % 32 / 4; }
DEVICE int own_column() { return threadIdx.x % 4 * 2; }

template <class A>
struct Softmax {
  static constexpr bool MASKED = PRESENT(A::mask);
  static constexpr bool ADJUSTED = MASKED || A::CAPPED;
  static constexpr int HEADROOM = 8;  // weights may reach 2^8, so sums seldom need rescaling

  // In powers of two. The peak starts finite, so that a hidden key weighs 0 and not NaN. Each
  // lane sums its own columns until `finish`.
  float peak[2] = {-FLOAT_MAX, -FLOAT_MAX}, sum[2] = {}, shrink[2];

  // The products of M times 16 rows from `row` on, with the keys from `key` on, become weights in
  // three steps: `hide`, `raise`, `weigh`. `cut` says whether some row doesn't see all these keys.
  template <int M, int N>
  static DEVICE void hide(float (&s)[M][N][4], const Queries<A>& queries, int row, int key,
                          bool cut) {
    row += own_row(), key += own_column();
    if constexpr (ADJUSTED)
      UNROLL for (int m = 0; m < M; ++m) adjust(s[m], queries, row + 16 * m, key);
    if (cut) UNROLL for (int r = 0; r < 2 * M; ++r) {
      const int first = queries.first_key(row + 8 * r), skip = first - key;
      const u32 seen = larger(queries.end_key(row + 8 * r) - first, 0);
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

  // Writes the rows. With A::SPLIT, `out` and `lse` take a share of the keys' result, and its
  // peak and sum, `skipped_batches` further on.
  template <int N>
  DEVICE void finish(const float (&o)[N][4], const Queries<A>& queries, int row,
                     int skipped_batches = 0) const {
    const A& a = queries.a;
    UNROLL for (int r = 0; r < 2; ++r) {
      const int own = row + own_row() + 8 * r;
      const float all = warp_reduce<4>(sum[r]), total = queries.bad ? not_a_number() : all;
      const bool live = own < queries.rows;
      if constexpr (PRESENT(a.lse)) if (live && own_column() == 0) {
        float* lse = queries.in(a.lse, own, skipped_batches);
        if constexpr (A::SPLIT) lse[0] = peak[r], lse[1] = total;
        else *lse = (peak[r] + fast_log2(total)) * LN_2;
      }
      store_row(a.out, queries.in(a.out, own, skipped_batches), live ? int(a.out.shape[3]) : 0, o,
                r, total == 0.0f ? 0.0f : fast_reciprocal(total));
    }
  }

 private:
  static DEVICE float scale(const A& a) { return ADJUSTED ? 1.0f : a.scale; }

  // Scale, soft cap and mask.
  template <int N>
  static DEVICE void adjust(float (&s)[N][4], const Queries<A>& queries, int row, int key) {
    const A& a = queries.a;
    UNROLL for (int n = 0; n < N; ++n) UNROLL for (float& x : s[n]) {
      x *= a.scale;
      if constexpr (A::CAPPED && same<ITEM(a.q), float>) x = tanhf(x) * a.cap;
      else if constexpr (A::CAPPED)
        x = fmaf(fast_reciprocal(fast_exp2(x * (2 * LOG2_E)) + 1.0f), -2.0f * a.cap, a.cap);
    }
    if constexpr (MASKED) {
      // A mask that is narrower than the keys covers each sequence's last ones.
      const int width = int(a.mask.shape[3]);
      const int column = key - (width == a.keys ? 0 : queries.length - width);
      const bool inside = column >= 0 && column + 8 * N - 7 < width;
      UNROLL for (int r = 0; r < 2; ++r) {
        const auto* mask = queries.in(a.mask, row + 8 * r) + column * a.mask.step(3);
        const auto add = [&](int j) {
          float& x = s[j / 2][2 * r + j % 2];
          x = fmaf(to_float(mask[(j / 2 * 8 + j % 2) * a.mask.step(3)]), LOG2_E, x);
        };
        if (inside) UNROLL for (int j = 0; j < 2 * N; ++j) add(j);
        else UNROLL for (int j = 0; j < 2 * N; ++j)
          if (u32(column + j / 2 * 8 + j % 2) < u32(width)) add(j);
      }
    }
  }

  // The four lanes of a row trade 16-bit pairs, so that each can store 16 bytes.
  template <class Target, class T, int N>
  static DEVICE void store_row(const Target& out, T* to, int dim, const float (&o)[N][4], int r,
                               float factor) {
    constexpr int TILES = sizeof(T) == 2 ? 4 : 1;
    const int lane = threadIdx.x % 4;
    UNROLL for (int n = 0; n < N; n += TILES) {
      float values[2 * TILES];
      UNROLL for (int j = 0; j < 2 * TILES; ++j) values[j] = o[n + j / 2][2 * r + j % 2] * factor;
      auto pack = Pack<T, 2 * TILES>::of(values);
      if constexpr (TILES == 4) transpose_in_fours(pack.word);
      const int column = 8 * n + 2 * TILES * lane;
      if constexpr (A::VECTORS) {
        if (column < dim) pack.store(to + column);
      } else {
        pack.scatter(to + column * out.step(3), out.step(3), 0, dim - column);
      }
    }
  }
};

// Keys 16 k... of the weights, rounded, as the left operand of a tensor-core product.
template <class T, int N>
DEVICE void as_operand(u32 (&p)[4], const float (&s)[N][4], int k) {
  UNROLL for (int i = 0; i < 4; ++i)
    p[i] = round_pair(T{}, s[2 * k + i / 2][i % 2 * 2], s[2 * k + i / 2][i % 2 * 2 + 1]);
}
