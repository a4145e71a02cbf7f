// Runs a grid on the host: one cluster at a time, one fiber for each CUDA thread.
//
// A warp runs until all its lanes wait for others, and a lane until it waits itself, so threads
// drift as far apart as the kernel's barriers let them.
#include <immintrin.h>
#include <setjmp.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <deque>
#include <numeric>
#include <random>
#include <utility>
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
struct Product { float* d; int columns; Kind kind; int transposed; bool add; unsigned long long a, b; float held[2][16]; int group; };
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
void* launcher_stack;
std::vector<int> warp_order, lane_order;
struct { unsigned warp, lane; bool warp_ran, any_ran; } turn;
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

// Null if no thread can go on.
Fiber* next_ready() {
  for (;;) {
    Fiber* const lanes = &fibers[32 * warp_order[turn.warp]];
    while (turn.lane < 32)
      if (Fiber& f = lanes[lane_order[turn.lane++]]; f.ready()) return turn.warp_ran = turn.any_ran = true, &f;
    turn.lane = 0;
    if (std::exchange(turn.warp_ran, false) || ++turn.warp < warp_order.size()) continue;
    turn.warp = 0;
    if (!std::exchange(turn.any_ran, false)) return nullptr;
  }
}

// Goes straight to the next fiber, which mostly waits in the same calls as this one. By way of a
// scheduler's stack, the processor would mispredict every return from them.
void pass_turn(void** from) {
  if (!(self = next_ready())) return switch_stack(from, launcher_stack);
  threadIdx.x = self->thread, blockIdx.x = self->block;
  if (from != &self->stack) switch_stack(from, self->stack);
}

void fiber_main() {
  entry(arguments);
  self->done = true;
  for (Scope scope : {BLOCK, CLUSTER_SCOPE}) --self->barrier[scope]->members, self->barrier[scope]->settle();
  pass_turn(&self->stack);
}

// 0: forward, 1: reversed, otherwise shuffled with that seed.
std::vector<int> ordered(int count, int order) {
  std::vector<int> items(count);
  std::iota(items.begin(), items.end(), 0);
  if (order == 1) std::reverse(items.begin(), items.end());
  if (order > 1) std::shuffle(items.begin(), items.end(), std::mt19937(order));
  return items;
}

void run_cluster(int first_block, int cluster, int threads) {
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
  turn = {};
  pass_turn(&launcher_stack);
  if (whole.members) emu_fail("deadlock: some threads never reach a barrier or shuffle");
}

using Floats = float __attribute__((vector_size(32), aligned(4)));

// Eight 16-bit values.
Floats widen(bool is_half, __m128i bits) {
  return is_half ? _mm256_cvtph_ps(bits) : __m256(_mm256_slli_epi32(_mm256_cvtepu16_epi32(bits), 16));
}

// Eight terms of a row of mma's operands: a word from each of the four lanes from `lane` on.
void gather_terms(float* to, bool is_half, const unsigned char* offers, int lane, int word) {
  const auto* quad = (const unsigned(*)[16])offers + lane;
  *(Floats*)to = widen(is_half, _mm_setr_epi32(quad[0][word], quad[1][word], quad[2][word], quad[3][word]));
}

extern "C" float emu_e4m3(unsigned char code) {
  const int exponent = code >> 3 & 15, fraction = code & 7;
  const float size = code % 128 == 127 ? __builtin_nanf("") : (exponent ? (8 + fraction) << (exponent - 1) : fraction) / 512.0f;
  return code & 128 ? -size : size;
}

const auto e4m3_values = [] {
  std::array<float, 256> values;
  for (int code = 0; code < 256; ++code) values[code] = emu_e4m3(code);
  return values;
}();

// Element (row, k) of the operand that a wgmma descriptor names, in the 128-byte swizzle.
const unsigned char* operand_at(Kind kind, unsigned long long descriptor, bool transposed, unsigned row, unsigned k) {
  const auto field = [&](int at) { return unsigned(descriptor >> at & 0x3fff) * 16; };
  const unsigned at = field(0) + (transposed ? row / 64 * field(16) + row % 64 * 2 + k / 8 * field(32) + k % 8 * 128
                                             : row / 8 * field(32) + row % 8 * 128 + k * (kind == E4M3 ? 1 : 2));
  return emu_shared(-1) + (at ^ (at >> 7 & 7) << 4);
}

// The swizzle keeps these together: eight terms of a row or, if transposed, a term of eight rows.
Floats eight_at(Kind kind, const unsigned char* at) {
  if (kind != E4M3) return widen(kind == HALF, _mm_loadu_si128((const __m128i*)at));
  Floats values;
  for (int i = 0; i < 8; ++i) values[i] = e4m3_values[at[i]];
  return values;
}

const Decoded& right_operand(const Product& p, int terms) {
  const std::pair now{(const Warp*)self->warp, self->warp->barrier.phase};
  if (decoded_for != now) decoded.clear(), decoded_for = now;
  const unsigned long long key = p.b ^ (unsigned long long)(p.columns * 8 + p.kind * 2 + p.transposed % 2) << 48;
  for (const Decoded& known : decoded)
    if (known.descriptor == key) return known;
  Decoded& made = decoded.emplace_back();
  made.descriptor = key;
  const bool transposed = p.transposed & 1;
  for (int j = 0; j < p.columns; j += transposed ? 8 : 1)
    for (int k = 0; k < terms; k += transposed ? 1 : 8) {
      const Floats eight = eight_at(p.kind, operand_at(p.kind, p.b, transposed, j, k));
      if (transposed) for (int i = 0; i < 8; ++i) made.values[i / 2][k][j / 8 * 2 + i % 2] = eight[i];
      else for (int i = 0; i < 8; ++i) made.values[j % 8 / 2][k + i][j / 8 * 2 + j % 2] = eight[i];
    }
  return made;
}

void multiply(const Product& p) {
  const int row = self->thread % 128 / 32 * 16 + self->thread % 32 / 4;
  const int terms = p.kind == E4M3 ? 32 : 16;
  float a[2][32];
  for (int r = 0; r < 2; ++r)
    if (!p.a) std::copy_n(p.held[r], 16, a[r]);
    else if (p.transposed & 2)
      for (int k = 0; k < terms; ++k) a[r][k] = eight_at(p.kind, operand_at(p.kind, p.a, true, row / 8 * 8 + 8 * r, k))[row % 8];
    else
      for (int k = 0; k < terms; k += 8) *(Floats*)&a[r][k] = eight_at(p.kind, operand_at(p.kind, p.a, false, row + 8 * r, k));
  const auto& right = right_operand(p, terms).values[self->thread % 4];
  const int count = p.columns / 4;
  for (int first = 0; first < count; first += 16) {
    // d has two columns of one row, then of the other. Sums beyond `count` are dropped.
    const int pairs = std::min(count - first, 16) / 2;
    float* const d = p.d + 2 * first;
    float sums[2][16] = {};
    for (int pair = 0; p.add && pair < pairs; ++pair)
      for (int r = 0; r < 2; ++r) memcpy(&sums[r][2 * pair], d + 4 * pair + 2 * r, 8);
    Floats* const stored = (Floats*)sums;
    Floats s[] = {stored[0], stored[1], stored[2], stored[3]};
    for (int k = 0; k < terms; ++k)
      for (int i = 0; i < 4; ++i) s[i] += a[i / 2][k] * *(const Floats*)&right[k][first + i % 2 * 8];
    for (int i = 0; i < 4; ++i) stored[i] = s[i];
    for (int pair = 0; pair < pairs; ++pair)
      for (int r = 0; r < 2; ++r) memcpy(d + 4 * pair + 2 * r, &sums[r][2 * pair], 8);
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
  pass_turn(&self->stack);
  self->waits_for = -1;
}

// Ends at a guard page, as nearly as 128-byte alignment allows.
unsigned char* emu_shared(int rank) {
  char* guard = shared_area + (rank < 0 ? self->rank : rank) * (SHARED + PAGE) + SHARED;
  return (unsigned char*)guard - (shared_bytes + 127) / 128 * 128;
}

const unsigned char* emu_exchange(const void* offer, int bytes) {
  auto& offers = self->warp->offers[self->warp->barrier.phase % 2];
  if (bytes == 4) memcpy(offers[self->thread % 32], offer, 4);  // a shuffle, without a call
  else memcpy(offers[self->thread % 32], offer, bytes);
  __syncwarp();
  return offers[0];
}

void emu_mma(bool is_half, float* d, const unsigned* a_then_b) {
  const unsigned char* offers = emu_exchange(a_then_b, 24);
  const int g = self->thread % 32 / 4, c = self->thread % 4 * 2;
  float a[2][16], b[2][16], sums[] = {d[0], d[1], d[2], d[3]};
  for (int i = 0; i < 2; ++i)
    for (int late = 0; late < 2; ++late) {
      gather_terms(a[i] + 8 * late, is_half, offers, 4 * g, i + 2 * late);
      gather_terms(b[i] + 8 * late, is_half, offers, 4 * (c + i), 4 + late);
    }
  for (int k = 0; k < 16; ++k)
    for (int i = 0; i < 4; ++i) sums[i] += a[i / 2][k] * b[i % 2][k];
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
  pass_turn(&self->stack);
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
    const unsigned char* offers = emu_exchange(registers, 16);
    for (int i = 0; i < 4; ++i) gather_terms(product.held[i % 2] + i / 2 * 8, kind == HALF, offers, self->thread % 32 / 4 * 4, i);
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
  if (threads < 32 || threads % 32 || threads > MAX_THREADS || cluster > MAX_CLUSTER || grid % cluster) return "invalid launch";
  entry = kernel, arguments = packed, shared_bytes = shared, gridDim.x = grid, failure = nullptr;
  warp_order = ordered(cluster * threads / 32, order), lane_order = ordered(32, order);
  for (int rank = 0; rank < cluster; ++rank) mprotect(shared_area + rank * (SHARED + PAGE) + SHARED, PAGE, PROT_NONE);

  struct sigaction ours = {}, old_segv, old_ill;
  ours.sa_handler = [](int signal) { emu_fail(signal == SIGILL ? "misaligned access" : "access out of bounds"); };
  sigaction(SIGSEGV, &ours, &old_segv), sigaction(SIGILL, &ours, &old_ill);
  const unsigned old_mode = _mm_getcsr();
  _mm_setcsr(old_mode | 0x8040);  // flush subnormals, as CuPy's -ftz=true does
  if (!sigsetjmp(failed, 1))
    for (int index : ordered(grid / cluster, order)) run_cluster(index * cluster, cluster, threads);
  _mm_setcsr(old_mode);
  sigaction(SIGSEGV, &old_segv, nullptr), sigaction(SIGILL, &old_ill, nullptr);
  return failure;
}
}
