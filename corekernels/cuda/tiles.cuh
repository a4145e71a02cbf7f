// A thread's share of a row, in the roles that Row::each can hand to a formula.
//
// Each warp takes one stretch of the current window, and its lanes take that stretch's vectors in
// turn, whatever the row's address. That fixes the order of every sum. A row that is not aligned is
// still moved in aligned 16-byte pieces, which are shifted into place in registers.
#include "pack.cuh"
#include "reduce.cuh"

// The part of a row that a block works on at a time.
template <class A>
struct Window {
  static constexpr int SPAN = A::LANES * A::ITEMS * A::VEC;
  static constexpr int GROUP = A::LANES < 32 ? A::LANES : 32;  // the row's lanes in one warp
  i64 start;  // its first column
  int count;  // its columns; 0 past the last row

  DEVICE int offset(int k) const {
    const int lane = threadIdx.x % A::LANES;
    return ((lane / GROUP * A::ITEMS + k) * GROUP + lane % GROUP) * A::VEC;
  }

  // Written as one address plus a constant, or the compiler keeps two registers for each vector.
  template <class T>
  DEVICE T* address(T* row, i64 step, int k) const {
    return row + (start + offset(0)) * step + k * GROUP * A::VEC * step;
  }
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
  static constexpr int GROUP = Window<A>::GROUP;
  static constexpr bool SHIFTED = Source::access == Access::dense && P::BYTES == 16;
  // A wide row leaves its parameters in the cache, and fetches them one vector ahead in each pass.
  static constexpr bool LAZY = A::LAZY && Source::rank == 1 && Source::access == Access::aligned;

  const T* row;
  i64 step;
  bool wanted;
  bool enclosed = false;  // the 16 bytes on either side of the row belong to its array
  bool unsettled = false;
  P packs[A::ITEMS + SHIFTED];

  DEVICE float at(int k, int j) const {
    if constexpr (Source::access == Access::absent) return 0.0f;
    else return packs[k][j];
  }

  DEVICE void open(const Window<A>& window, int k) {
    if constexpr (LAZY) {
      if (k == 0) packs[0] = load(window, 0);
      if (k + 1 < A::ITEMS) packs[k + 1] = load(window, k + 1);
    } else if constexpr (Source::access != Access::absent) {
      if (k == 0) settle(window);
      if constexpr (sizeof(T) == 2) UNROLL for (u32& word : packs[k].word) forget(word);
    }
  }

  // Only starts the loads, so that those of all tiles are in flight together.
  DEVICE void fetch(const Window<A>& window) {
    if constexpr (SHIFTED) fetch_pieces(window);
    else if constexpr (Source::access != Access::absent && !LAZY)
      UNROLL for (int k = 0; k < A::ITEMS; ++k) packs[k] = load(window, k);
  }

  // Completes each vector with the start of the next piece, which the next lane holds.
  DEVICE void settle(const Window<A>& window) {
    if constexpr (SHIFTED) {
      if (!unsettled) return;
      unsettled = false;
      const int lane = threadIdx.x % GROUP, bytes = reinterpret_cast<u64>(row + window.start) % 16;
      UNROLL for (int k = 0; k < A::ITEMS; ++k) {
        const P offered = lane == 0 ? packs[k + 1] : packs[k];
        const P next = shuffle(offered, threadIdx.x - lane + (lane + 1) % GROUP);
        packs[k] = P::splice(packs[k], next, bytes);
      }
    }
  }

 private:
  DEVICE P load(const Window<A>& window, int k) const {
    const int left = (wanted ? window.count : 0) - window.offset(k);
    const T* from = window.address(row, step, k);
    if (Source::access == Access::aligned && left >= A::VEC) return P::load(from);
    return Source::access == Access::aligned && A::WHOLE ? P{} : P::gather(from, step, left);
  }

  // The aligned piece in which each vector starts, and one more after the group's last.
  DEVICE void fetch_pieces(const Window<A>& window) {
    const T* from = row + window.start;
    const int lead = reinterpret_cast<u64>(from) % 16 / sizeof(T);
    const int count = wanted && window.count > 0 ? window.count : -A::VEC;
    const auto needed = [&](int k) {
      return window.offset(k) - lead < count && (k < A::ITEMS || threadIdx.x % GROUP == 0);
    };
    const auto whole = [&](int offset) {
      return enclosed || (window.start + offset >= 0 && offset + A::VEC <= count);
    };
    UNROLL for (int k = 0; k <= A::ITEMS; ++k) {
      const int offset = window.offset(k) - lead;
      packs[k] = needed(k) && whole(offset) ? P::load(from + offset) : P{};
    }
    if (!enclosed) UNROLL for (int k = 0; k <= A::ITEMS; ++k) {
      const int offset = window.offset(k) - lead;
      if (needed(k) && !whole(offset)) packs[k] = P::gather(from + offset, 1, count - offset, -offset);
    }
    unsettled = true;
  }
};

template <class A, class Target>
struct Output : Tile {
  using T = typename Target::Item;
  using P = Pack<T, A::VEC>;
  static constexpr int GROUP = Window<A>::GROUP;

  T* row;
  i64 step;
  float values[A::VEC];
  P previous;

  DEVICE float& at(int, int j) { return values[j]; }

  DEVICE void close(const Window<A>& window, int k) {
    if constexpr (Target::access != Access::absent) {
      const P pack = P::of(values);
      const int left = window.count - window.offset(k);
      T* to = window.address(row, step, k);
      if constexpr (Target::access == Access::dense && P::BYTES == 16) store_pieces(pack, to, left, k);
      else if (Target::access == Access::aligned && left >= A::VEC) pack.store(to);
      else if (Target::access != Access::aligned || !A::WHOLE) pack.scatter(to, step, 0, left);
    }
  }

  // The `head` of a vector goes out with the rest of the vector before it, as one aligned piece.
  // What has no such neighbour in the group goes element by element.
  DEVICE void store_pieces(const P& pack, T* to, int left, int k) {
    const int lane = threadIdx.x % GROUP;
    const int bytes = -reinterpret_cast<u64>(to) % 16, head = bytes / sizeof(T);
    const P offered = lane == GROUP - 1 ? previous : pack;
    const P before = shuffle(offered, threadIdx.x - lane + (lane + GROUP - 1) % GROUP);
    previous = pack;
    const bool joins = (k > 0 || lane > 0) && head <= left && left > 0;
    const bool joined = (k < A::ITEMS - 1 || lane < GROUP - 1) && head + A::VEC <= left && left > A::VEC;
    if (joins) P::splice(before, pack, bytes).store(to + head - A::VEC);
    if (left > 0 && !(joins && joined)) pack.scatter(to, 1, joins ? head : 0, joined ? head : left);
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
