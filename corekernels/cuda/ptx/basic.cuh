// Single instructions. All inline PTX lives in this folder, and every function here has a host
// twin in the test suite's emulator.
#include "types.cuh"

// Every kernel starts by waiting for the one before it, which makes programmatic dependent
// launch safe. Then it lets the next one begin to load, unless NEXT_STARTS_LATE.
#define ENTRY(symbol, kernel, threads, blocks)                   \
  extern "C" __global__ void __launch_bounds__(threads, blocks)  \
  symbol(const __grid_constant__ Args a) {                       \
    BEFORE_WAITING(a);                                           \
    if (!WAITS_ITSELF) wait_for_previous_kernel();               \
    if (!WAITS_ITSELF && !NEXT_STARTS_LATE) start_next_kernel(); \
    kernel(a);                                                   \
  }

// A .cu file may redefine this to prefetch into L2 while the kernel before it still runs. It must
// not read or write memory.
#define BEFORE_WAITING(a)

// A .cu file may redefine this if its kernels end sooner than the next can load, and call
// start_next_kernel just before their stores. The next then finds nothing to wait for, and saves
// the time that waking up takes. It may be a test of the grid's size.
#define NEXT_STARTS_LATE false

// A .cu file may redefine this if its kernels wait, and start the next, where they choose. Until
// then they may read only what no running kernel writes, and change only shared memory.
#define WAITS_ITSELF false

// For BEFORE_WAITING: brings the arguments into the constant cache, which saves a small kernel
// its misses. The assembler would drop loads that decide nothing, so they decide on an empty pause.
template <class A>
DEVICE void load_arguments(const A& a) {
  u32 mixed = 0;
  UNROLL for (u32 i = 0; i < sizeof(A) / 4; i += 8) mixed ^= reinterpret_cast<const u32*>(&a)[i];
  asm volatile("{ .reg .pred p; setp.eq.u32 p, %0, 0x7fb1c3d5; @p nanosleep.u32 0; }" ::"r"(mixed));
}

#if __CUDA_ARCH__ >= 900
DEVICE void wait_for_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
DEVICE void start_next_kernel() { asm volatile("griddepcontrol.launch_dependents;"); }
#else
DEVICE void wait_for_previous_kernel() {}
DEVICE void start_next_kernel() {}
#endif

// The block's shared memory. The launch says how much; there is no static __shared__.
template <class T>
DEVICE T* shared_memory() {
  extern __shared__ __align__(1024) u8 shared_bytes[];
  return reinterpret_cast<T*>(shared_bytes);
}

DEVICE float to_float(half x) {
  float y;
  asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits));
  return y;
}

// Two values rounded to nearest even, the first in the low half.
DEVICE u32 round_pair(bf16, float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

DEVICE u32 round_pair(half, float low, float high) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// The special-function unit: each is good to about 2^-22.
DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float fast_log2(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float fast_root(float x) {
  asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Warp collectives. All 32 lanes must take part.
DEVICE u32 shuffle_word(u32 x, int lane) { return __shfl_sync(~0u, x, lane); }
DEVICE u32 shuffle_xor_word(u32 x, int mask) { return __shfl_xor_sync(~0u, x, mask); }
// `threads` of the block, in whole warps, meet at a barrier numbered 1 to 15.
DEVICE void sync_at(int number, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

// The same for warps that wait at different places in the code.
DEVICE void sync_apart_at(int number, int threads) {
  asm volatile("barrier.sync %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

DEVICE u32 warp_max(u32 x) { return __reduce_max_sync(~0u, x); }
DEVICE u32 lanes_where(bool vote) { return __ballot_sync(~0u, vote); }

// *to = x in one instruction. NVRTC splits some plain assignments to global memory into words.
// The test of the address is settled when compiling.
template <int WORDS>
DEVICE void store_words(Words<WORDS>* to, const Words<WORDS>& x) {
  if ((WORDS != 2 && WORDS != 4) || !__isGlobal(to)) {
    *to = x;
  } else if constexpr (WORDS == 2) {
    asm volatile("st.global.v2.b32 [%0], {%1, %2};" ::"l"(__cvta_generic_to_global(to)),
                 "r"(x.word[0]), "r"(x.word[1])
                 : "memory");
  } else if constexpr (WORDS == 4) {
    asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(__cvta_generic_to_global(to)),
                 "r"(x.word[0]), "r"(x.word[1]), "r"(x.word[2]), "r"(x.word[3])
                 : "memory");
  }
}

DEVICE void prefetch_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Makes the compiler forget what it derived from a register, so that it unpacks 16-bit values
// again in each pass and does not keep them as floats in twice the registers.
DEVICE void forget(u32& word) { asm volatile("" : "+r"(word)); }

// The same keeps an address in global memory from being worked out later.
template <class T>
DEVICE void forget(T*& address) {
  asm volatile("" : "+l"(address));
  __builtin_assume(__isGlobal(address));
}

#if __CUDA_ARCH__ >= 900
// The two halves of a barrier over all threads of a cluster.
DEVICE void cluster_arrive() { asm volatile("barrier.cluster.arrive;" ::: "memory"); }
DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }
#else
DEVICE void cluster_arrive() {}
DEVICE void cluster_wait() { __syncthreads(); }
#endif
