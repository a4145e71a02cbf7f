"""A residual add, for plans, chains and our own models."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from corekernels.runtime.backend import call
from corekernels.runtime.gradients import explicit
from corekernels.runtime.op import Arrays, Op, Outputs
from corekernels.runtime.plan import Plan
from corekernels.runtime.source import kernels
from corekernels.runtime.views import Array, View

from .host import f32, put, rounded
from .rows import launch_elements

_kernel = kernels(__file__, "add.cu")


def add(p: Plan, x: View | None, branch: View, y: View, scale: float = 1.0) -> None:
    """y = x + scale * branch. It may be either of them."""
    x, branch = x and x.read_only(), branch.read_only()
    launch_elements(p, _kernel("add"), y, x=x, branch=branch, y=y, scale=scale)


@dataclass(frozen=True)
class Add(Op):
    """`x` has the result's dtype."""

    scale: float = 1.0

    name = "_add"
    in_place = {"y": ("x",)}
    inputs = differentiable = ("x", "branch")
    results = ("y",)
    addend = "x"

    def check(self, t: Arrays) -> Outputs:
        return {"y": t.x}

    def forward(self, p: Plan, t: Arrays) -> None:
        add(p, t.x, t.branch, t.y, self.scale)

    def backward(self, p: Plan, t: Arrays) -> None:
        if t.dx:
            add(p, None, t.dy, t.dx)
        if t.dbranch:
            add(p, None, t.dy, t.dbranch, self.scale)

    def forward_numpy(self, t: Arrays) -> None:
        put(t.y, f32(t.x) + rounded(f32(t.branch) * np.float32(self.scale), t.branch.dtype))

    def backward_numpy(self, t: Arrays) -> None:
        put(t.dx, t.dy)
        put(t.dbranch, f32(t.dy) * np.float32(self.scale))


def _add(x: Array, branch: Array, *, scale: float = 1.0, out: Array | None = None) -> Array:
    return call(Add, (x, branch), Add.options(scale=scale), out)[0]


_add_forward, _add_backward = explicit(Add, _add)
