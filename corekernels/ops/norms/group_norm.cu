// GroupNorm. A row is one group of one sample: `channels` runs of `positions` elements, and each
// run has one weight and bias. standardize.cuh has the formulas.
//
// Bytes  With B the size of x: forward 2B, backward 3B. If runs are not whole vectors, the
//        parameters' gradients take a kernel of their own and 2B more.
// Work   A group that fits in the registers of a block or cluster is read once. In backward, each
//        GRAIN lanes, whose vectors lie in one run, write one partial dweight and dbias.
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

// Sums over pieces of GRAIN vectors, into partials[sample, piece of the run, channel].
template <class A, class Target>
struct PieceSums : Tile {
  using Index = typename A::INDEX;

  const Row<A>& row;
  const Target& partials;
  float sum;

  DEVICE float& at(int, int) { return sum; }
  DEVICE void open(const Window<A>&, int) { sum = 0.0f; }

  DEVICE void close(const Window<A>& window, int k) {
    if constexpr (Target::access != Access::absent) {
      static_assert(A::GRAIN <= A::LANES, "a piece must lie in one row");
      sum = warp_reduce<A::GRAIN>(sum);
      if (threadIdx.x % A::GRAIN != 0 || window.offset(k) >= window.count) return;
      const Index groups = row.a.groups, sample = Index(row.index) / groups;
      const Index pieces = partials.shape[1];
      const Index piece = Index(window.start + window.offset(k)) / (A::GRAIN * A::VEC);
      const Index channel = (Index(row.index) - sample * groups) * Index(row.a.channels);
      *partials.at(sample, piece % pieces, channel + piece / pieces) = sum;
    }
  }
};

KERNEL(group_norm_forward) {
  for (Row<A> row(a); row.more(); row.next()) {
    auto x = row.read(a.x);
    standardize(row, x, PerChannel(row, a.weight), PerChannel(row, a.bias));
  }
}

KERNEL(group_norm_backward) {
  for (Row<A> row(a); row.more(); row.next()) {
    auto x = row.read(a.x);
    auto dy = row.read(a.dy);
    PieceSums<A, decltype(a.dweight)> dweight{{}, row, a.dweight, 0.0f};
    PieceSums<A, decltype(a.dbias)> dbias{{}, row, a.dbias, 0.0f};
    standardize_backward(row, x, dy, PerChannel(row, a.weight), dweight, dbias);
  }
}

// Here a row is one run, and dweight and dbias are its sums.
KERNEL(group_norm_run_sums) {
  for (Row<A> row(a); row.more(); row.next()) {
    const i64 group = row.exists() ? row.index / a.channels : 0;
    const float mean = *a.mean.at(group), rstd = *a.rstd.at(group);
    Sums<2> sums = row.sum([&](float x, float dy) { return Sums<2>{{dy * (x - mean), dy}}; },
                           row.read(a.x), row.read(a.dy));
    row.put(a.dweight, sums[0] * rstd);
    row.put(a.dbias, sums[1]);
  }
}
