// A product of whole matrices, stored as it is or onto an addend.
#include "product_fp8.cuh"

#if __CUDACC_VER_MAJOR__ == 12 && __CUDACC_VER_MINOR__ < 4
template <class A> using Plain = Dense<A>;  // with two widths, all products would run one at a time
#else
template <class A> using Plain = Halving<A>;
#endif

KERNEL(dense_product) { HopperProduct<Plain<A>, Storing<A>, A>::run(a); }
KERNEL(fp8_product) { HopperProduct<Scaled<A>, Storing<A>, A>::run(a); }
