"""The last step of a reduced loss."""

from __future__ import annotations

from corekernels.runtime.plan import Plan
from corekernels.runtime.source import kernels
from corekernels.runtime.views import View

_kernel = kernels(__file__, "total.cu")


def total(p: Plan, x: View, out: View, divisor: View | None = None) -> None:
    """Sum the float32 array `x` into the single value `out`."""
    p.launch(_kernel("total"), 1, 1024, shared=2048, x=x.reshape(x.size), out=out, divisor=divisor)
