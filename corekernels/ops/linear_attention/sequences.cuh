// Where a sequence lies: in a row of the batch, or between two offsets of one packed row.
//
// Kernels that cut sequences into tiles number them by slots. Packed sequence n starts at slot
// offsets[n] / TILE + n, which needs no prefix sum and gives even an empty sequence one slot.
#include "pack.cuh"

struct Sequence {
  i64 index, row, start, length, first_slot;

  template <int TILE, class A>
  static DEVICE Sequence at(const A& a, i64 n) {
    if constexpr (PRESENT(a.offsets)) {
      const i64 start = a.offsets.data[n];
      return {n, 0, start, a.offsets.data[n + 1] - start, start / TILE + n};
    } else {
      return {n, n, 0, a.length, n * slots_in_row<TILE>(a)};
    }
  }

  template <int TILE, class A>
  static DEVICE Sequence of_slot(const A& a, u32 slot) {
    if constexpr (PRESENT(a.offsets)) {
      i64 low = 0, high = a.offsets.shape[0] - 1;
      while (high - low > 1) {
        const i64 middle = (low + high) / 2;
        (a.offsets.data[middle] / TILE + middle <= slot ? low : high) = middle;
      }
      return at<TILE>(a, low);
    } else {
      return at<TILE>(a, slot / slots_in_row<TILE>(a));
    }
  }

  template <int TILE, class A>
  static DEVICE u32 slots_in_row(const A& a) {
    return u32(larger<i64>((a.length + TILE - 1) / TILE, 1));
  }
};
