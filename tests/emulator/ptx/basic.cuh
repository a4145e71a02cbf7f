// Host twins of corekernels/cuda/ptx/basic.cuh.
#include "types.cuh"

#define ENTRY(symbol, kernel, threads, blocks) \
  extern "C" void entry(const Args* a) { kernel(*a); }

template <class T> T* shared_memory() { return reinterpret_cast<T*>(emu_shared(-1)); }

inline float to_float(half x) { return __builtin_bit_cast(_Float16, x.bits); }

inline u32 round_one(half, float x) { return __builtin_bit_cast(u16, _Float16(x)); }
inline u32 round_one(bf16, float x) {
  const u32 bits = __float_as_uint(x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
template <class T>
u32 round_pair(T, float low, float high) { return round_one(T{}, low) | round_one(T{}, high) << 16; }

inline float fast_exp2(float x) { return exp2f(x); }
inline float fast_log2(float x) { return log2f(x); }
inline float fast_reciprocal(float x) { return 1.0f / x; }
inline float fast_root(float x) { return sqrtf(x); }

inline u32 shuffle_word(u32 x, int lane) { return lane_offer<u32>(emu_exchange(&x, 4), lane); }
inline u32 shuffle_xor_word(u32 x, int mask) { return shuffle_word(x, threadIdx.x ^ mask); }
inline u32 warp_max(u32 x) {
  const unsigned char* offers = emu_exchange(&x, 4);
  for (int lane = 0; lane < 32; ++lane)
    if (const u32 other = lane_offer<u32>(offers, lane); other > x) x = other;
  return x;
}
inline u32 lanes_where(bool vote) {
  const unsigned char* offers = emu_exchange(&vote, 1);
  u32 votes = 0;
  for (int lane = 0; lane < 32; ++lane) votes |= u32(lane_offer<bool>(offers, lane)) << lane;
  return votes;
}

template <int WORDS> void store_words(Words<WORDS>* to, const Words<WORDS>& x) { *to = x; }
template <class A> void load_arguments(const A&) {}
inline void prefetch_l2(const void* address) { *static_cast<const volatile u8*>(address); }
template <class T> void forget(T&) {}
inline void wait_for_previous_kernel() {}
inline void start_next_kernel() {}

inline void cluster_arrive() { emu_arrive(CLUSTER_SCOPE); }
inline void cluster_wait() { emu_wait(CLUSTER_SCOPE); }
template <class T>
T* in_block(T* address, int rank) {
  return reinterpret_cast<T*>(emu_shared(rank) + (reinterpret_cast<u8*>(address) - emu_shared(-1)));
}
extern "C" void emu_numbered_barrier(int number, int threads, bool wait);
inline void sync_at(int number, int threads) { emu_numbered_barrier(number, threads, true); }
inline void sync_apart_at(int number, int threads) { sync_at(number, threads); }
