// Tiles of queries, keys or values in shared memory, for the products of warp_products.cuh.
#include "fp8.cuh"
#include "scores.cuh"

// Calls start(row_of), where row_of(array, i) is the address of the i-th of ROWS keys, values or scales
// from `token` on. They may lie in pages. Eight of the THREADS share each row, and ask only for their own.
template <int THREADS, int ROWS, class A, class Start>
DEVICE void with_rows(const A& a, int batch, int token, int head, int live, Start start) {
  if constexpr (A::PAGE == 0) {
    start([&](const auto& from, int i) { return from.at(batch, token, head) + i * from.stride[1]; });
  } else {
    constexpr int EACH = A::PAGE % 16 ? THREADS / 8 : larger(THREADS / 8, 16);  // rows to a look-up
    const auto own = [&](int i) { return u32(token + smaller(i, live - 1)); };
    ITEM(a.pages) pages[(ROWS + EACH - 1) / EACH];
    const int first = threadIdx.x % THREADS / 8;
    UNROLL for (int i = 0; i < ROWS; i += EACH) pages[i / EACH] = *a.pages.at(batch, own(first + i) / A::PAGE);
    start([&](const auto& from, int i) { return from.at(pages[(i - first) / EACH], own(i) % A::PAGE, head); });
  }
}

template <class T, int ROWS, int DIM>
struct Tile {
  using Item = T;
  static constexpr int COLUMNS = DIM, FLOAT_UNROLL = 8, VEC = 16 / sizeof(T);
  static constexpr int WIDTH = 8 * VEC;

  T items[ROWS * DIM];

  // A tile is cut into panels of 128-byte rows, where piece i of row r lies at place i ^ r % 8, so
  // that eight rows of a column are in different banks. This is a place in the first panel...
  static DEVICE int place(int row, int column) { return row * WIDTH + (column ^ row % 8 * VEC); }

  // ...and this is further on by a multiple of 8 rows, and by columns that share no bit with its.
  DEVICE T* further(int place, int rows, int columns) {
    T* const first_panel = items + u32(place ^ columns % WIDTH);
    return first_panel + (columns / WIDTH * ROWS + rows) * WIDTH;
  }

  // THREADS threads start to copy the rows, of which row i is at `source(i)`. Rows from `live` on,
  // and unless WHOLE columns from `dim` on, become zeros and are not read.
  template <int THREADS, bool WHOLE, class Source>
  DEVICE void fetch(int live, int dim, Source source) {
    const int first = threadIdx.x % THREADS / 8, start = threadIdx.x % 8 * VEC;
    UNROLL for (int i = 0; i < ROWS; i += THREADS / 8) {
      const T* from = source(first + i) + start;
      UNROLL for (int c = 0; c < DIM; c += WIDTH) {
        const int count = WHOLE ? VEC : larger(smaller(dim - start - c, VEC), 0);
        T* const to = further(place(first + i % 8, start), i / 8 * 8, c);
        copy_async(to, from + c, first + i < live ? count * sizeof(T) : 0);
      }
    }
  }

  // The same for one head's tokens of an array [batch, tokens, heads, dim].
  template <int THREADS, bool WHOLE, class Source>
  DEVICE void fetch(const Source& array, int batch, int token, int head, int live) {
    const T* from = array.at(batch, token, head);
    fetch<THREADS, WHOLE>(live, array.shape[3], [&](int i) { return from + i * array.stride[1]; });
  }

  // Calls visit(row, column, piece) for each 16 columns of codes that this thread fetches, where
  // piece(n) is the place of their n-th VEC values.
  template <int THREADS, class Visit>
  DEVICE void each_run(Visit visit) {
    const int first = threadIdx.x % THREADS / 8;
    UNROLL for (int i = 0; i < ROWS; i += THREADS / 8)
      UNROLL for (int c = 0; c < DIM; c += 128)
        if (const u32 column = c + threadIdx.x % 8 * 16; column < DIM)
          visit(first + i, column, [&](int n) {
            return further(place(first + i % 8, column % WIDTH + n * VEC), i / 8 * 8, column / WIDTH * WIDTH);
          });
  }

  // Rows in FP8 take no room of their own: codes and their scale arrive where their values go.
  // Each thread then turns its own into values, between its wait and the barrier.
  template <int THREADS, class Scales>
  DEVICE void widen(const Scales&) {
    if constexpr (Scales::access != Access::absent)
      each_run<THREADS>([](int, int, auto piece) {
        const auto raw = *reinterpret_cast<const Words<4>*>(piece(0));
        const float scale = *reinterpret_cast<const float*>(piece(1));
        UNROLL for (int n = 0; n < 16 / VEC; ++n) {
          [[maybe_unused]] Codes<VEC> codes;  // NVRTC 12.1 misses its use
          UNROLL for (int w = 0; w < VEC / 4; ++w) codes.raw.word[w] = raw.word[n * VEC / 4 + w];
          codes.template scaled<T>([&](int) { return scale; }).store(piece(n));
        }
      });
  }

  // `fetch` for keys or values, which may lie in pages, and with `scales` are in FP8.
  template <int THREADS, class A, class Source, class Scales>
  DEVICE void fetch_keys(const A& a, const Source& array, const Scales& scales, int batch, int token,
                         int head, int live) {
    const auto start = [&](auto row_of) {
      if constexpr (Scales::access == Access::absent)
        fetch<THREADS, A::WHOLE>(live, array.shape[3], [&](int i) { return row_of(array, i); });
      else each_run<THREADS>([&](int row, int column, auto piece) {
        const int count = row >= live ? 0 : A::WHOLE ? 16 : larger(smaller(int(array.shape[3]) - column, 16), 0);
        copy_async(piece(0), row_of(array, row) + column, count);
        copy_few_async<4>(piece(1), row_of(scales, row), count > 0);
      });
    };
    with_rows<THREADS, ROWS>(a, batch, token, head, live, start);
  }
};
