// A thread's share of a row, in the roles that Row::each can hand to a formula.
//
// Thread `lane` of a row holds vectors lane, lane + LANES, ... of the current window, whatever the
// row's address. That fixes the order of every sum. A row that is not aligned is still moved in
// aligned 16-byte pieces, which are shifted into place in registers.
#include "pack.cuh"
#include "reduce.cuh"

// The part of a row that a block works on at a time.
template <class A>
struct Window {
  static constexpr int SPAN = A::LANES * A::ITEMS * A::VEC;
  i64 start;  // its first column
  int count;  // its columns; 0 past the last row

  DEVICE int offset(int k) const { return (k * A::LANES + threadIdx.x % A::LANES) * A::VEC; }
};

// What Row::each asks of a tile, beside at(k, j): element j of vector k.
struct Tile {
  template <class W> DEVICE void fetch(const W&) {}       // a streamed row's window has moved
  template <class W> DEVICE void open(const W&, int) {}   // vector k is next
  template <class W> DEVICE void close(const W&, int) {}  // vector k is done
};

template <class A, class Source>
struct Input : Tile {
  using T = typename Source::Item;
  using P = Pack<T, A::VEC>;

  const T* row;
  i64 step;
  bool wanted;
  P packs[A::ITEMS];

  DEVICE float at(int k, int j) const {
    if constexpr (Source::access == Access::absent) return 0.0f;
    else return packs[k][j];
  }

  DEVICE void open(const Window<A>&, int k) {
    if constexpr (Source::access != Access::absent && sizeof(T) == 2)
      UNROLL for (u32& word : packs[k].word) forget(word);
  }

  DEVICE void fetch(const Window<A>& window) {
    const T* from = row + window.start * step;
    const int count = wanted ? window.count : 0;
    if constexpr (Source::access == Access::dense && P::BYTES == 16) fetch_shifted(window, from, count);
    else if constexpr (Source::access != Access::absent) UNROLL for (int k = 0; k < A::ITEMS; ++k) {
      const int offset = window.offset(k);
      if (Source::access == Access::aligned && offset + A::VEC <= count) packs[k] = P::load(from + offset);
      else if (Source::access == Access::aligned && A::WHOLE) packs[k] = P{};
      else packs[k] = P::gather(from + offset * step, step, count - offset);
    }
  }

  // Nothing outside the row is read, so its first and last vectors go element by element.
  DEVICE void fetch_shifted(const Window<A>& window, const T* from, int count) {
    const int bytes = reinterpret_cast<u64>(from) % 16, lead = bytes / sizeof(T);
    P high[A::ITEMS];
    bool inside[A::ITEMS];
    UNROLL for (int k = 0; k < A::ITEMS; ++k) {
      const int offset = window.offset(k) - lead;
      inside[k] = (offset >= 0 || window.start > 0) && offset + 2 * A::VEC <= count;
      high[k] = packs[k] = P{};
      if (inside[k]) packs[k] = P::load(from + offset), high[k] = P::load(from + offset + A::VEC);
    }
    UNROLL for (int k = 0; k < A::ITEMS; ++k) {
      const int offset = window.offset(k);
      if (!inside[k] && offset < count) packs[k] = P::gather(from + offset, 1, count - offset);
    }
    UNROLL for (int k = 0; k < A::ITEMS; ++k)
      packs[k] = P::splice(packs[k], high[k], inside[k] ? bytes : 0);
  }
};

template <class A, class Target>
struct Output : Tile {
  using T = typename Target::Item;
  using P = Pack<T, A::VEC>;

  T* row;
  i64 step;
  float values[A::VEC];

  DEVICE float& at(int, int j) { return values[j]; }

  DEVICE void close(const Window<A>& window, int k) {
    if constexpr (Target::access != Access::absent) {
      const P pack = P::of(values);
      const int left = window.count - window.offset(k);
      T* to = row + (window.start + window.offset(k)) * step;
      if constexpr (Target::access == Access::dense && P::BYTES == 16) store_shifted(pack, to, left);
      else if (Target::access == Access::aligned && left >= A::VEC) pack.store(to);
      else if (Target::access != Access::aligned || !A::WHOLE) pack.scatter(to, step, 0, left);
    }
  }

  // Each lane completes the aligned piece that its vector ends in with the start of the next
  // lane's. What has no such neighbour goes element by element.
  static DEVICE void store_shifted(const P& pack, T* to, int left) {
    constexpr int GROUP = A::LANES < 32 ? A::LANES : 32;
    const int lane = threadIdx.x % GROUP;
    const int bytes = -reinterpret_cast<u64>(to) % 16, head = bytes / sizeof(T);
    const P next = shuffle(pack, threadIdx.x + 1);
    const bool joins = (lane < GROUP - 1 || head == 0) && head + A::VEC <= left;
    const bool joined = lane > 0 && head <= left;
    if (joins) P::splice(pack, next, bytes).store(to + head);
    if (!joins || !joined) pack.scatter(to, 1, joined ? head : 0, joins ? head : left);
  }
};

// Sums down the columns, over all the rows that a block visits. They stay in registers, unless
// rows are streamed: then they live in the block's own row of `partials`.
template <class A, class Target>
struct Total : Tile {
  static constexpr bool WANTED = Target::access != Access::absent;
  using P = Pack<float, A::VEC>;

  float* partials;
  const bool* first_row;
  float sums[A::ITEMS][A::VEC];

  DEVICE float& at(int k, int j) { return sums[k][j]; }

  DEVICE void fetch(const Window<A>& window) {
    if constexpr (WANTED) UNROLL for (int k = 0; k < A::ITEMS; ++k) {
      const bool started = !*first_row && window.offset(k) < window.count;
      const P pack = started ? P::load(partials + window.start + window.offset(k)) : P{};
      UNROLL for (int j = 0; j < A::VEC; ++j) sums[k][j] = pack[j];
    }
  }

  DEVICE void close(const Window<A>& window, int k) {
    if constexpr (A::STREAM) store(window, k);
  }

  DEVICE void store(const Window<A>& window, int k) const {
    if (WANTED && window.offset(k) < window.count)
      P::of(sums[k]).store(partials + window.start + window.offset(k));
  }
};

// The column of each element.
struct Column : Tile {
  i64 first;
  template <class W> DEVICE void open(const W& window, int k) { first = window.start + window.offset(k); }
  DEVICE i64 at(int, int j) const { return first + j; }
};

// Whether each element is in one given column, for less than comparing a Column costs.
struct Marker : Tile {
  i64 column;
  int relative;
  template <class W> DEVICE void open(const W& window, int k) {
    const i64 distance = column - window.start;
    relative = (u64(distance) < W::SPAN ? int(distance) : -1) - window.offset(k);
  }
  DEVICE bool at(int, int j) const { return relative == j; }
};
