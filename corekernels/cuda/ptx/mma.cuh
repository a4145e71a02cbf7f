// Tensor cores and asynchronous copies, as Ampere and every later card have them.
//
// With g = lane / 4 and c = 2 * (lane % 4), a warp holds its matrices so, two columns to a word:
//   A (16 x 16)  a[0]: (g, c)  a[1]: (g + 8, c)  a[2]: (g, c + 8)  a[3]: (g + 8, c + 8)
//   B (16 x 8)   b0: rows c and c + 1 of column g;  b1: rows c + 8 and c + 9
//   D (16 x 8)   d[0], d[1]: (g, c), (g, c + 1);  d[2], d[3]: the same of row g + 8
#include "ptx/basic.cuh"

DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// D += A B
#define CK_MMA(Type, name)                                                                    \
  DEVICE void mma(Type, float (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) {                   \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." name "." name ".f32 "                        \
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                     \
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                      \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));                      \
  }
CK_MMA(bf16, "bf16")
CK_MMA(half, "f16")

// Four 8 x 8 matrices of 16-bit values from shared memory. Lane 8 m + i points to row i of
// matrix m, and r[m] gets (g, c) and (g, c + 1) of that matrix, or of its transpose.
DEVICE void load_matrices(u32 (&r)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(shared_address(row))
               : "memory");
}

DEVICE void load_matrices_transposed(u32 (&r)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(shared_address(row))
               : "memory");
}

// The same word of the transpose of an 8 x 8 matrix, of which each lane has (g, c) and (g, c + 1).
DEVICE u32 transposed(u32 pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// Starts to fill 16 aligned bytes of shared memory: `bytes` from global memory, then zeros.
DEVICE void copy_async(void* to, const void* from, int bytes = 16) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
               "l"(from), "r"(bytes)
               : "memory");
}

// Starts to fill SIZE aligned bytes, 4 or 8: from global memory if `wanted`, else with zeros.
template <int SIZE>
DEVICE void copy_few_async(void* to, const void* from, bool wanted = true) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(shared_address(to)), "l"(from),
               "n"(SIZE), "r"(wanted ? SIZE : 0)
               : "memory");
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until all but the last PENDING of this thread's committed groups have arrived.
template <int PENDING>
DEVICE void wait_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}
