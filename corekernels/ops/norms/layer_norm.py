"""LayerNorm."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from corekernels.ops.shared.host import column_sum, f32, put
from corekernels.ops.shared.rows import Layout, launch_rows
from corekernels.runtime import checks
from corekernels.runtime.backend import call
from corekernels.runtime.gradients import explicit
from corekernels.runtime.op import Arrays, Outputs
from corekernels.runtime.plan import Plan
from corekernels.runtime.source import kernels
from corekernels.runtime.views import Array, Spec

from .standardize import Standardizing, standardized, standardized_backward

_kernel = kernels(__file__, "layer_norm.cu")


@dataclass(frozen=True)
class LayerNorm(Standardizing):
    eps: float

    name = "layer_norm"

    def check(self, t: Arrays) -> Outputs:
        checks.array("x", t.x, axes="..., hidden")
        checks.per_column("weight", t.weight, t.x)
        checks.per_column("bias", t.bias, t.x)
        checks.number("eps", self.eps, least=0)
        per_row = Spec(t.x.shape[:-1], "float32")
        return {"y": t.x, "mean": per_row, "rstd": per_row}

    def _common(self, t: Arrays) -> dict[str, Any]:
        return {
            "x": t.x,
            "mean": t.mean and t.mean.merged(),
            "rstd": t.rstd and t.rstd.merged(),
            "inverse_cols": 1 / max(t.x.shape[-1], 1),
        }

    def forward(self, p: Plan, t: Arrays) -> None:
        kernel, parameters = _kernel("layer_norm_forward"), {"weight": t.weight, "bias": t.bias}
        common = self._common(t)
        if 4096 < t.x.shape[-1] * t.x.itemsize <= 8192 and t.x.shape[-1] % 8 == 0:
            common["layout"] = Layout(128, 128, 4, occupancy=8, lazy=True)
        launch_rows(p, kernel, t.x, parameters=parameters, y=t.y, eps=self.eps, **common)

    def backward(self, p: Plan, t: Arrays) -> None:
        launch_rows(
            p,
            _kernel("layer_norm_backward"),
            t.x,
            parameters={"weight": t.weight},
            totals={"dweight": t.dweight, "dbias": t.dbias},
            dy=t.dy,
            dx=t.dx,
            **self._common(t),
        )

    def forward_numpy(self, t: Arrays) -> None:
        put(t.y, standardized(t, f32(t.x), self.eps) * f32(t.weight, 1) + f32(t.bias))

    def backward_numpy(self, t: Arrays) -> None:
        dy = f32(t.dy)
        h, dx = standardized_backward(t, f32(t.x), dy * f32(t.weight, 1))
        put(t.dx, dx)
        put(t.dweight, column_sum(dy * h))
        put(t.dbias, column_sum(dy))


def layer_norm(
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    eps: float = 1e-5,
    out: Array | None = None,
) -> Array:
    """Bring each row of `x` to zero mean and unit variance, then scale and shift it.

        y = (x - mean(x, axis=-1)) / sqrt(var(x, axis=-1) + eps) * weight + bias

    The variance is the biased one, and is summed around the mean.

    Args:
        x: Shape (..., hidden).
        weight, bias: Shape (hidden,), each of any floating dtype. None stands for 1 and 0.
        eps: Keeps a constant row finite.
        out: Where to write the result. It may be `x`.

    Returns:
        An array with the shape and dtype of `x`.

    Example:
        >>> layer_norm(np.float32([[1, 5]]), np.float32([2, 3]), np.float32([0, 10]), eps=0)
        array([[-2., 13.]], dtype=float32)
    """
    return call(LayerNorm, (x, weight, bias), LayerNorm.options(eps=eps), out)[0]


layer_norm_forward, layer_norm_backward = explicit(LayerNorm, layer_norm)
