"""Our product with an empty epilogue, for the benchmark and the tests of the product itself."""

from __future__ import annotations

from dataclasses import dataclass

from corekernels.ops.shared.host import f32, put
from corekernels.ops.shared.product import store_product
from corekernels.runtime.gradients import run_stage
from corekernels.runtime.op import Arrays, Op, Outputs
from corekernels.runtime.plan import Plan
from corekernels.runtime.views import Array, Spec


@dataclass(frozen=True)
class BareProduct(Op):
    name = "_bare_product"
    inputs = ("left", "right")
    results = ("y",)

    def check(self, t: Arrays) -> Outputs:
        return {"y": Spec((t.left.shape[0], t.right.shape[1]), t.left.dtype)}

    def forward(self, p: Plan, t: Arrays) -> None:
        store_product(p, [t.left], [t.right], t.y)

    def forward_numpy(self, t: Arrays) -> None:
        put(t.y, f32(t.left) @ f32(t.right))


def bare_product(left: Array, right: Array) -> Array:
    """left @ right on Hopper, for 16-bit matrices whose rows or columns are aligned."""
    return run_stage(BareProduct.forward_stage, (left, right), ())[0]
