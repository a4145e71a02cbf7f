// A product of whole matrices, stored as it is or onto an addend.
#include "product_fp8.cuh"

KERNEL(dense_product) { HopperProduct<Either<A::TALL, Dense<A>, Halving<A>>, Storing<A>, A>::run(a); }
KERNEL(fp8_product) { HopperProduct<Scaled<A>, Storing<A>, A>::run(a); }
