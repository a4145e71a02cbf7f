// Each token's log-probability and entropy, from the rounded sums l = x w^T of a product.
//
//   z = inner (l + bias), or outer tanh(inner (l + bias));  p = softmax(z);  H = -sum p log p
//   dz_j = g ([j = y] - p_j) - h p_j (log p_j + H),  for the gradients g of log p_y and h of H
//
// Forward keeps a summary of each row of a tile, and backward writes dl. Both are epilogues. On
// Hopper they run inside the product, and elsewhere on its stored result. The target stays out of
// the summaries, so that a log-probability near 0 keeps its digits.
#include "product_dense.cuh"

constexpr float LEFT_OUT = -1e30f;  // its exponential is 0, and so is that times itself
enum { PEAK, LOG_SUM, ENTROPY };    // a row's `stats`

// With e = exp(z - peak), the sums of e, e (z - peak), e^2 and z.
struct Summary {
  float peak, sum, dot, squares, plain;

  DEVICE Summary below(float higher) const {
    const float gap = peak - higher, factor = fast_exp(gap);
    return {higher, sum * factor, (dot + sum * gap) * factor, squares * factor * factor, plain};
  }

  DEVICE Summary operator+(Summary other) const {
    const Summary own = below(fmaxf(peak, other.peak));
    other = other.below(own.peak);
    return {own.peak, own.sum + other.sum, own.dot + other.dot, own.squares + other.squares,
            plain + other.plain};
  }
};

template <class A>
struct OnLogits : Staged {
  using P = Pack<typename A::T, 8>;
  static constexpr int LANES = 8;

  const A& a;
  int first, room, lane;

  DEVICE OnLogits(const A& a, const Job& job)
      : a(a), first(job.column), room(int(a.width) - first), lane(threadIdx.x % LANES) {}

  // As a column of the tile. One that is ignored, or no class, lies outside it.
  DEVICE int column_of(i64 y) const {
    const u64 at = y - a.first_class - first;
    return y != a.ignore_index && at < u64(smaller(room, TILE_COLUMNS)) ? int(at) : -1;
  }

  // `slopes` are dz/dl.
  DEVICE void bend(const P& sums, int column, float (&z)[8], float (&slopes)[8]) const {
    [[maybe_unused]] Pack<float, 8> bias{};
    if constexpr (PRESENT(a.bias)) bias = load_some<8>(a.bias, a.bias.at(first + column), room - column);
    UNROLL for (int j = 0; j < 8; ++j) {
      z[j] = (PRESENT(a.bias) ? sums[j] + bias[j] : sums[j]) * a.inner, slopes[j] = a.inner;
      if constexpr (A::CAPPED) {
        const float t = tanhf(z[j]);
        z[j] = a.outer * t, slopes[j] *= a.outer * (1.0f - t * t);
      }
    }
  }

  static DEVICE float finite(float z) { return PRESENT(a.bias) && z < LEFT_OUT ? LEFT_OUT : z; }
};

template <class A>
struct Summarizing : OnLogits<A> {
  using Base = OnLogits<A>;
  using Base::Base, Base::a, Base::first, Base::room, Base::lane;

  DEVICE i64 fetch(Staged::Row row) const { return *a.target.element(a.first_row + row.index); }

  template <class Sums>
  DEVICE void finish(Staged::Row row, i64 y, Sums sums) const {
    float z[4][8], unused[8];
    Summary own{LEFT_OUT};
    UNROLL for (int i = 0; i < 4; ++i) this->bend(sums(64 * i + 8 * lane), 64 * i + 8 * lane, z[i], unused);
    const auto each = [&](auto visit) {
      UNROLL for (int i = 0; i < 32; ++i) visit(z[i / 8][i % 8], i / 8 * 64 + 8 * lane + i % 8);
    };
    if (const int target = this->column_of(y); lanes_where(target >= 0 || room < TILE_COLUMNS)) {
      float before = LEFT_OUT;  // the peak of the classes that would win a tie
      each([&](float& value, int column) {
        if (column < room) own.plain += value;
        if (column < target) before = fmaxf(before, value);
        if (column == target && row.exists) *a.at_target.at(row.index, 0) = value;
        if (column == target || column >= room) value = LEFT_OUT;
      });
      before = warp_reduce<8>(before, Max{});
      if (target >= 0 && row.exists && lane == 0) *a.at_target.at(row.index, 1) = before;
    } else if constexpr (A::METRICS) {
      each([&](float value, int) { own.plain += value; });
    }
    each([&](float& value, int) { own.peak = fmaxf(own.peak, value = Base::finite(value)); });
    own.peak = warp_reduce<8>(own.peak, Max{});
    each([&](float value, int) {
      const float gap = value - own.peak, e = fast_exp(gap);
      own.sum += e, own.dot += e * gap;
      if constexpr (A::METRICS) own.squares += e * e;
    });
    const auto found = warp_reduce<8>(::Sums<2>{own.sum, own.dot});
    auto rest = ::Sums<2>{own.squares, own.plain};
    if constexpr (A::METRICS) rest = warp_reduce<8>(rest);
    if (!row.exists || lane > 0) return;
    float* const to = a.summaries.at(row.index, first / TILE_COLUMNS);
    Pack<float, 4>::of({own.peak, found.value[0], found.value[1], rest[0]}).store(to);
    if constexpr (A::METRICS) *a.plain_sums.at(row.index, first / TILE_COLUMNS) = rest[1];
  }
};

template <class A>
struct Differentiating : OnLogits<A> {
  using Base = OnLogits<A>;
  using Base::Base, Base::a, Base::first, Base::room, Base::lane;
  struct Fetched { Pack<float, 4> stats; float g, h; i64 y; };

  DEVICE Fetched fetch(Staged::Row row) const {
    const i64 token = a.first_row + row.index;
    return {Pack<float, 4>::load(a.stats.at(token)), value_or(a.dlog_probs, token, 0.0f),
            value_or(a.dentropy, token, 0.0f), *a.target.element(token)};
  }

  template <class Sums>
  DEVICE void finish(Staged::Row row, const Fetched& known, Sums sums) const {
    const int target = this->column_of(known.y);
    const bool live = known.y != a.ignore_index;
    UNROLL for (int i = 0; i < TILE_COLUMNS; i += 64) {
      const int column = i + 8 * lane;
      float z[8], dl[8];
      this->bend(sums(column), column, z, dl);
      UNROLL for (int j = 0; j < 8; ++j) {
        const float log_p = Base::finite(z[j]) - known.stats[PEAK] - known.stats[LOG_SUM];
        const float p = fast_exp(log_p);
        float dz = known.g * (column + j == target ? known.stats[3] : -p);
        if constexpr (PRESENT(a.dentropy)) dz -= known.h * p * (log_p + known.stats[ENTROPY]);
        dl[j] = live ? dl[j] * dz : 0.0f;
      }
      const auto pack = Base::P::of(dl);
      auto* const to = a.logits.at(row.index, first + column);
      if constexpr (sizeof(pack) == 16) store_once(row.exists && column < room, to, pack.word);
      else if (row.exists && column < room) pack.store(to);
    }
  }
};

// A block takes 16 rows of a tile.
template <class Epilogue, class A>
DEVICE void on_stored_logits(const A& a) {
  const u32 across = tiles(a.width, TILE_COLUMNS);
  const int row = blockIdx.x / across * 16 + threadIdx.x / 8, rows = a.logits.shape[0];
  Job job{};
  job.column = blockIdx.x % across * TILE_COLUMNS;
  const Epilogue epilogue(a, job);
  const Staged::Row place{smaller(row, rows - 1), row < rows};
  epilogue.finish(place, epilogue.fetch(place), [&](int column) {
    const bool exists = place.exists && job.column + column < a.width;
    using P = typename Epilogue::P;
    return exists ? P::load(a.logits.at(row, job.column + column)) : P{};
  });
}

KERNEL(summarize_product) { HopperProduct<Dense<A>, Summarizing<A>, A>::run(a); }
KERNEL(summarize_logits) { on_stored_logits<Summarizing<A>>(a); }
KERNEL(differentiate_product) { HopperProduct<Dense<A>, Differentiating<A>, A>::run(a); }
KERNEL(differentiate_logits) { on_stored_logits<Differentiating<A>>(a); }

// A block joins the summaries of a row. The last of its `stats` is 1 - p_y.
KERNEL(log_probs_of_summaries) {
  const i64 row = blockIdx.x, token = a.first_row + row, y = *a.target.element(token);
  Summary others{LEFT_OUT};
  float before = LEFT_OUT;
  for (int tile = threadIdx.x; tile < a.summaries.shape[1]; tile += A::THREADS) {
    const auto part = Pack<float, 4>::load(a.summaries.at(row, tile));
    const float plain = value_or(a.plain_sums, row * a.summaries.shape[1] + tile, 0.0f);
    others = others + Summary{part[0], part[1], part[2], part[3], plain};
    if (tile < y / TILE_COLUMNS) before = fmaxf(before, part[0]);
  }
  Reducer<A::THREADS> reduce;
  others = reduce(others), before = reduce(before, Max{});
  if (threadIdx.x > 0) return;

  const bool live = y != a.ignore_index, valid = live && u64(y) < u64(a.width);
  if (live && !valid) report(a.error, y);
  const float z = valid ? *a.at_target.at(row, 0) : not_a_number();
  const Summary all = others + Summary{z < LEFT_OUT ? LEFT_OUT : z, 1.0f, 0.0f, 1.0f, 0.0f};
  const float rest = others.below(all.peak).sum;
  const float log_sum = z >= others.peak ? log1pf(rest) : logf(all.sum);
  const float entropy = log_sum - all.dot / all.sum;
  *a.log_probs.element(token) = live ? z - all.peak - log_sum : 0.0f;
  if constexpr (PRESENT(a.entropy)) *a.entropy.element(token) = live ? entropy : 0.0f;
  if constexpr (PRESENT(a.stats))
    (live ? Pack<float, 4>::of({all.peak, log_sum, entropy, rest / all.sum}) : Pack<float, 4>{})
        .store(a.stats.at(token));
  if constexpr (A::METRICS) {
    *a.mean_logit.element(token) = live ? all.plain / a.width : 0.0f;
    *a.log_sum_squares.element(token) = live ? logf(all.squares) - 2 * log_sum : 0.0f;
    *a.is_top.element(token) =
        valid && z >= others.peak && z > fmaxf(before, *a.at_target.at(row, 1));
  }
}
