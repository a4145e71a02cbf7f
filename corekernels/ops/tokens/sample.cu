// Draws a token from each row of logits, without a sort. With gap = (peak - logit) / temperature,
// each token waits an exponential time times exp(gap), and the first among those allowed wins.
//
//   top-k   a search by three histograms finds the k-th gap, in fixed point
//   top-p   if the tokens above the winner already hold p of the mass, they alone race again. Their
//           times stay the same, so the last winner is the first of the nucleus.
//
// Bytes  The logits once from memory, and again from L2 in each of some five passes.
// Work   One block for each row.
#include "pack.cuh"
#include "reduce.cuh"
#include "splitmix.cuh"

constexpr int BINS = 2048;

DEVICE u64 following(u64 state, u64 count) { return scrambled(state + (count + 1) * GOLDEN); }

// The highest score, at the lowest index, and the sum of some masses beside it.
struct Best {
  float score, logit, mass;
  int index;

  static DEVICE Best none() { return {-infinity(), 0.0f, 0.0f, 0x7fffffff}; }
  DEVICE Best operator+(Best other) const {
    Best best = other.score > score || (other.score == score && other.index < index) ? other : *this;
    best.mass = mass + other.mass;
    return best;
  }
};

template <class A, class Visit>
DEVICE void each_logit(const A& a, Visit visit) {
  constexpr int VEC = 16 / sizeof(ITEM(a.logits)), AHEAD = 4;
  const auto* const row = a.logits.row(blockIdx.x);
  const i64 step = a.logits.step(a.logits.rank - 1);
  const int count = a.classes;
  for (int first = VEC * threadIdx.x; first < count; first += AHEAD * VEC * A::THREADS) {
    Pack<ITEM(a.logits), VEC> packs[AHEAD];
    UNROLL for (int i = 0; i < AHEAD; ++i) {
      const int at = first + i * VEC * A::THREADS;
      packs[i] = load_some<VEC>(a.logits, row + at * step, count - at);
    }
    UNROLL for (int i = 0; i < AHEAD; ++i) UNROLL for (int j = 0; j < VEC; ++j)
      if (const int at = first + i * VEC * A::THREADS + j; at < count) visit(packs[i][j], at);
  }
}

// A row's own value of a setting, or the one for all.
template <class Source, class T>
DEVICE T setting(const Source& array, T fixed) {
  if constexpr (Source::access == Access::absent) return fixed;
  else if constexpr (same<T, float>) return to_float(*array.element(blockIdx.x));
  else return *array.element(blockIdx.x);
}

// The least key that at least `wanted` keys do not exceed.
template <class A, class Key>
DEVICE u32 kth_key(const A& a, int wanted, Key key) {
  static_assert(A::THREADS == BINS / 2, "a thread has two bins");
  int* const bins = shared_memory<int>() + 512, * const found = bins + BINS, * const totals = found + 4;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  u32 low = 0;
  for (int width = 32; width > 0;) {
    const int shift = larger(width - 11, 0);
    bins[2 * threadIdx.x] = bins[2 * threadIdx.x + 1] = 0;
    __syncthreads();
    each_logit(a, [&](float z, int) {
      if (const u32 own = key(z); u64(own - low) >> width == 0 && own != ~0u) atomicAdd(bins + ((own - low) >> shift), 1);
    });
    __syncthreads();
    const int first = bins[2 * threadIdx.x], both = first + bins[2 * threadIdx.x + 1];
    int through = both;
    UNROLL for (int distance = 1; distance < 32; distance *= 2) {
      const int lower = shuffle(through, lane - distance);
      if (lane >= distance) through += lower;
    }
    if (lane == 31) totals[warp] = through;
    __syncthreads();
    if (warp_reduce(totals[lane]) < wanted) return ~0u;
    const int before = through - both + warp_reduce(lane < warp ? totals[lane] : 0);
    if (before < wanted && wanted <= before + both) {
      const bool second = before + first < wanted;
      found[0] = 2 * threadIdx.x + second, found[1] = wanted - before - second * first;
      found[2] = second ? both - first : first;
    }
    __syncthreads();
    low += u32(found[0]) << shift, wanted = found[1], width = shift;
    if (wanted == found[2]) return low + ((1u << shift) - 1);  // the whole bin
  }
  return low;
}

KERNEL(sample) {
  Reducer<A::THREADS> reduce;
  const float temperature = setting(a.temperature, a.fixed_temperature);
  const float top_p = setting(a.top_p, a.fixed_top_p), min_p = setting(a.min_p, a.fixed_min_p);
  const i64 top_k = setting(a.top_k, a.fixed_top_k);
  Best best = Best::none();
  each_logit(a, [&](float z, int at) {
    if (z > best.score) best.score = z, best.index = at;
    if (!(z < infinity())) best.mass = 1.0f;
  });
  best = reduce(best);
  const float peak = best.score;
  const bool usable = best.mass == 0.0f && peak > -infinity();
  const bool valid = temperature >= 0 && temperature < infinity() && top_p > 0 && top_p <= 1 &&
                     min_p >= 0 && min_p <= 1 && top_k >= 0;
  if (usable && valid && temperature > 0 && top_k != 1) {
    const auto gap = [&](float z) { return (peak - z) * smaller(1.0f / temperature, FLOAT_MAX); };
    const auto key = [&](float z) { return gap(z) < 63.99f ? u32(gap(z) * 0x1p26f) : ~0u; };
    const u32 last = smaller(top_k && top_k < a.classes ? kth_key(a, int(top_k), key) : ~0u, ~0u - 1);
    const float widest = -logf(min_p);
    const u64 row = a.own_seeds ? 0 : blockIdx.x;
    const u64 stream = following(following(following(0, setting(a.seed, a.fixed_seed)), row), setting(a.step, a.fixed_step));
    const auto race = [&](float floor) {
      Best own = Best::none();
      each_logit(a, [&](float z, int at) {
        if (z <= floor || key(z) > last) return;
        own.mass += fast_exp(-gap(z));
        if (gap(z) > widest) return;
        const float uniform = (float(following(stream, at) >> 24) + 0.5f) * 0x1p-40f;
        const float score = -gap(z) - logf(-log1pf(-smaller(uniform, 0.99999994f)));
        if (score > own.score) own.score = score, own.logit = z, own.index = at;
      });
      return reduce(own);
    };
    best = race(-infinity());
    for (const float nucleus = top_p * best.mass; top_p < 1 && best.logit < peak;) {
      const Best above = race(best.logit);
      if (above.mass < nucleus) break;
      best = above;
    }
  }
  if (threadIdx.x > 0) return;
  if (!usable) report(a.bad_logits, blockIdx.x);
  if (!valid) report(a.bad_setting, blockIdx.x);
  *a.tokens.element(blockIdx.x) = usable && valid ? best.index : -1;
}
