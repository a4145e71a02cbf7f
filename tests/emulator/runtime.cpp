// Runs a grid on the host: one cluster at a time, one fiber for each CUDA thread.
//
// A warp runs until all its lanes wait for others, and a lane until it waits itself, so threads
// drift as far apart as the kernel's barriers let them.
#include <setjmp.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <xmmintrin.h>

#include <algorithm>
#include <deque>
#include <numeric>
#include <random>
#include <vector>

#include "device.h"

// Saves the callee-saved registers and changes stacks; ucontext would make a system call.
extern "C" void switch_stack(void** from, void* to);
asm("switch_stack: push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15;"
    "mov %rsp, (%rdi); mov %rsi, %rsp;"
    "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret");

namespace {
constexpr size_t STACK = 256 << 10, SHARED = 256 << 10, PAGE = 4096;
constexpr int MAX_THREADS = 1024, MAX_CLUSTER = 16;

struct Barrier {
  int members, arrived = 0;
  unsigned phase = 0;
  void settle() { if (arrived && arrived >= members) arrived = 0, ++phase; }
};
struct Copy { void* to; const void* from; int bytes, size, group; };
enum Kind { BFLOAT16, HALF, E4M3 };
struct Product { float* d; int columns; Kind kind; int transposed; bool add; unsigned long long a, b; unsigned held[2][8]; int group; };
struct Warp { Barrier barrier{32}; unsigned char offers[2][32][64]; };
struct Fiber {
  void* stack;
  unsigned thread, block, rank, phase[3];
  Barrier* barrier[3];
  Warp* warp;
  int waits_for = -1, groups = 0;
  bool done = false;
  std::vector<Copy> copies;
  std::vector<Product> products;
  int product_groups = 0;
  const unsigned char* watched = nullptr;  // it waits until this byte changes
  unsigned char seen;
  bool ready() const {
    if (watched) return *watched != seen;
    return !done && (waits_for < 0 || barrier[waits_for]->phase != phase[waits_for]);
  }
};

char* reserve(size_t bytes) {
  return (char*)mmap(0, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}
char* const stacks = reserve(STACK * MAX_THREADS * MAX_CLUSTER);
char* const shared_area = reserve((SHARED + PAGE) * MAX_CLUSTER);
std::vector<Fiber> fibers;
std::vector<Warp> warps;
std::vector<Barrier> blocks, numbered;
Fiber* self;
void* scheduler;
void (*entry)(const void*);
const void* arguments;
size_t shared_bytes;
sigjmp_buf failed;
const char* failure;
// The right operands that the lanes of one warp share, for the span between two of its barriers.
// They are laid out by a lane's place in its quad, then by term, then by that lane's columns.
struct Decoded {
  unsigned long long descriptor;
  float values[4][32][64];
  Decoded() {}
};
std::deque<Decoded> decoded;
std::pair<const Warp*, unsigned> decoded_for;

void fiber_main() {
  entry(arguments);
  self->done = true;
  for (Scope scope : {BLOCK, CLUSTER_SCOPE}) --self->barrier[scope]->members, self->barrier[scope]->settle();
  switch_stack(&self->stack, scheduler);
}

// 0: forward, 1: reversed, otherwise shuffled with that seed.
std::vector<int> ordered(int count, int order) {
  std::vector<int> items(count);
  std::iota(items.begin(), items.end(), 0);
  if (order == 1) std::reverse(items.begin(), items.end());
  if (order > 1) std::shuffle(items.begin(), items.end(), std::mt19937(order));
  return items;
}

void run_cluster(int first_block, int cluster, int threads, int order) {
  Barrier whole{cluster * threads};
  blocks.assign(cluster, {threads}), warps.assign(cluster * threads / 32, {}), fibers.assign(cluster * threads, {});
  numbered.assign(16 * cluster, {}), decoded_for = {};
  for (int rank = 0; rank < cluster; ++rank) memset(emu_shared(rank), 0xff, shared_bytes);
  for (size_t i = 0; i < fibers.size(); ++i) {
    Fiber& f = fibers[i];
    void** top = (void**)(stacks + (i + 1) * STACK - i % 61 * 64);
    top[-2] = (void*)fiber_main, f.stack = top - 8;
    f.thread = i % threads, f.rank = i / threads, f.block = first_block + f.rank, f.warp = &warps[i / 32];
    f.barrier[WARP] = &f.warp->barrier, f.barrier[BLOCK] = &blocks[f.rank], f.barrier[CLUSTER_SCOPE] = &whole;
  }
  const auto warp_order = ordered(warps.size(), order), lane_order = ordered(32, order);
  while (whole.members) {
    bool progress = false;
    for (int warp : warp_order)
      for (bool ran = true; ran;) {
        ran = false;
        for (int lane : lane_order) {
          if (!(self = &fibers[32 * warp + lane])->ready()) continue;
          threadIdx.x = self->thread, blockIdx.x = self->block, ran = progress = true;
          switch_stack(&scheduler, self->stack);
        }
      }
    if (!progress) emu_fail("deadlock: some threads never reach a barrier or shuffle");
  }
}

float widen(bool is_half, unsigned word, int which) {
  const unsigned short bits = word >> 16 * which;
  return is_half ? float(__builtin_bit_cast(_Float16, bits)) : __uint_as_float(unsigned(bits) << 16);
}

extern "C" float emu_e4m3(unsigned char code) {
  const int exponent = code >> 3 & 15, fraction = code & 7;
  const float size = code % 128 == 127 ? __builtin_nanf("") : (exponent ? (8 + fraction) << (exponent - 1) : fraction) / 512.0f;
  return code & 128 ? -size : size;
}

// Element (row, k) of the operand that a wgmma descriptor names, in the 128-byte swizzle.
float operand_at(Kind kind, unsigned long long descriptor, bool transposed, int row, int k) {
  const auto field = [&](int at) { return unsigned(descriptor >> at & 0x3fff) * 16; };
  unsigned at = field(0) + (transposed ? row / 64 * field(16) + row % 64 * 2 + k / 8 * field(32) + k % 8 * 128
                                       : row / 8 * field(32) + row % 8 * 128 + k * (kind == E4M3 ? 1 : 2));
  at ^= (at >> 7 & 7) << 4;
  if (kind == E4M3) return emu_e4m3(emu_shared(-1)[at]);
  return widen(kind == HALF, *(const unsigned short*)(emu_shared(-1) + at), 0);
}

const Decoded& right_operand(const Product& p, int terms) {
  const std::pair now{(const Warp*)self->warp, self->warp->barrier.phase};
  if (decoded_for != now) decoded.clear(), decoded_for = now;
  const unsigned long long key = p.b ^ (unsigned long long)(p.columns * 8 + p.kind * 2 + p.transposed % 2) << 48;
  for (const Decoded& known : decoded)
    if (known.descriptor == key) return known;
  Decoded& made = decoded.emplace_back();
  made.descriptor = key;
  for (int j = 0; j < p.columns; ++j)
    for (int k = 0; k < terms; ++k) made.values[j % 8 / 2][k][j / 8 * 2 + j % 2] = operand_at(p.kind, p.b, p.transposed & 1, j, k);
  return made;
}

void multiply(const Product& p) {
  const int row = self->thread % 128 / 32 * 16 + self->thread % 32 / 4;
  const int terms = p.kind == E4M3 ? 32 : 16;
  float a[2][32];
  for (int r = 0; r < 2; ++r)
    for (int k = 0; k < terms; ++k)
      a[r][k] = p.a ? operand_at(p.kind, p.a, p.transposed & 2, row + 8 * r, k) : widen(p.kind == HALF, p.held[r][k / 2], k % 2);
  const auto& right = right_operand(p, terms).values[self->thread % 4];
  const int count = p.columns / 4;
  float sums[2][64];
  for (int r = 0; r < 2; ++r) {
    for (int j = 0; j < count; ++j) sums[r][j] = p.add ? p.d[j / 2 * 4 + j % 2 + 2 * r] : 0;
    for (int k = 0; k < terms; ++k)
      for (int j = 0; j < count; ++j) sums[r][j] += a[r][k] * right[k][j];
    for (int j = 0; j < count; ++j) p.d[j / 2 * 4 + j % 2 + 2 * r] = sums[r][j];
  }
}
}  // namespace

extern "C" {
Index threadIdx, blockIdx, gridDim;

void emu_fail(const char* why) { failure = why, siglongjmp(failed, 1); }

void emu_arrive(Scope scope) {
  Barrier& barrier = *self->barrier[scope];
  self->phase[scope] = barrier.phase, ++barrier.arrived, barrier.settle();
}

void emu_wait(Scope scope) {
  self->waits_for = scope;
  switch_stack(&self->stack, scheduler);
  self->waits_for = -1;
}

// Ends at a guard page, as nearly as 128-byte alignment allows.
unsigned char* emu_shared(int rank) {
  char* guard = shared_area + (rank < 0 ? self->rank : rank) * (SHARED + PAGE) + SHARED;
  return (unsigned char*)guard - (shared_bytes + 127) / 128 * 128;
}

const unsigned char* emu_exchange(const void* offer, int bytes) {
  auto& offers = self->warp->offers[self->warp->barrier.phase % 2];
  memcpy(offers[self->thread % 32], offer, bytes);
  __syncwarp();
  return offers[0];
}

void emu_mma(bool is_half, float* d, const unsigned* a_then_b) {
  const auto* offers = (const unsigned(*)[16])emu_exchange(a_then_b, 24);
  const int g = self->thread % 32 / 4, c = self->thread % 4 * 2;
  float sums[] = {d[0], d[1], d[2], d[3]};
#pragma GCC unroll 16
  for (int k = 0; k < 16; ++k)
    for (int i = 0; i < 4; ++i)
      sums[i] += widen(is_half, offers[4 * g + k % 8 / 2][i / 2 + k / 8 * 2], k % 2) *
                 widen(is_half, offers[4 * (c + i % 2) + k % 8 / 2][4 + k / 8], k % 2);
  std::copy_n(sums, 4, d);
}

// The destination is poisoned at once and filled only when its group is waited for.
void emu_copy(void* to, const void* from, int bytes, int size) {
  if (((size_t)to | (size_t)from) % size) emu_fail("misaligned access");
  memset(to, 0xff, size);
  self->copies.push_back({to, from, bytes, size, self->groups});
}

void emu_commit_copies() { ++self->groups; }

void emu_wait_copies(int pending) {
  std::erase_if(self->copies, [&](const Copy& copy) {
    if (copy.group >= self->groups - pending) return false;
    memset(copy.to, 0, copy.size), memcpy(copy.to, copy.from, copy.bytes);
    return true;
  });
}

void emu_wait_while(const unsigned char* byte, unsigned char value) {
  self->watched = byte, self->seen = value;
  switch_stack(&self->stack, scheduler);
  self->watched = nullptr;
}

void emu_numbered_barrier(int number, int threads, bool wait) {
  Barrier& barrier = numbered[16 * self->rank + number];
  const unsigned char phase = barrier.phase;
  barrier.members = threads, ++barrier.arrived, barrier.settle();
  if (wait) emu_wait_while((const unsigned char*)&barrier.phase, phase);
}

// The left operand is the descriptor `a`, or else the warp's `registers`. Shared memory is read,
// and d written, only when the product's group is waited for. `transposed`: 1 for b, 2 for a.
void emu_product(float* d, int columns, int kind, int transposed, bool add, unsigned long long a,
                 const unsigned* registers, unsigned long long b) {
  Product product{d, columns, Kind(kind), transposed, add, a, b, {}, self->product_groups};
  if (registers) {
    const auto* offers = (const unsigned(*)[16])emu_exchange(registers, 16);
    for (int i = 0; i < 16; ++i) product.held[i / 8][i % 8] = offers[self->thread % 32 / 4 * 4 + i % 4][i / 8 + i % 8 / 4 * 2];
  }
  self->products.push_back(product);
}

void emu_commit_products() { ++self->product_groups; }

void emu_wait_products(int pending) {
  std::erase_if(self->products, [&](const Product& product) {
    return product.group < self->product_groups - pending && (multiply(product), true);
  });
  __syncwarp();
}

// Returns null, or what went wrong.
const char* emu_launch(void (*kernel)(const void*), const void* packed, int grid, int threads,
                       int shared, int cluster, int order) {
  if (threads % 32 || threads > MAX_THREADS || cluster > MAX_CLUSTER || grid % cluster) return "invalid launch";
  entry = kernel, arguments = packed, shared_bytes = shared, gridDim.x = grid, failure = nullptr;
  for (int rank = 0; rank < cluster; ++rank) mprotect(shared_area + rank * (SHARED + PAGE) + SHARED, PAGE, PROT_NONE);

  struct sigaction ours = {}, old_segv, old_ill;
  ours.sa_handler = [](int signal) { emu_fail(signal == SIGILL ? "misaligned access" : "access out of bounds"); };
  sigaction(SIGSEGV, &ours, &old_segv), sigaction(SIGILL, &ours, &old_ill);
  const unsigned old_mode = _mm_getcsr();
  _mm_setcsr(old_mode | 0x8040);  // flush subnormals, as CuPy's -ftz=true does
  if (!sigsetjmp(failed, 1))
    for (int index : ordered(grid / cluster, order)) run_cluster(index * cluster, cluster, threads, order);
  _mm_setcsr(old_mode);
  sigaction(SIGSEGV, &old_segv, nullptr), sigaction(SIGILL, &old_ill, nullptr);
  return failure;
}
}
