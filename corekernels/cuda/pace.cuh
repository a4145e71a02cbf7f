// Keeps the blocks of a persistent product within a few steps of each other.
//
// The blocks of a wave read the same operands, so L2 fetches those once if they read them at about
// the same time. Left alone they drift apart, and a product of some milliseconds reads up to three
// times the bytes. The slowest block decides when it ends, so the others can wait at no cost.
//
// No result depends on this, and no wait is long: a block may have yet to start, or the same kernel
// may run on another stream and share the count.
#include "numbers.cuh"
#include "ptx/hopper.cuh"

// How often the blocks have come to a mark, or at least Pace::OVER if nobody is to wait any more.
__device__ u32 arrivals_at_marks;

// For one thread of each block, after the kernel before has ended.
struct Pace {
  static constexpr u32 MARK = 4;       // steps from one mark to the next
  static constexpr u32 START = 8;      // steps with no mark, in which the first block clears the count
  static constexpr u32 PATIENCE = 32;  // looks at the count, of under a microsecond each
  static constexpr u32 OVER = 1u << 31;

  u32 blocks, seen = 0;  // those with work, and their arrivals

  template <class Schedule>
  DEVICE Pace(const Schedule& schedule) : blocks(smaller(Schedule::CLUSTER * schedule.count(), u32(gridDim.x))) {
    if (blockIdx.x == 0) atomicExch(&arrivals_at_marks, 0u);
  }

  // A block passes a mark once all have passed the one before. It looks ahead of time, so that the
  // slowest never waits for the answer.
  DEVICE void after_step(u32 turn) {
    if (turn < START) return;
    if (turn % MARK == MARK - 1) {
      _Pragma("unroll 1") for (u32 looks = 0; seen < (turn - START) / MARK * blocks; ++looks) {
        if (looks == PATIENCE) return end();
        seen = peek(&arrivals_at_marks);
      }
      count_up(&arrivals_at_marks);
    }
    if (turn % MARK == MARK - 2) seen = peek(&arrivals_at_marks);
  }

  // The first block that runs out of work or patience lets all go.
  DEVICE void end() { atomicMax(&arrivals_at_marks, OVER); }
};

struct NoPace {
  template <class Schedule> DEVICE NoPace(const Schedule&) {}
  DEVICE void after_step(u32) {}
  DEVICE void end() {}
};
