// A product of whole matrices, stored as it is or onto an addend.
#include "product_dense.cuh"

KERNEL(dense_product) { multiply_and_store<Dense<A>>(a); }
