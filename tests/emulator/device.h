// What NVRTC gives a kernel without being asked, for g++.
// It includes nothing: <math.h> alone would take twice as long to compile as a typical kernel.
extern "C" {
#define UNARY(name) float name(float) noexcept
#define BINARY(name) float name(float, float) noexcept
double sqrt(double) noexcept;
UNARY(ceilf); UNARY(cosf); UNARY(erff); UNARY(exp2f); UNARY(expf); UNARY(expm1f); UNARY(fabsf);
UNARY(floorf); UNARY(log1pf); UNARY(log2f); UNARY(logf); UNARY(rintf); UNARY(sinf); UNARY(sqrtf);
UNARY(tanhf); UNARY(truncf); BINARY(copysignf); BINARY(fmaxf); BINARY(fminf); BINARY(powf);
#undef UNARY
#undef BINARY
float fmaf(float, float, float) noexcept;
float frexpf(float, int*) noexcept;
float ldexpf(float, int) noexcept;
void* memcpy(void*, const void*, __SIZE_TYPE__) noexcept;
}

#define __device__
#define __forceinline__ inline

struct Index { unsigned x; };

extern "C" {
extern Index threadIdx, blockIdx, gridDim;
enum Scope { WARP, BLOCK, CLUSTER_SCOPE };
void emu_arrive(Scope scope);
void emu_wait(Scope scope);
[[noreturn]] void emu_fail(const char* why);
unsigned char* emu_shared(int rank);  // of that block of the cluster, or of our own for -1
// Every lane offers up to 64 bytes and gets all 32 offers, 64 bytes apart.
const unsigned char* emu_exchange(const void* offer, int bytes);
void emu_mma(bool is_half, float* d, const unsigned* a_then_b);
void emu_copy(void* to, const void* from, int bytes, int size);
void emu_commit_copies();
void emu_wait_copies(int pending);
}

inline void __syncthreads() { emu_arrive(BLOCK), emu_wait(BLOCK); }
inline void __syncwarp() { emu_arrive(WARP), emu_wait(WARP); }
inline void __threadfence() {}
// Macros, since kernels are built without inlining and these are in every inner loop.
#define __uint_as_float(...) __builtin_bit_cast(float, static_cast<unsigned>(__VA_ARGS__))
#define __float_as_uint(...) __builtin_bit_cast(unsigned, static_cast<float>(__VA_ARGS__))
inline bool isfinite(float x) { return __builtin_isfinite(x); }
inline bool isinf(float x) { return __builtin_isinf(x); }
inline bool isnan(float x) { return __builtin_isnan(x); }
inline float rsqrtf(float x) { return 1.0f / sqrtf(x); }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return ((unsigned long long)high << 32 | low) >> (shift & 31);
}
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned which) {
  unsigned picked = 0;
  for (int i = 0; i < 4; ++i) picked |= ((low | (unsigned long long)high << 32) >> 8 * (which >> 4 * i & 7) & 255) << 8 * i;
  return picked;
}
// Threads take turns, so a plain update is atomic.
template <class T> T atomicAdd(T* at, T x) { const T old = *at; *at = old + x; return old; }
template <class T> T atomicMax(T* at, T x) { const T old = *at; *at = old < x ? x : old; return old; }
template <class T> T atomicExch(T* at, T x) { const T old = *at; *at = x; return old; }

template <class T>
T lane_offer(const unsigned char* offers, int lane) {
  T value;
  memcpy(&value, offers + 64 * (lane & 31), sizeof(T));
  return value;
}
