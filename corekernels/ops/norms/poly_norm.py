"""PolyNorm."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from corekernels.ops.shared.host import Floats, f32, put, row_mean
from corekernels.ops.shared.row_totals import row_totals
from corekernels.ops.shared.rows import launch_rows
from corekernels.runtime import checks
from corekernels.runtime.backend import call
from corekernels.runtime.gradients import explicit
from corekernels.runtime.op import Arrays, Op, Outputs
from corekernels.runtime.plan import Plan
from corekernels.runtime.source import kernels
from corekernels.runtime.views import Array, Spec

_kernel = kernels(__file__, "poly_norm.cu")


def _powers(x: Floats) -> Floats:
    """x^3, x^2, x and 1, along a new axis before the last."""
    return np.stack([x * x * x, x * x, x, np.ones_like(x)], -2)


@dataclass(frozen=True)
class PolyNorm(Op):
    eps: float

    name = "poly_norm"
    inputs = differentiable = ("x", "weight", "bias")
    optional = ("bias",)
    results = ("y",)
    extras = ("rstd",)
    saves = ("x", "weight", "rstd")
    in_place = {"y": ("x",)}
    row_wise = ("x",)

    def check(self, t: Arrays) -> Outputs:
        checks.array("x", t.x, axes="..., hidden")
        checks.array("weight", t.weight, shape=(3,), why="for the powers 3, 2 and 1")
        checks.single("bias", t.bias)
        checks.number("eps", self.eps, least=0)
        return {"y": t.x, "rstd": Spec((*t.x.shape[:-1], 3), "float32")}

    def _common(self, t: Arrays, **parameters: Any) -> dict[str, Any]:
        return {
            "x": t.x,
            "parameters": {"weight": t.weight, "rstd": t.rstd and t.rstd.merged(), **parameters},
            "inverse_cols": 1 / max(t.x.shape[-1], 1),
        }

    def forward(self, p: Plan, t: Arrays) -> None:
        common = self._common(t, bias=t.bias and t.bias.merged())
        launch_rows(p, _kernel("poly_norm_forward"), t.x, held=4, y=t.y, eps=self.eps, **common)

    def backward(self, p: Plan, t: Arrays) -> None:
        partials = (t.dweight or t.dbias) and p.empty((4, math.prod(t.x.shape[:-1])), "float32")
        common = self._common(t, partials=partials)
        launch_rows(p, _kernel("poly_norm_backward"), t.x, held=8, dy=t.dy, dx=t.dx, **common)
        if partials:
            row_totals(p, partials[:3], t.dweight)
            row_totals(p, partials[3:], t.dbias)

    def forward_numpy(self, t: Arrays) -> None:
        powers = _powers(f32(t.x))[..., :3, :]
        rstd = 1 / np.sqrt(row_mean(powers * powers) + np.float32(self.eps))
        put(t.rstd, rstd[..., 0])
        put(t.y, (powers * rstd * f32(t.weight)[:, None]).sum(-2) + f32(t.bias).reshape(()))

    def backward_numpy(self, t: Arrays) -> None:
        powers, dy, rstd = _powers(f32(t.x)), f32(t.dy)[..., None, :], t.rstd[..., None]
        h, slope = powers[..., :3, :] * rstd, powers[..., 1:, :] * rstd
        factor = (f32(t.weight) * f32([3, 2, 1]))[:, None]
        put(t.dx, (factor * slope * (dy - h * row_mean(dy * h))).sum(-2))
        put(t.dweight, (dy * h).sum((*range(h.ndim - 2), -1), np.float64))
        put(t.dbias, dy.sum(dtype=np.float64))


def poly_norm(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    eps: float = 1e-6,
    out: Array | None = None,
) -> Array:
    """A weighted sum of the first three powers of each row, each at unit root mean square.

        y = weight[0] * n(x**3) + weight[1] * n(x**2) + weight[2] * n(x) + bias
        n(u) = u / sqrt(mean(u**2, axis=-1) + eps)

    The powers are formed in float32, where the sum of x**6 must stay finite.

    Args:
        x: Shape (..., hidden).
        weight: Shape (3,), highest power first.
        bias: One element, in any shape. None stands for 0.
        eps: Keeps a row of zeros finite.
        out: Where to write the result. It may be `x`.

    Returns:
        An array with the shape and dtype of `x`.

    Example:
        >>> poly_norm(np.float32([[-2, 2]]), np.float32([100, 10, 1]), eps=0)
        array([[-91., 111.]], dtype=float32)
    """
    return call(PolyNorm, (x, weight, bias), PolyNorm.options(eps=eps), out)[0]


poly_norm_forward, poly_norm_backward = explicit(PolyNorm, poly_norm)
