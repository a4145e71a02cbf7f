// Row kernels. An op writes its passes over a row as formulas on single elements:
//
//   for (Row<A> row(a); row.more(); row.next()) {
//     auto x = row.read(a.x);
//     const float total = row.sum([](float x) { return x; }, x);
//     row.each([&](float x, float& y) { y = x / total; }, x, row.write(a.y));
//   }
//
// The launch (ops/shared/rows.py) picks the layout from the width alone. Short rows share a block.
// A row that fits in the registers of a block or cluster is read once; a longer one is streamed,
// and read again in each pass. Without reductions, a row is split among independent blocks.
//
// All threads must make the same calls: a thread past the last row takes part with no elements.
#include "ptx/stream.cuh"
#include "row_shares.cuh"

// Whether a row lies at least 16 bytes inside its array. Only plain matrices are looked into.
template <class Source>
DEVICE bool encloses(const Source&, i64) { return false; }

template <class T>
DEVICE bool encloses(const Array<T, 2, Access::dense>& array, i64 row) {
  return row > 0 && row < array.shape[0] - 1 && array.stride[0] * i64(sizeof(T)) >= 16;
}

// For BEFORE_WAITING: the first blocks ask L2 for their row of `a.x`, if the kernel has that, while
// the last blocks of the kernel before them leave memory partly idle. A few rows are in L2 already,
// having just been written, and asking for them only takes its bandwidth.
template <class A>
DEVICE auto prefetch_x(const A& a, int) -> decltype(a.x, void()) {
  constexpr bool ONE_ROW = A::LANES == A::THREADS && A::CLUSTER == 1 && !A::SPLIT && !A::STREAM;
  if constexpr (ONE_ROW && A::WHOLE && decltype(a.x)::access == Access::aligned)
    if (threadIdx.x == 0 && blockIdx.x < FIRST_BLOCKS && a.rows > FIRST_BLOCKS && a.cols > 0)
      prefetch_range(a.x.row(blockIdx.x), u32(a.cols * sizeof(*a.x.data)));
}

template <class A>
DEVICE void prefetch_x(const A&, long) {}

template <class A>
struct Row {
  static constexpr int SPAN = Window<A>::SPAN;
  static constexpr int PER_BLOCK = A::THREADS / A::LANES;

  const A& a;
  Reducer<A::THREADS, A::LANES, A::CLUSTER> reduce;  // reduce(value, combine) over the row
  Window<A> window;
  u32 group;  // of the blocks that share rows
  i64 index;  // of this thread's row
  bool first = true;

  DEVICE Row(const A& a) : a(a), group(blockIdx.x / parts()) {
    index = i64(group) * PER_BLOCK + row_in_block();
    place(i64(blockIdx.x - group * parts()) * SPAN);
  }

  DEVICE bool more() const {
    return A::PERSISTENT ? index - row_in_block() < a.rows : first;
  }

  DEVICE void next() {
    first = false;
    if constexpr (A::PERSISTENT) index += leap(), place(window.start);
  }

  DEVICE bool exists() const { return PER_BLOCK == 1 || index < a.rows; }

  // True in one thread of each row.
  DEVICE bool leads() const {
    return exists() && threadIdx.x % A::LANES == 0 && blockIdx.x == group * parts();
  }

  // An array with one value for each row.
  template <class Source>
  DEVICE float get(const Source& array, float otherwise = 0.0f) const {
    return exists() ? value_or(array, index, otherwise) : otherwise;
  }

  template <class Target>
  DEVICE void put(const Target& array, float value) const {
    if constexpr (Target::access != Access::absent)
      if (leads()) store_float(array.element(index), value);
  }

  // This row of `array`, or all of it if it has one axis. Absent or not `wanted`, it reads as 0.
  template <class Source>
  DEVICE Input<A, Source> read(const Source& array, bool wanted = true) const {
    Input<A, Source> tile;
    tile.row = array.row(index), tile.step = array.step(Source::rank - 1), tile.wanted = wanted;
    tile.enclosed = encloses(array, index);
    if constexpr (!A::STREAM) tile.fetch(window);
    if constexpr (A::PREFETCH && Source::rank > 1 && Source::access >= Access::dense)
      prefetch(array.row(index + leap()));
    return tile;
  }

  template <class Target>
  DEVICE Output<A, Target> write(const Target& array) const {
    return {{}, array.row(index), array.step(Target::rank - 1), {}, {}};
  }

  // An array of bytes gets FP8 codes, and `a.y_scales` their scales.
  template <int N, Access ACCESS>
  DEVICE CodedOutput<A, Array<u8, N, ACCESS>> write(const Array<u8, N, ACCESS>& array) const {
    const auto& scales = a.y_scales;
    return {{}, array, array.row(index), scales.row(index), scales.step(scales.rank - 1), {}};
  }

  DEVICE Column column() const { return {}; }
  DEVICE Marker marker(i64 column) const { return {{}, column, 0}; }

  // Column sums, for a launch with `totals`. Make one before the loop, add to it in one pass of
  // each row, and `finish` it after the loop.
  template <class Target>
  DEVICE Total<A, Target> total(const Target& partials) const {
    return {{}, partials.row(group), &first, {}};
  }

  template <class Target>
  DEVICE void finish(Total<A, Target>& total) {
    if constexpr (Total<A, Target>::WANTED && !A::STREAM) {
      const Window<A> whole{window.start, columns_from(window.start)};
      UNROLL for (int k = 0; k < A::ITEMS; ++k) {
        if constexpr (PER_BLOCK > 1) add_across_rows(total.sums[k]);
        if (threadIdx.x < A::LANES) total.store(whole, k);
      }
    }
  }

  // One pass: calls f with an element of each tile, for all of this thread's columns.
  template <class F, class... Tiles>
  DEVICE void each(F f, Tiles&&... tiles) {
    sweep([&] { visit(f, tiles...); }, tiles...);
  }

  // The sum over the row of what f returns: a float, or Sums<N>.
  template <class F, class... Tiles>
  DEVICE auto sum(F f, Tiles&&... tiles) {
    decltype(f(tiles.at(0, 0)...)) sum{};
    each([&](auto&&... values) { sum = sum + f(values...); }, tiles...);
    return reduce(sum);
  }

  // This thread's part of log(sum(exp(f))), in one read even of a streamed row. `also` sees each
  // value of f once, followed by the tiles' elements.
  template <class F, class Also, class... Tiles>
  DEVICE LogSum own_log_sum(F f, Also also, Tiles&&... tiles) {
    LogSum own = LogSum::none();
    sweep([&] {
      float peak = own.peak;
      visit([&](auto... values) { peak = fmaxf(peak, f(values...)); }, tiles...);
      own.raise(peak);
      visit([&](auto... values) {
        const float z = f(values...);
        own.sum += fast_exp(z - peak);
        also(z, values...);
      }, tiles...);
    }, tiles...);
    return own;
  }

  template <class F, class... Tiles>
  DEVICE LogSum log_sum(F f, Tiles&&... tiles) {
    return reduce(own_log_sum(f, [](auto...) {}, tiles...));
  }

  // Calls body() for each window of the row, with the tiles holding that window.
  template <class Body, class... Tiles>
  DEVICE void sweep(Body body, Tiles&... tiles) {
    if constexpr (A::STREAM) {
      for (i64 start = 0; start < a.cols; start += SPAN) {
        place(start);
        (tiles.fetch(window), ...);
        body();
      }
    } else {
      body();
    }
  }

  // Calls f for this thread's elements of the current window.
  template <class F, class... Tiles>
  DEVICE void visit(F f, Tiles&... tiles) {
    UNROLL for (int k = 0; k < A::ITEMS; ++k) {
      const int left = window.count - window.offset(k);
      (tiles.open(window, k), ...);
      // Tests of single bits compile to one instruction for all of them.
      const u32 present = (1u << smaller<u32>(left, A::VEC)) - 1;
      if (left > 0)
        UNROLL for (int j = 0; j < A::VEC; ++j)
          if (A::WHOLE || j == 0 || present >> j & 1) f(tiles.at(k, j)...);
      (tiles.close(window, k), ...);
    }
  }

 private:
  // A constant 0 lets the compiler work out a block's addresses once for each warp.
  static DEVICE u32 row_in_block() { return PER_BLOCK > 1 ? threadIdx.x / A::LANES : 0; }
  DEVICE u32 parts() const { return A::SPLIT ? u32(a.parts) : A::CLUSTER; }
  DEVICE i64 leap() const { return i64(gridDim.x / parts()) * PER_BLOCK; }
  DEVICE int columns_from(i64 start) const {
    return A::FILLED ? SPAN : int(smaller<i64>(SPAN, a.cols - start));
  }
  DEVICE void place(i64 start) { window = {start, exists() ? columns_from(start) : 0}; }

  // Starts the block's next row on its way to L2, so that memory stays busy during this one.
  template <class T>
  DEVICE void prefetch(const T* next_row) const {
    const u64 start = reinterpret_cast<u64>(next_row + window.start);
    const u64 first = (start + 15) / 16 * 16, end = (start + window.count * sizeof(T)) / 16 * 16;
    if (index + leap() < a.rows && threadIdx.x % A::LANES == 0 && end > first)
      prefetch_range(reinterpret_cast<const void*>(first), u32(end - first));
  }

  // Leaves, in the threads of the block's first row, the sum over all of its rows.
  DEVICE void add_across_rows(float (&sums)[A::VEC]) {
    float* slots = shared_memory<float>() + threadIdx.x;
    __syncthreads();
    UNROLL for (int j = 0; j < A::VEC; ++j) slots[j * A::THREADS] = sums[j];
    __syncthreads();
    if (threadIdx.x < A::LANES)
      for (int other = A::LANES; other < A::THREADS; other += A::LANES)
        UNROLL for (int j = 0; j < A::VEC; ++j) sums[j] += slots[j * A::THREADS + other];
  }
};
