// SplitMix64, for the ops that draw numbers. ops/shared/host.py has the same for the host.
#include "types.cuh"

constexpr u64 GOLDEN = 0x9e3779b97f4a7c15ull;

// Its output function.
DEVICE u64 scrambled(u64 x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9ull;
  x = (x ^ x >> 27) * 0x94d049bb133111ebull;
  return x ^ x >> 31;
}
