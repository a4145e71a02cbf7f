// Hopper's tiles in shared memory, and the ring of them that producers fill for consumers.
#include "ptx/hopper.cuh"

// ROWS x COLUMNS 16-bit values, as panels 64 columns wide. One load_box fills a panel. The 16-byte
// pieces of a row are swizzled: piece i of row r lies at place i ^ r % 8. It must start at a
// multiple of 1024 bytes, so tiles come first in shared memory.
template <class T, int ROWS, int COLUMNS = 64>
struct Panels {
  static_assert(sizeof(T) == 2 && ROWS % 8 == 0 && COLUMNS % 64 == 0, "whole swizzle patterns");
  static constexpr int COUNT = COLUMNS / 64;

  T panel[COUNT][ROWS * 64];

  DEVICE T* at(int row, int column) {
    return &panel[column / 64][row * 64 + (column % 64 ^ row % 8 * 8)];
  }

  // One thread starts to fill it from `column` on, with boxes of ROWS rows at `index...`.
  template <class... Index>
  DEVICE void start(const TensorMap& map, Barrier& full, int column, Index... index) {
    UNROLL for (int i = 0; i < COUNT; ++i) load_box(panel[i], map, full, index..., column + 64 * i);
  }

  // The same, as an arrival at a barrier that waits for nothing else from this thread.
  template <class... Index>
  DEVICE void load(const TensorMap& map, Barrier& full, int column, Index... index) {
    arrive_expecting(full, sizeof(panel));
    start(map, full, column, index...);
  }

  // A warp reads 16 x 16 values, or 16 whole rows, as left operands.
  DEVICE void read(u32 (&operand)[4], int row, int column) {
    load_matrices(operand, at(row + threadIdx.x % 16, column + threadIdx.x % 32 / 16 * 8));
  }
  DEVICE void read(u32 (&operands)[COLUMNS / 16][4], int row) {
    UNROLL for (int k = 0; k < COLUMNS / 16; ++k) read(operands[k], row, 16 * k);
  }

  // A warpgroup zeroes the rows from `row` on before its products, with a barrier of its own.
  DEVICE void clear_from(int row, int barrier) {
    for (auto& rows : panel)
      for (int i = 8 * row + threadIdx.x % 128; i < 8 * ROWS; i += 128)
        store_words(reinterpret_cast<Words<4>*>(rows) + i, {});
    fence_shared();
    sync_at(barrier, 128);
  }

  // The wgmma descriptor of the part that starts here. `row` is a multiple of 8. `column` is one
  // of 16, or for a TRANSPOSED operand of 64.
  DEVICE u64 operand(int row, int column) const {
    constexpr u64 SWIZZLED = u64(1) << 62, EIGHT_ROWS = u64(1024 / 16) << 32;
    constexpr u32 NEXT_PANEL = ROWS * 128 / 16 << 16;
    const u32 offset = (column / 64 * ROWS + row) * 8 + column % 64 / 8;
    return SWIZZLED | EIGHT_ROWS | ((shared_address(this) & 0x3ffff) / 16 + NEXT_PANEL + offset);
  }
};

// An array that may be empty. Then it takes a byte, so it must come after the other tiles.
template <class T, int N>
struct Several {
  T items[N];
  DEVICE T& operator[](u32 i) { return items[i]; }
};

template <class T>
struct Several<T, 0> {};

// One arrival for what all lanes of a warp have done.
DEVICE void arrive_as_warp(Barrier& barrier) {
  __syncwarp();
  if (threadIdx.x % 32 == 0) arrive(barrier);
}

// The barriers of a ring of STAGES buffers, in shared memory. Both sides count their turns from 0,
// and turn t uses buffer t % STAGES.
template <int STAGES>
struct Pipeline {
  Barrier full[STAGES], empty[STAGES];

  // By one thread. Follow it with fence_shared() and __syncthreads().
  DEVICE void init(int producer_arrivals, int consumer_arrivals) {
    for (int stage = 0; stage < STAGES; ++stage)
      init_barrier(full[stage], producer_arrivals), init_barrier(empty[stage], consumer_arrivals);
  }

  // A producer waits until the buffer is free, and gets the barrier to arrive at.
  DEVICE Barrier& acquire(u32 turn) {
    wait_phase(empty[turn % STAGES], ~(turn / STAGES) & 1);
    return full[turn % STAGES];
  }

  // A consumer warp waits until the buffer is full, and releases it when it has read it.
  DEVICE void wait(u32 turn) { wait_phase(full[turn % STAGES], turn / STAGES & 1); }
  DEVICE void release(u32 turn) {
    if (threadIdx.x % 32 == 0) arrive(empty[turn % STAGES]);
  }

  // For a buffer that lanes have loaded from, and have not yet used the values of. An arrival can
  // overtake loads that wait behind stores to global memory, and so can the next box copy.
  DEVICE void release_after_reads(u32 turn) { fence_shared(), __syncwarp(), release(turn); }

  // The same as 32 arrivals, for what threads both write and read. A lane's arrival orders only its
  // own reads, and racecheck does not follow them through __syncwarp().
  DEVICE void release_by_lanes(u32 turn) { arrive(empty[turn % STAGES]); }
};

// This thread's warp, in a form that the compiler knows to be the same in all lanes.
DEVICE int warp_index() { return shuffle_word(threadIdx.x / 32, 0); }
