// Host twins of corekernels/cuda/ptx/stream.cuh.
#include "ptx/basic.cuh"

inline void load_once(u32 (&r)[4], const void* from) {
  const Words<4> words = *static_cast<const Words<4>*>(from);
  memcpy(r, &words, 16);
}

inline void prefetch_range(const void*, u32) {}
