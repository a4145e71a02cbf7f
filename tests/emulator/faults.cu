// Reverses 64 floats through shared memory, with one fault planted on request.
#include "pack.cuh"

KERNEL(reverse) {
  float* slots = shared_memory<float>();
  const int i = threadIdx.x;
  if (A::MISALIGNED && i == 0) slots[0] = Pack<float, 4>::load(a.x.at(1))[0];
  slots[A::SHARED_OVERRUN ? i + 1 : i] = *a.x.at(i + A::SHIFT);
  if (!A::NO_BARRIER) __syncthreads();
  if (A::LONELY_SHUFFLE && i == 0) shuffle_word(0, 0);
  if (!A::UNWRITTEN || i > 0) *a.y.at(i) = slots[63 - i];
}
