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
  union {
    int last;    // for a Staged epilogue: whether the block is known to have no further job
    int narrow;  // from a schedule that HALVES: whether the tile has only PAIRED_COLUMNS
  };
};

// One term of a flipped operand, from a job's first row or column on. Past `count` it is zeros.
template <class T>
struct Line { const T* from; int count; };

DEVICE int tiles(i64 size, int tile) { return int((size + tile - 1) / tile); }

// A warp's sums for 16 rows and 8 N columns. With g = lane / 4, a thread has the columns
// 8 i + 2 (lane % 4) + e of row g + 8 h at [i][2 h + e]. In a PAIRED tile, i + N / 2 is i's partner.
template <int N>
using Strip = float[N][4];

// The base of an epilogue that the multiplying threads run on their float32 sums. Each makes
// Epilogue(a, job, its first row in the tile) before the job, and calls finish(Strip&, the strip's
// first column) after it. The tensor cores wait meanwhile, so it suits little work.
struct InRegisters {
  static constexpr bool STAGED = false;

  // On Hopper these run beside the job's first and last products.
  DEVICE void early() {}
  DEVICE void late() {}

  // Of value(i, e) for four i from `first` on, each of a row's four lanes gets 8 neighbours.
  template <class T, class Value>
  static DEVICE Pack<T, 8> neighbours(int first, Value value) {
    Pack<T, 8> pack;
    UNROLL for (int i = 0; i < 4; ++i) pack.word[i] = round_pair(T{}, value(first + i, 0), value(first + i, 1));
    transpose_in_fours(pack.word);
    return pack;
  }

  // Writes value(i, e), for the i below N, to a row of a strip that starts at `to` and has `room`
  // columns left. The row is aligned and padded to 8 elements. All lanes must take part.
  template <int N, class T, class Value>
  static DEVICE void store_row(T* to, int room, Value value) {
    const int c = threadIdx.x % 4;
    UNROLL for (int run = 0; run < N; run += 4) {
      if constexpr (same<T, float>) {
        UNROLL for (int i = run; i < run + 4; ++i)
          if (8 * i < room) Pack<T, 2>::of({value(i, 0), value(i, 1)}).store(to + 8 * i + 2 * c);
      } else {
        const Pack<T, 8> pack = neighbours<T>(run, value);
        if (8 * (run + c) < room) pack.store(to + 8 * (run + c));
      }
    }
  }
};
