// Softmax or sparsemax of square matrices whose entries above the diagonal count as -1e9 (-inf in
// float16). The kernels are those of softmax.cu, on rows that are read only as far as they matter.
//
// Bytes  With B the size of the scores: forward B/2 in and B out, backward B in and B out.
#include "../activations/softmax.cu"
#include "reach.cuh"

// A row of which only the first columns are real. The rest all have one value.
template <class Pointer>
struct Prefix {
  Pointer data;
  i64 columns;
  float rest;

  template <class A>
  DEVICE int count_in(const Window<A>& window) const {
    return int(larger<i64>(smaller<i64>(columns - window.start, window.count), 0));
  }
};

// An array of such rows. `cut(address, row in its matrix)` makes each one's Prefix.
template <class Source, class Cut>
struct Prefixes {
  static constexpr int rank = Source::rank;
  static constexpr Access access = Source::access;
  const Source& source;
  Cut cut;

  DEVICE Prefixes(const Source& source, Cut cut) : source(source), cut(cut) {}
  DEVICE i64 step(int axis) const { return source.step(axis); }
  DEVICE auto row(i64 index) const {
    return cut(source.row(index), int(u64(index) % u64(source.shape[rank - 1])));
  }
};

template <class A, class Source, class Cut>
struct Input<A, Prefixes<Source, Cut>> : Input<A, Source> {
  using Whole = Input<A, Source>;
  Prefix<const typename Source::Item*> row;

  DEVICE void fetch(const Window<A>& window) {
    const int count = row.count_in(window);
    Whole::row = row.data;
    Whole::fetch({window.start, smaller((count + A::VEC - 1) / A::VEC * A::VEC, window.count)});
    Whole::settle();
    UNROLL for (int k = 0; k < A::ITEMS; ++k) {
      const int left = count - window.offset(k);
      if (left >= A::VEC) continue;
      float values[A::VEC];
      UNROLL for (int j = 0; j < A::VEC; ++j) values[j] = j < left ? this->at(k, j) : row.rest;
      this->packs[k] = Whole::P::of(values);
    }
  }
};

template <class A, class Target, class Cut>
struct Output<A, Prefixes<Target, Cut>> : Tile {
  Prefix<typename Target::Item*> row;
  i64 step;
  float values[A::VEC];
  Output<A, Target> whole;

  DEVICE float& at(int, int j) { return values[j]; }

  DEVICE void close(const Window<A>& window, int k) {
    const int left = row.count_in(window) - window.offset(k);
    whole.row = row.data, whole.step = step;
    UNROLL for (int j = 0; j < A::VEC; ++j) whole.values[j] = j < left ? values[j] : row.rest;
    whole.close(window, k);
  }
};

template <class A, class X>
struct ForwardArguments : A { X x; };

template <class A, class Y, class Dy, class Dx>
struct BackwardArguments : A { Y y; Dy dy; Dx dx; };

KERNEL(causal_softmax_forward) {
  Prefixes x(a.scores, [](auto* data, int row) {
    return Prefix<decltype(data)>{data, row + 1, -1e9f};
  });
  const ForwardArguments<A, decltype(x)> masked{a, x};
  if constexpr (A::SPARSE) sparsemax_forward(masked);
  else softmax_forward(masked);
}

KERNEL(causal_softmax_backward) {
  // Masked entries have a probability if the real ones are as low as they. It is the same for all
  // of a row's, so its last stands for them. Threads past the last row must not look.
  const bool exists = Row<A>::PER_BLOCK == 1 ||
                      i64(blockIdx.x) * Row<A>::PER_BLOCK + threadIdx.x / A::LANES < a.rows;
  Prefixes y(a.p, [&](auto* data, int row) {
    return Prefix<decltype(data)>{data, row + 1, exists ? to_float(data[a.cols - 1]) : 0.0f};
  });
  Prefixes dy(a.dp, [&](auto* data, int row) {
    return Prefix<decltype(data)>{data, last_column(a, row) + 1, 0.0f};
  });
  Prefixes dx(a.dscores, [](auto* data, int row) {
    return Prefix<decltype(data)>{data, row + 1, 0.0f};
  });
  const BackwardArguments<A, decltype(y), decltype(dy), decltype(dx)> masked{a, y, dy, dx};
  if constexpr (A::SPARSE) sparsemax_backward(masked);
  else softmax_backward(masked);
}
