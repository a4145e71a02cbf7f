// Host twins of corekernels/cuda/ptx/mma.cuh.
#include "ptx/basic.cuh"

template <class T>
void mma(T, float (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  const u32 operands[] = {a[0], a[1], a[2], a[3], b0, b1};
  emu_mma(same<T, half>, d, operands);
}

template <bool TRANSPOSED>
void load_matrices_as(u32 (&r)[4], const void* row) {
  const Words<4> own = *static_cast<const Words<4>*>(row);
  const unsigned char* rows = emu_exchange(&own, 16);
  const int g = threadIdx.x % 32 / 4, c = threadIdx.x % 4 * 2;
  const auto at = [&](int m, int i, int j) -> u32 {
    return TRANSPOSED ? lane_offer<u16>(rows + 2 * i, 8 * m + j) : lane_offer<u16>(rows + 2 * j, 8 * m + i);
  };
  for (int m = 0; m < 4; ++m) r[m] = at(m, g, c) | at(m, g, c + 1) << 16;
}
inline void load_matrices(u32 (&r)[4], const void* row) { load_matrices_as<false>(r, row); }
inline void load_matrices_transposed(u32 (&r)[4], const void* row) { load_matrices_as<true>(r, row); }

inline u32 transposed(u32 pair) {
  const unsigned char* pairs = emu_exchange(&pair, 4);
  const int g = threadIdx.x % 32 / 4, c = threadIdx.x % 4 * 2;
  const auto at = [&](int row) -> u32 { return lane_offer<u16>(pairs + g % 2 * 2, 4 * row + g / 2); };
  return at(c) | at(c + 1) << 16;
}

inline void copy_async(void* to, const void* from, int bytes = 16) { emu_copy(to, from, bytes, 16); }
template <int SIZE> void copy_few_async(void* to, const void* from, bool wanted = true) { emu_copy(to, from, wanted * SIZE, SIZE); }
inline void commit_copies() { emu_commit_copies(); }
template <int PENDING> void wait_copies() { emu_wait_copies(PENDING); }
