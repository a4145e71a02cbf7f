// Divergences between x[rows, classes] and target, each a sum of one term for every element.
//
//   kl_div  t (log max(t, eps) - x), or exp(t) (t - x) for a target in logarithms
//   jsd     beta P (t - log M) + (1 - beta) Q (x - log M),  Q = exp(x), P = exp(t),
//           M = beta P + (1 - beta) Q;  at beta 0 and 1, KL(P | Q) and KL(Q | P)
//   tvd     |x - t| / 2
//
// Bytes  With B the size of x: forward 2B. Backward writes B, and reads t (kl_div), x and t (jsd)
//        or the two bits that forward kept for each element (tvd). Ignored rows are not read.
// Work   Rows are split among independent blocks, and each leaves one partial sum.
#include "divergence.cuh"
#include "divisor.cuh"

// p log(p / q) from p and the logarithm of the ratio, with 0 log 0 = 0.
DEVICE float relative_entropy(float p, float log_ratio) { return p == 0.0f ? 0.0f : p * log_ratio; }

struct Term { float value, slope; };

struct KlDiv {
  template <class A> static DEVICE Term of(const A& a, float x, float t) {
    return {relative_entropy(t, fmaf(fast_log2(larger(t, a.eps)), LN_2, -x)), -t};
  }
};

struct ForwardKl {
  template <class A> static DEVICE Term of(const A&, float x, float t) {
    const float p = fast_exp(t);
    return {relative_entropy(p, t - x), -p};
  }
};

struct ReverseKl {
  template <class A> static DEVICE Term of(const A&, float x, float t) {
    const float q = fast_exp(x), value = relative_entropy(q, x - t);
    return {value, value + q};
  }
};

// All is relative to the larger probability, so the mixture's logarithm never underflows.
struct Jsd {
  template <class A> static DEVICE Term of(const A& a, float x, float t) {
    x = larger(x, -1e30f), t = larger(t, -1e30f);
    const bool x_leads = x > t;
    const float gap = -fabsf(x - t), high = fast_exp(x_leads ? x : t);
    const float low = fast_exp(gap) * (x_leads ? a.beta : a.rest);
    const float mixture = low + (x_leads ? a.rest : a.beta);
    const float log_mixture = fast_log2(mixture) * LN_2;
    const float slope = x_leads ? a.rest * -log_mixture : low * (gap - log_mixture);
    return {high * fmaf(low, gap, -mixture * log_mixture), high * slope};
  }
};

struct Tvd {
  template <class A> static DEVICE Term of(const A&, float x, float t) {
    return {0.5f * fabsf(x - t), 0.0f};  // the slope comes from Signs
  }
};

// The sign of each element in two bits: 1 if it is positive, 2 if negative, 3 for NaN.
template <class A, class Bytes>
struct Signs : Tile {
  static constexpr bool KEPT = Bytes::access != Access::absent;
  static constexpr bool WRITTEN = A::FORWARD;
  static constexpr int BYTES = A::VEC / 4;

  decltype(Bytes::data) row;
  u32 bits[A::ITEMS], codes[A::VEC];

  DEVICE Signs(const Bytes& bytes, const Row<A>& of) : row(bytes.row(of.index)), bits{} {
    if constexpr (KEPT && !WRITTEN) UNROLL for (int k = 0; k < A::ITEMS; ++k)
      if (of.window.offset(k) < of.window.count)
        UNROLL for (int b = 0; b < BYTES; ++b) bits[k] |= u32(place(of.window, k)[b]) << 8 * b;
  }

  DEVICE auto place(const Window<A>& window, int k) const {
    return row + u64(window.start + window.offset(k)) / 4;
  }

  DEVICE u32& at(int, int j) { return codes[j]; }

  DEVICE void open(const Window<A>&, int k) {
    UNROLL for (int j = 0; j < A::VEC; ++j) codes[j] = bits[k] >> 2 * j & 3;
  }

  DEVICE void close(const Window<A>& window, int k) {
    if constexpr (KEPT && WRITTEN) {
      UNROLL for (int j = 0; j < A::VEC; ++j) bits[k] |= codes[j] << 2 * j;
      if (window.offset(k) < window.count)
        UNROLL for (int b = 0; b < BYTES; ++b) place(window, k)[b] = u8(bits[k] >> 8 * b);
    }
  }

  static DEVICE u32 encode(float x, float t) { return u32(!(x <= t)) | u32(!(x >= t)) << 1; }

  static DEVICE float slope(u32 code) {
    return code & 1 ? (code & 2 ? not_a_number() : 0.5f) : code & 2 ? -0.5f : 0.0f;
  }
};

// Finds what a sum is multiplied by: 0 if every row is ignored.
KERNEL(divergence_scale) {
  i64 live = a.rows;
  if constexpr (PRESENT(a.labels)) {
    live = 0;
    _Pragma("unroll 4")
    for (i64 row = threadIdx.x; row < a.rows; row += A::THREADS) live += is_live(a, row);
    live = Reducer<A::THREADS>()(live);
  }
  if (threadIdx.x > 0) return;
  const float given = value_or(a.divisor, 0, fmaf(float(live), a.per_row, a.fixed_divisor));
  const float divisor = checked_divisor(given, live > 0, a.divisor_flag);
  const float scale = live > 0 ? 1.0f / divisor : 0.0f;
  // A gradient formed before the loss scale is known would vanish in float16. A power of two
  // brings the scale near `headroom`.
  const float wanted = a.headroom / fabsf(scale);
  const bool usable = wanted > 1e-30f && wanted < 1e30f;
  const float prescale = usable ? __uint_as_float(__float_as_uint(wanted) & 0x7f800000u) : 1.0f;
  *a.scales.at(SCALE) = scale;
  *a.scales.at(PRESCALE) = prescale;
  if constexpr (PRESENT(a.unscale)) *a.unscale.data = 1.0f / prescale;
}

// Writes each term to `terms`, or each block's sum for each of its rows to `sums`.
KERNEL(divergence_forward) {
  Row<A> row(a);
  const bool live = row.exists() && is_live(a, row.index);
  auto x = row.read(a.x, live);
  auto target = row.read(a.target, live);
  Signs<A, decltype(a.signs)> signs(a.signs, row);
  const float scale = *a.scales.at(SCALE);
  float sum = 0.0f;
  row.each([&](float x, float t, u32& sign, float& term) {
    const float value = A::TERM::of(a, x, t).value;
    sum += value, term = live ? value * scale : 0.0f, sign = signs.encode(x, t);
  }, x, target, signs, row.write(a.terms));
  if constexpr (PRESENT(a.sums)) {
    sum = row.reduce(sum);
    if (row.exists() && threadIdx.x % A::LANES == 0)
      *a.sums.at(row.window.start / row.SPAN, row.index) = live ? sum * scale : 0.0f;
  }
}

KERNEL(divergence_backward) {
  Row<A> row(a);
  const bool live = row.exists() && is_live(a, row.index);
  auto x = row.read(a.x, live);
  auto target = row.read(a.target, live);
  auto dterms = row.read(a.dterms, live);
  Signs<A, decltype(a.signs)> signs(a.signs, row);
  const float scale = *a.scales.at(SCALE) * value_or(a.dsum, 0, 1.0f);
  row.each([&](float x, float t, float dterm, u32 sign, float& dx) {
    const float slope = PRESENT(a.signs) ? signs.slope(sign) : A::TERM::of(a, x, t).slope;
    dx = live ? slope * (PRESENT(a.dterms) ? dterm * scale : scale) : 0.0f;
  }, x, target, dterms, signs, row.write(a.dx));
}
