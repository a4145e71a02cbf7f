"""Sums a few long rows of partial sums."""

from __future__ import annotations

from corekernels.runtime.plan import Plan
from corekernels.runtime.source import kernels
from corekernels.runtime.views import View

_kernel = kernels(__file__, "row_totals.cu")
_THREADS = 1024


def row_totals(p: Plan, x: View, out: View | None) -> None:
    """Sum each row of the float32 matrix `x` into an element of `out`, if that is wanted."""
    if out is not None:
        x, out = x.read_only(), out.merged()
        p.launch(_kernel("row_totals"), x.shape[0], _THREADS, shared=2 * _THREADS, x=x, out=out)
