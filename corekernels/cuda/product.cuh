// The matrix product under every fused one: left[rows, terms] right[terms, columns], in tiles.
// This file has what its two forms share. docs/product.md shows how to write an op with them.
//
//   product_hopper.cuh     16-bit operands of either layout, or FP8, by box copies and wgmma
//   product_portable.cuh   operands of either layout, by cp.async and mma, float32 too
//
// Both take a Schedule, which turns a number into a Job and says where its operands lie, and an
// Epilogue, which does something with the job's sums. The terms of a sum are always added in their
// own order, whatever the tile's place and the number of rows.
#include "pack.cuh"
#include "ptx/stream.cuh"
#include "reduce.cuh"

constexpr int TILE_ROWS = 128, TILE_COLUMNS = 256;
// A PAIRED tile has this many columns from each of two right operands, one after the other.
constexpr int PAIRED_COLUMNS = TILE_COLUMNS / 2;

struct alignas(16) Job {
  int steps;       // of 128 bytes of terms. A job of none ends the product.
  int first_step;
  int row, rows;   // the first row of `left`, and how many there are from it on, perhaps none
  int result_row;  // where the first goes
  int column;      // the first one, within `part`
  int part;        // which of several right operands
  int last;        // for a Staged epilogue: whether the block is known to have no further job
};

// One term of a flipped operand, from a job's first row or column on. Past `count` it is zeros.
template <class T>
struct Line { const T* from; int count; };

DEVICE int tiles(i64 size, int tile) { return int((size + tile - 1) / tile); }

// A warp's sums for 16 rows and 8 N columns. With g = lane / 4, a thread has the columns
// 8 i + 2 (lane % 4) + e of row g + 8 h at [i][2 h + e]. In a PAIRED tile, i + N / 2 is i's partner.
template <int N>
using Strip = float[N][4];

// The pairs value(i, e) of four i from `first` on, as one lane has them.
template <class T, class Value>
DEVICE Pack<T, 8> own_pairs(int first, Value value) {
  Pack<T, 8> pack;
  UNROLL for (int i = 0; i < 4; ++i) pack.word[i] = round_pair(T{}, value(first + i, 0), value(first + i, 1));
  return pack;
}

// A thread's 16-bit results for ROWS rows of 8 N columns, which wait in registers to be written.
// If they are FLEETING, L2 drops them first.
template <class T, int N, int ROWS, bool FLEETING = false>
struct Backlog {
  static constexpr int RUNS = N / 4;
  Pack<T, 8> packs[ROWS * RUNS] = {};
  T* starts[ROWS] = {};
  int rooms[ROWS] = {};

  // Takes value(i, e), for the i below N, as its r-th row. That starts at `to`, has `room` columns
  // left, and is aligned and padded to 8 elements.
  template <int, class Value>
  DEVICE void put(int r, T* to, int room, Value value) {
    starts[r] = to + threadIdx.x % 4 * 8, rooms[r] = room - threadIdx.x % 4 * 8;
    UNROLL for (int run = 0; run < RUNS; ++run) packs[r * RUNS + run] = own_pairs<T>(4 * run, value);
  }

  // All lanes must take part.
  DEVICE void write(int part = 0, int parts = 1) {
    UNROLL for (int i = 0; i < ROWS * RUNS; ++i) {
      if (i * parts / (ROWS * RUNS) != part) continue;
      transpose_in_fours(packs[i].word);
      const bool exists = i % RUNS * 32 < rooms[i / RUNS];
      T* const to = starts[i / RUNS] + i % RUNS * 32;
      if constexpr (FLEETING) store_once(Eviction::first(), exists, to, packs[i].word);
      else store_once(exists, to, packs[i].word);
    }
  }
};

// In place of a Backlog, it writes what it is given, in float32 too.
struct AtOnce {
  template <int N, class T, class Value>
  DEVICE void put(int, T* to, int room, Value value) {
    if constexpr (same<T, float>) {
      UNROLL for (int i = 0; i < N; ++i)
        if (8 * i < room) Pack<T, 2>::of({value(i, 0), value(i, 1)}).store(to + 8 * i + threadIdx.x % 4 * 2);
    } else {
      Backlog<T, N, 1> row;
      row.template put<N>(0, to, room, value), row.write();
    }
  }

  DEVICE void write(int = 0, int = 1) {}
};

// The base of an epilogue that the multiplying threads run on their float32 sums. Each makes
// Epilogue(a, job, its first row in the tile) before the job, and calls finish(Strip&, the strip's
// first column, out) after it. The tensor cores wait meanwhile, so it suits little work.
struct InRegisters {
  static constexpr bool STAGED = false, STREAMED = false;

  // What `out` is for a 16-bit tile on Hopper. A Backlog is written beside the next job's
  // products, in PARTS parts. Anywhere else `out` is an AtOnce.
  using Out = AtOnce;
  static constexpr int PARTS = 4;

  // Cycles by which the second warpgroup starts late, so that each can multiply while the other finishes.
  static constexpr int LAG = 0;

  // On Hopper it runs beside the job's products after each of those parts, and once more.
  DEVICE void prepare(int) {}
};
