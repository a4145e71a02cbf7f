"""Dynamic tanh (DyT)."""

from __future__ import annotations

import numpy as np

from corekernels.ops.shared.host import column_sum, f32, put
from corekernels.ops.shared.row_totals import row_totals
from corekernels.ops.shared.rows import launch_rows
from corekernels.runtime import checks
from corekernels.runtime.backend import call
from corekernels.runtime.gradients import explicit
from corekernels.runtime.op import Arrays, Op, Outputs
from corekernels.runtime.plan import Plan
from corekernels.runtime.source import kernels
from corekernels.runtime.views import Array

_kernel = kernels(__file__, "dyt.cu")


class DynamicTanh(Op):
    name = "dyt"
    inputs = differentiable = ("x", "alpha", "gamma", "beta")
    optional = ("beta",)
    results = ("y",)
    saves = ("x", "alpha", "gamma")
    in_place = {"y": ("x",)}
    row_wise = ("x",)

    def check(self, t: Arrays) -> Outputs:
        checks.array("x", t.x, axes="..., hidden")
        checks.single("alpha", t.alpha)
        checks.per_column("gamma", t.gamma, t.x)
        checks.per_column("beta", t.beta, t.x)
        return {"y": t.x}

    def forward(self, p: Plan, t: Arrays) -> None:
        launch_rows(
            p,
            _kernel("dyt_forward"),
            t.x,
            mode="split",
            parameters={"gamma": t.gamma, "beta": t.beta},
            alpha=t.alpha.merged(),
            x=t.x,
            y=t.y,
        )

    def backward(self, p: Plan, t: Arrays) -> None:
        by_column = t.dalpha and p.empty((1, t.x.shape[-1]), "float32")
        launch_rows(
            p,
            _kernel("dyt_backward"),
            t.x,
            mode="split",
            parameters={"gamma": t.gamma},
            totals={"dalpha": by_column, "dgamma": t.dgamma, "dbeta": t.dbeta},
            alpha=t.alpha.merged(),
            x=t.x,
            dy=t.dy,
            dx=t.dx,
        )
        if by_column:
            row_totals(p, by_column, t.dalpha)

    def forward_numpy(self, t: Arrays) -> None:
        put(t.y, np.tanh(f32(t.alpha).reshape(()) * f32(t.x)) * f32(t.gamma) + f32(t.beta))

    def backward_numpy(self, t: Arrays) -> None:
        x, dy, alpha = f32(t.x), f32(t.dy), f32(t.alpha).reshape(())
        m = dy * f32(t.gamma) / np.cosh(alpha * x) ** 2
        put(t.dx, m * alpha)
        put(t.dalpha, (m * x).sum(dtype=np.float64))
        put(t.dgamma, column_sum(dy * np.tanh(alpha * x)))
        put(t.dbeta, column_sum(dy))


def dyt(
    x: Array, alpha: Array, gamma: Array, beta: Array | None = None, *, out: Array | None = None
) -> Array:
    """Dynamic tanh, an elementwise stand-in for a norm.

        y = gamma * tanh(alpha * x) + beta

    Args:
        x: Shape (..., hidden).
        alpha: One element, in any shape.
        gamma, beta: Shape (hidden,), each of any floating dtype. A `beta` of None stands for 0.
        out: Where to write the result. It may be `x`.

    Returns:
        An array with the shape and dtype of `x`.

    Example:
        >>> dyt(np.float32([[0, 100]]), np.float32([0.5]), np.float32([2, 3]))
        array([[0., 3.]], dtype=float32)
    """
    return call(DynamicTanh, (x, alpha, gamma, beta), (), out)[0]


dyt_forward, dyt_backward = explicit(DynamicTanh, dyt)
