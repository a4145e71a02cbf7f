"""The squared norm of a list of gradients, for clipping."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from corekernels.runtime import checks
from corekernels.runtime.lists import call_with_lists
from corekernels.runtime.op import Arrays, Op, Outputs
from corekernels.runtime.plan import Plan
from corekernels.runtime.source import kernels
from corekernels.runtime.views import VECTOR_BYTES, Array, Spec, View

from . import host
from .lists import Item, flattened, launches

_kernel = kernels(__file__, "gradient_norm.cu")

_THREADS, _PACKS, _TOTAL_THREADS = 256, 8, 1024


def sum_squares(p: Plan, grads: Sequence[View], scale: View | None, total: View) -> None:
    """total = the sum of (g / scale)^2 over every element of the list."""
    items, tiles = [], 0
    for grad in grads:
        if grad.size:
            vec, views = VECTOR_BYTES // grad.itemsize, flattened({"grads": grad}, reorder=True)
            items.append(Item(views, {"first_sums": tiles}, {"VEC": vec}, _THREADS * _PACKS * vec))
            tiles += items[-1].blocks
    sums = p.empty((max(tiles, 1),), "float32")
    for blocks, lists in launches(items):
        p.launch(
            _kernel("tile_squares"),
            blocks,
            _THREADS,
            shared=2 * _THREADS,
            PACKS=_PACKS,
            scale=scale,
            sums=sums,
            **lists,
        )
    p.launch(
        _kernel("total_squares"),
        1,
        _TOTAL_THREADS,
        shared=2 * _TOTAL_THREADS,
        sums=sums.read_only(),
        tiles=tiles,
        total=total,
    )


@dataclass(frozen=True)
class SquaredNorm(Op):
    """For gradients on several devices or ranks, whose sums must meet before any is clipped."""

    name = "_squared_norm"
    inputs = ("grads", "grad_scale")
    lists = ("grads",)
    optional = ("grad_scale",)
    results = ("squares",)

    def check(self, t: Arrays) -> Outputs:
        for at, grad in enumerate(t.grads):
            checks.array(f"grads[{at}]", grad)
        checks.single("grad_scale", t.grad_scale)
        return {"squares": Spec((), "float32")}

    def forward(self, p: Plan, t: Arrays) -> None:
        sum_squares(p, t.grads, t.grad_scale, t.squares)

    def forward_numpy(self, t: Arrays) -> None:
        t.squares[...] = host.sum_squares(t.grads, t.grad_scale)


def _squared_norm(grads: Sequence[Array], grad_scale: Array = None) -> Array:
    return call_with_lists(SquaredNorm, (grads, grad_scale), ())[0]
