// A thread's share of a row, in the roles that Row::each can hand to a formula.
//
// Each warp takes one stretch of the current window, and its lanes take that stretch's vectors in
// turn, whatever the row's address. That fixes the order of every sum. A row that is not aligned is
// read in words, which L1 merges, and written in aligned 16-byte pieces, which it would not.
#include "fp8.cuh"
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
  static constexpr bool SHIFTED = Source::access == Access::dense && P::BYTES == 16;
  // A wide row leaves its parameters in the cache, and fetches them one vector ahead in each pass.
  static constexpr bool LAZY = A::LAZY && Source::rank == 1 && Source::access == Access::aligned;

  const T* row;
  i64 step;
  bool wanted;
  bool enclosed = false;  // the 16 bytes on either side of the row belong to its array
  bool unsettled = false;
  int shift;  // in bits, which `settle` removes
  P packs[A::ITEMS];
  u32 fifth[A::ITEMS];  // the word in which a vector ends, if it starts in the middle of one

  DEVICE float at(int k, int j) const {
    if constexpr (Source::access == Access::absent) return 0.0f;
    else return packs[k][j];
  }

  DEVICE void open(const Window<A>& window, int k) {
    if constexpr (LAZY) {
      if (k == 0) packs[0] = load(window, 0);
      if (k + 1 < A::ITEMS) packs[k + 1] = load(window, k + 1);
    } else if constexpr (Source::access != Access::absent) {
      if (k == 0) settle();
      if constexpr (sizeof(T) == 2) UNROLL for (u32& word : packs[k].word) forget(word);
    }
  }

  // Only starts the loads, so that those of all tiles are in flight together.
  DEVICE void fetch(const Window<A>& window) {
    if constexpr (SHIFTED) fetch_words(window);
    else if constexpr (Source::access != Access::absent && !LAZY)
      UNROLL for (int k = 0; k < A::ITEMS; ++k) packs[k] = load(window, k);
  }

  // Moves 16-bit values that were read in words to where they belong.
  DEVICE void settle() {
    if constexpr (SHIFTED && sizeof(T) == 2) {
      if (!unsettled) return;
      unsettled = false;
      UNROLL for (int k = 0; k < A::ITEMS; ++k)
        UNROLL for (int w = 0; w < 4; ++w)
          packs[k].word[w] =
              __funnelshift_r(packs[k].word[w], w < 3 ? packs[k].word[w + 1] : fifth[k], shift);
    }
  }

 private:
  DEVICE P load(const Window<A>& window, int k) const {
    const int left = (wanted ? window.count : 0) - window.offset(k);
    const T* from = window.address(row, step, k);
    if (Source::access == Access::aligned && left >= A::VEC) return P::load(from);
    const bool none = (Source::access == Access::aligned && A::WHOLE) || left <= 0;
    return none ? P{} : P::gather(from, step, left);
  }

  // Whether this thread may read two bytes before its vectors, and up to 16 after the row.
  DEVICE bool in_words(const Window<A>& window) const {
    const bool inner = window.start + window.offset(0) > 0;
    return enclosed || (inner && window.offset(A::ITEMS - 1) + A::VEC < window.count);
  }

  DEVICE void fetch_words(const Window<A>& window) {
    unsettled = true;
    const bool odd = sizeof(T) == 2 && reinterpret_cast<u64>(row) % 4;
    shift = odd && in_words(window) ? 16 : 0;
    if (in_words(window)) UNROLL for (int k = 0; k < A::ITEMS; ++k) {
      const u32* from = reinterpret_cast<const u32*>(window.address(row - odd, 1, k));
      const bool needed = window.offset(k) < (wanted ? window.count : 0);
      UNROLL for (int w = 0; w < 4; ++w) packs[k].word[w] = needed ? from[w] : 0;
      fifth[k] = needed && odd ? from[4] : 0;
    } else UNROLL for (int k = 0; k < A::ITEMS; ++k) packs[k] = load(window, k), fifth[k] = 0;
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
      if constexpr (Target::access == Access::dense && P::BYTES == 16)
        store_pieces(window, pack, k);
      else if (Target::access == Access::aligned && left >= A::VEC) pack.store(to);
      else if (Target::access != Access::aligned || !A::WHOLE) pack.scatter(to, step, 0, left);
    }
  }

  // The `head` of a vector goes out with the rest of the vector before it, as one aligned piece.
  // The group's stretch starts and ends in pieces that it fills only in part.
  DEVICE void store_pieces(const Window<A>& window, const P& pack, int k) {
    const int lane = threadIdx.x % GROUP, left = window.count - window.offset(k);
    const int bytes = -reinterpret_cast<u64>(row) % 16, head = bytes / sizeof(T);
    const P offered = k > 0 && lane == GROUP - 1 ? previous : pack;
    const P before = shuffle(offered, threadIdx.x - lane + (lane + GROUP - 1) % GROUP);
    const P piece = P::splice(before, pack, bytes);
    previous = pack;
    T* to = window.address(reinterpret_cast<T*>(reinterpret_cast<u8*>(row) + bytes), 1, k);
    const int first = k == 0 && lane == 0 ? A::VEC - head : 0, last = left + A::VEC - head;
    if (first == 0 && last >= A::VEC) piece.store(to - A::VEC);
    else if (last > 0) piece.store_part(to - A::VEC, first, last);
    if (k == A::ITEMS - 1 && lane == GROUP - 1 && left > head)
      P::splice(pack, pack, bytes).store_part(to, 0, smaller(left, A::VEC) - head);
  }
};

// An output in FP8, of values rounded to A::Y. The lanes that hold 128 columns find their scale.
template <class A, class Target>
struct CodedOutput : Tile {
  static constexpr int SHARING = FP8_BLOCK / A::VEC;
  static_assert(Window<A>::GROUP == 32, "a block of columns must lie in one warp");

  const Target& array;
  u8* row;
  float* scales;
  i64 scales_step;
  float values[A::VEC];

  DEVICE float& at(int, int j) { return values[j]; }

  DEVICE void close(const Window<A>& window, int k) {
    const int left = window.count - window.offset(k);
    const auto value = [&](int j) { return j < left ? rounded<typename A::Y>(values[j]) : 0.0f; };
    float peak = 0.0f;
    UNROLL for (int j = 0; j < A::VEC; ++j) peak = raised_peak(peak, value(j));
    const float scale = scale_for(warp_reduce<SHARING>(peak, Max()));
    if (left > 0 && threadIdx.x % SHARING == 0)
      scales[u64(window.start + window.offset(k)) / FP8_BLOCK * scales_step] = scale;
    Codes<A::VEC>::of(value, scale).store(array, window.address(row, array.step(Target::rank - 1), k), left);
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
  template <class W> DEVICE void open(const W& window, int k) {
    first = window.start + window.offset(k);
  }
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
