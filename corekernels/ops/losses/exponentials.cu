// The plain cross entropy of a chunk of live rows, with no pass over its logits z = round(x w^T).
//
// The product itself stores E = exp(scale (z - reference)) and sums it. The gradient of a row's
// logits is then a factor times its E, but for one entry at the target. The factor goes into the
// row of x for dweight, and onto the row of dx.
//
// bfloat16 has the range of float32, so the reference need only be within REACH of the row's peak.
// The first guess is the target's logit plus HEADROOM, which holds up to a loss of about their sum.
// If a row's guess fails, its peak takes over and the chunk's product runs again.
#include "label_terms.cuh"
#include "live_rows.cuh"

constexpr float REACH = 40.0f, HEADROOM = 30.0f;

// Of a row, or of its part in one tile. The peak is a logit's, before the scale.
struct Summary {
  float peak, sum;
  static DEVICE Summary none() { return {-infinity(), 0.0f}; }
  DEVICE Summary operator+(Summary other) const {
    return {fmaxf(peak, other.peak), sum + other.sum};
  }
};

template <class A>
DEVICE float exponential(const A& a, float z, float reference) {
  return fast_exp2((z - reference) * (a.scale * LOG2_E));
}

// All threads get the summary of the block's row.
template <class A>
DEVICE Summary summarize(const A& a) {
  Summary own = Summary::none();
  for (int tile = threadIdx.x; tile < a.summaries.shape[1]; tile += A::THREADS) {
    const auto part = Pack<float, 2>::load(a.summaries.at(blockIdx.x, tile));
    own = own + Summary{part[0], part[1]};
  }
  return Reducer<A::THREADS>()(own);
}

// Each row's first reference, and its target as a column, or -1.
KERNEL(guess_references) {
  using P = Pack<ITEM(a.chunk), 8>;
  const i64 y = *a.target.element(*a.order.at(a.first_row + blockIdx.x));
  const bool valid = blockIdx.x < u32(live_rows(a)) && u64(y) < u64(a.weight.shape[0]);
  float z = 0.0f;
  const int width = valid ? a.chunk.shape[1] : 0;
  for (int column = 8 * threadIdx.x; column < width; column += 8 * A::THREADS) {
    const P x = P::load(a.chunk.at(blockIdx.x, column)), w = P::load(a.weight.at(y, column));
    UNROLL for (int j = 0; j < 8; ++j) z = fmaf(x[j], w[j], z);
  }
  z = Reducer<A::THREADS>()(z);
  if (threadIdx.x > 0) return;
  *a.references.at(blockIdx.x) = z + HEADROOM / a.scale;
  *a.labels.at(blockIdx.x) = valid ? int(y) : -1;
  if (blockIdx.x == 0) *a.count_again.data = 0;
}

template <class A>
struct Exponentiating : Staged {
  using P = Pack<typename A::T, 8>;
  static constexpr int LANES = 8;
  struct Fetched { float reference; int label; };

  const A& a;
  int first;

  DEVICE Exponentiating(const A& a, const Job& job) : a(a), first(job.column) {}

  DEVICE Fetched fetch(Row row) const {
    return {*a.references.at(row.index), *a.labels.at(row.index)};
  }

  template <class Sums>
  DEVICE void finish(Row row, Fetched known, Sums sums) const {
    const int lane = threadIdx.x % LANES, room = int(a.classes) - first;
    Summary own = Summary::none();
    const auto exponentiate = [&](bool ragged) {
      UNROLL for (int i = 0; i < TILE_COLUMNS; i += 8 * LANES) {
        const int column = i + 8 * lane;
        const P rounded = sums(column);
        float z[8], e[8];
        UNROLL for (int j = 0; j < 8; ++j) {
          z[j] = ragged && column + j >= room ? -infinity() : rounded[j];
          e[j] = exponential(a, z[j], known.reference);
        }
        UNROLL for (int j = 0; j < 8; j += 2)
          own = own + Summary{fmaxf(z[j], z[j + 1]), e[j] + e[j + 1]};
        if constexpr (PRESENT(a.out))
          store_once(Eviction::first(), row.exists && column < room, a.out.at(row.index, first + column),
                     P::of(e).word);
      }
    };
    if (room < TILE_COLUMNS) exponentiate(true);
    else exponentiate(false);
    own = warp_reduce<LANES>(own);
    if (!row.exists || lane > 0) return;
    Pack<float, 2>::of({own.peak, own.sum}).store(a.summaries.at(row.index, first / TILE_COLUMNS));
    if (const u32 at = known.label - first; at < TILE_COLUMNS) {
      const P z = sums(at / 8 * 8);
      UNROLL for (int j = 0; j < 8; ++j)
        if (at % 8 == j) *a.target_logits.at(row.index) = z[j];
    }
  }
};

KERNEL(exponentials_of_live_rows) { HopperProduct<Live<A>, Exponentiating<A>, A>::run(a); }

// *count_again = the count of live rows for the second product, if any reference failed.
KERNEL(check_references) {
  if (blockIdx.x >= u32(live_rows(a))) return;
  const float peak = summarize(a).peak;
  if (threadIdx.x > 0 || fabsf(peak - *a.references.at(blockIdx.x)) * a.scale <= REACH) return;
  *a.references.at(blockIdx.x) = peak;
  *a.count_again.data = *a.count.data;
}

// Writes each row's terms. If there is an `out`, also its factor, its entry at the target, and its
// row of `chunk` times the factor.
KERNEL(terms_of_exponentials) {
  using P = Pack<ITEM(a.chunk), 8>;
  const Terms<A> terms(a);
  const int row = blockIdx.x, token = *a.order.at(a.first_row + row);
  if (row >= live_rows(a)) {
    if (threadIdx.x == 0) terms.write(token, false, 0.0f, 0.0f, 0.0f, 0.0f), *a.factors.at(row) = 0;
    return;
  }
  const Summary all = summarize(a);
  const int y = *a.labels.at(row);
  const float reference = *a.references.at(row), z_y = y < 0 ? 0.0f : *a.target_logits.at(row);
  // The peak's own exponential has the rounding of the largest term, which so cancels.
  const float log_sum = logf(all.sum / exponential(a, all.peak, reference));
  const float peak = all.peak * a.scale;
  const float surprise = (all.peak - z_y) * a.scale + log_sum, on_target = terms.on_target(y);
  const float token_scale = A::TOKEN_SCALING ? expf(-surprise) : 1.0f;
  if (threadIdx.x == 0) terms.write(token, true, on_target * surprise, peak, log_sum, token_scale);

  if constexpr (PRESENT(a.out)) {
    const Slopes slopes = terms.slopes(token_scale, on_target, peak + log_sum);
    // The term in L^2 can cancel the rest. A factor of zero would then lose the target's entry.
    const float on_p = slopes.on_p == 0.0f ? slopes.hard * 0x1p-24f : slopes.on_p;
    const float factor = on_p / all.sum, share = on_p == 0.0f ? 0.0f : slopes.hard / on_p;
    if (threadIdx.x == 0) {
      *a.factors.at(row) = factor;
      const float entry = fmaf(-share, all.sum, exponential(a, z_y, reference));
      if (y >= 0) store_float(a.out.at(row, y), entry);
    }
    for (int column = 8 * threadIdx.x; column < a.chunk.shape[1]; column += 8 * A::THREADS) {
      const P x = P::load(a.chunk.at(row, column));
      float scaled[8];
      UNROLL for (int j = 0; j < 8; ++j) scaled[j] = x[j] * factor;
      P::of(scaled).store(a.chunk.at(row, column));
    }
  }
}
