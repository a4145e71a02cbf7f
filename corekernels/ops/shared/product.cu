// A product of whole matrices, stored as it is or onto an addend.
#include "product_dense.cuh"

KERNEL(dense_product) { HopperProduct<Dense<A>, Storing<A>, A>::run(a); }
