"""Sums a few long rows of partial sums."""

from __future__ import annotations

from corekernels.runtime.plan import Plan
from corekernels.runtime.source import kernels
from corekernels.runtime.views import View, ceil_div

_kernel = kernels(__file__, "row_totals.cu")
_THREADS = 1024
_SPAN = 8 * _THREADS


def spans(count: int) -> tuple[int, int]:
    """Blocks that share a sum of `count` values, and the values of each.

    A second launch costs about as much as four spans do in one block.
    """
    return (1, count) if count <= 4 * _SPAN else (ceil_div(count, _SPAN), _SPAN)


def row_totals(p: Plan, x: View, out: View | None, divisor: View | None = None) -> None:
    """Sum each row of the float32 matrix `x` into an element of `out`, if that is wanted."""
    if out is None:
        return
    rows, (parts, span) = x.shape[0], spans(x.shape[1])
    partials = p.empty((rows, parts), "float32") if parts > 1 else None
    p.launch(
        _kernel("row_totals"),
        rows * parts,
        _THREADS,
        shared=2 * _THREADS,
        x=x.read_only(),
        out=(partials or out).merged(),
        divisor=None if partials else divisor,
        parts=parts,
        span=span,
    )
    if partials:
        row_totals(p, partials, out, divisor)


def total(p: Plan, x: View, out: View, divisor: View | None = None) -> None:
    """Sum the float32 array `x` into the single value `out`."""
    row_totals(p, x.reshape(1, x.size), out, divisor)
