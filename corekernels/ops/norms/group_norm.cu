// GroupNorm. A row is one group of one sample: `channels` runs of `positions` elements, and each
// run has one weight and bias. standardize.cuh has the formulas.
//
// Bytes  With B the size of x: forward 2B, backward 3B. If runs are not whole vectors, the
//        parameters' gradients take a kernel of their own and 2B more.
// Work   A group that fits in the registers of a block or cluster is read once. In backward, each
//        GRAIN lanes, whose vectors lie in one run, write one partial dweight and dbias.
//        A group too large for that is split among independent blocks, so that even a few fill the
//        GPU. Its sums then take kernels of their own: forward 3B, backward 5B.
#include "standardize.cuh"

// A parameter with one value for each channel, as a tile.
template <class A, class Source>
struct PerChannel : Tile {
  using Index = typename A::INDEX;
  static constexpr bool WHOLE_RUNS = A::GRAIN > 0;

  const Source& source;
  Index first, positions, last;  // the group's first channel; a run's length; the row's last column
  float values[WHOLE_RUNS ? A::ITEMS : A::VEC];

  DEVICE PerChannel(const Row<A>& row, const Source& source)
      : source(source), first(Index(row.index) % Index(row.a.groups) * Index(row.a.channels)),
        positions(row.a.positions), last(row.a.cols - 1) {
    if constexpr (!A::STREAM) fetch(row.window);
  }

  DEVICE float at(int k, int j) const { return values[WHOLE_RUNS ? k : j]; }

  DEVICE void fetch(const Window<A>& window) {
    if constexpr (WHOLE_RUNS)
      UNROLL for (int k = 0; k < A::ITEMS; ++k) values[k] = of(window.start + window.offset(k));
  }

  DEVICE void open(const Window<A>& window, int k) {
    if constexpr (!WHOLE_RUNS)
      UNROLL for (int j = 0; j < A::VEC; ++j) values[j] = of(window.start + window.offset(k) + j);
  }

  DEVICE float of(Index column) const {
    return value_or(source, first + smaller(column, last) / positions, 0.0f);
  }
};

// Sums over pieces of GRAIN vectors, into the dense partials[sample, channel, piece of its run].
template <class A, class Target>
struct PieceSums : Tile {
  static constexpr u32 PIECE = larger(A::GRAIN, 1) * A::VEC;

  float* pieces;  // of this row
  float sum;

  DEVICE PieceSums(const Row<A>& row, const Target& partials)
      : pieces(partials.data + row.index * (u64(row.a.cols) / PIECE)) {}

  DEVICE float& at(int, int) { return sum; }
  DEVICE void open(const Window<A>&, int) { sum = 0.0f; }

  DEVICE void close(const Window<A>& window, int k) {
    if constexpr (Target::access != Access::absent) {
      static_assert(A::GRAIN <= A::LANES, "a piece must lie in one row");
      sum = warp_reduce<A::GRAIN>(sum);
      if (threadIdx.x % A::GRAIN == 0 && window.offset(k) < window.count)
        pieces[u32(window.start + window.offset(k)) / PIECE] = sum;
    }
  }
};

KERNEL(group_norm_forward) {
  for (Row<A> row(a); row.more(); row.next()) {
    auto x = row.read(a.x);
    const PerChannel weight(row, a.weight);
    const PerChannel bias(row, a.bias);
    standardize(row, x, find_scaling(row, x), weight, bias);
  }
}

KERNEL(group_norm_backward) {
  for (Row<A> row(a); row.more(); row.next()) {
    auto x = row.read(a.x);
    auto dy = row.read(a.dy);
    PieceSums dweight(row, a.dweight);
    PieceSums dbias(row, a.dbias);
    standardize_backward(row, x, dy, PerChannel(row, a.weight), dweight, dbias);
  }
}

// Here a row is one run, which may be split: partials[sample, channel, part] get each part's sums.
KERNEL(group_norm_run_sums) {
  for (Row<A> row(a); row.more(); row.next()) {
    const i64 group = row.exists() ? row.index / a.channels : 0;
    const float mean = *a.mean.at(group), rstd = *a.rstd.at(group);
    Sums<2> sums = row.sum([&](float x, float dy) { return Sums<2>{{dy * (x - mean), dy}}; },
                           row.read(a.x), row.read(a.dy));
    if (!row.exists() || threadIdx.x % A::LANES != 0) continue;
    const i64 part = row.window.start / row.SPAN;
    a.dweight.row(row.index)[part] = sums[0] * rstd;
    a.dbias.row(row.index)[part] = sums[1];
  }
}

// out[channel] = the sum of partials[:, channel, :]. One block for each channel.
KERNEL(group_norm_channel_totals) {
  const i64 pieces = a.partials.shape[2];
  float sum = 0.0f;
  _Pragma("unroll 4")
  for (i64 i = threadIdx.x; i < a.partials.shape[0] * pieces; i += A::THREADS)
    sum += *a.partials.at(i / pieces, blockIdx.x, i % pieces);
  sum = Reducer<A::THREADS>()(sum);
  if (threadIdx.x == 0) store_float(a.out.at(blockIdx.x), sum);
}

// For each group, a block turns the sums of its runs into those of m and m * h.
KERNEL(group_norm_merge_sums) {
  const i64 sample = blockIdx.x / a.groups, first = blockIdx.x % a.groups * a.channels;
  Sums<2> sums{};
  for (i64 i = threadIdx.x; i < a.dbias.shape[2] * a.channels; i += A::THREADS) {
    const i64 channel = first + i / a.dbias.shape[2], part = i % a.dbias.shape[2];
    const float weight = value_or(a.weight, channel, 1.0f);
    sums[0] = fmaf(weight, *a.dbias.at(sample, channel, part), sums[0]);
    sums[1] = fmaf(weight, *a.dweight.at(sample, channel, part), sums[1]);
  }
  sums = Reducer<A::THREADS>()(sums);
  if (threadIdx.x == 0) UNROLL for (int i = 0; i < 2; ++i) *a.sums.at(2 * blockIdx.x + i) = sums[i];
}

// pieces[3 * block + ...] get the count, mean and variance of the block's part of a split group.
KERNEL(group_norm_part_moments) {
  for (Row<A> row(a); row.more(); row.next()) {
    auto x = row.read(a.x);
    const float count = row.window.count;
    const Moments part = moments(row, x, 1.0f / count);
    float* out = a.pieces.at(3 * i64(blockIdx.x));
    if (threadIdx.x == 0) out[0] = count, out[1] = part.mean, out[2] = part.variance;
  }
}

// For each group, a block turns the moments of its parts into its mean and rstd.
KERNEL(group_norm_merge_moments) {
  Reducer<A::THREADS> reduce;
  const float* pieces = a.pieces.at(3 * a.parts * blockIdx.x);
  float total = 0.0f;
  for (i64 i = 3 * threadIdx.x; i < 3 * a.parts; i += 3 * A::THREADS)
    total = fmaf(pieces[i], pieces[i + 1], total);
  const float estimate = reduce(total) * a.inverse_cols;
  Sums<2> sums{};
  for (i64 i = 3 * threadIdx.x; i < 3 * a.parts; i += 3 * A::THREADS) {
    const float distance = pieces[i + 1] - estimate;
    sums[0] = fmaf(pieces[i], distance, sums[0]);
    sums[1] = fmaf(pieces[i], fmaf(distance, distance, pieces[i + 2]), sums[1]);
  }
  const Scaling s = Moments::around(estimate, reduce(sums), a.inverse_cols).scaling(a.eps);
  if (threadIdx.x == 0) *a.mean.at(blockIdx.x) = s.mean, *a.rstd.at(blockIdx.x) = s.rstd;
}
