"""The RMSNorm after linear attention, whose result passes a gate."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from corekernels.ops.shared.host import Floats, column_sum, f32, put, row_mean, sigmoid
from corekernels.ops.shared.rows import launch_rows
from corekernels.runtime import checks
from corekernels.runtime.backend import call
from corekernels.runtime.gradients import explicit
from corekernels.runtime.op import Arrays, Op, Outputs
from corekernels.runtime.plan import Plan
from corekernels.runtime.source import kernels
from corekernels.runtime.views import Array

_kernel = kernels(__file__, "gated_rms_norm.cu")

_GATES = {"silu": "Silu", "sigmoid": "Sigmoid"}


@dataclass(frozen=True)
class GatedRmsNorm(Op):
    eps: float
    activation: str

    name = "gated_rms_norm"
    inputs = differentiable = saves = ("x", "gate", "weight")
    optional = ("weight",)
    results = ("y",)
    row_wise = ("x", "gate")

    def check(self, t: Arrays) -> Outputs:
        checks.array("x", t.x, axes="..., hidden")
        checks.array("gate", t.gate, shape=t.x.shape, why="to match x")
        checks.per_column("weight", t.weight, t.x)
        checks.number("eps", self.eps, least=0)
        checks.one_of("activation", self.activation, _GATES)
        return {"y": t.x}

    def _launch(self, p: Plan, name: str, t: Arrays, **more: Any) -> None:
        numbers: Any = {"eps": self.eps, "inverse_cols": 1 / max(t.x.shape[-1], 1)}
        more |= {"x": t.x, "gate": t.gate, "GATE": _GATES[self.activation]}
        launch_rows(p, _kernel(name), t.x, parameters={"weight": t.weight}, **numbers, **more)

    def forward(self, p: Plan, t: Arrays) -> None:
        self._launch(p, "gated_rms_norm_forward", t, y=t.y)

    def backward(self, p: Plan, t: Arrays) -> None:
        arrays = {"dy": t.dy, "dx": t.dx, "dgate": t.dgate}
        self._launch(p, "gated_rms_norm_backward", t, totals={"dweight": t.dweight}, **arrays)

    def _terms(self, t: Arrays) -> tuple[Floats, Floats, Floats, Floats]:
        """h, rstd, and the gate's value and slope."""
        x, gate = f32(t.x), f32(t.gate)
        rstd, s = 1 / np.sqrt(row_mean(x * x) + np.float32(self.eps)), sigmoid(gate)
        if self.activation == "sigmoid":
            return x * rstd, rstd, s, s * (1 - s)
        return x * rstd, rstd, gate * s, s + gate * s * (1 - s)

    def forward_numpy(self, t: Arrays) -> None:
        h, _, value, _ = self._terms(t)
        put(t.y, h * f32(t.weight, 1) * value)

    def backward_numpy(self, t: Arrays) -> None:
        (h, rstd, value, slope), dy = self._terms(t), f32(t.dy)
        m = dy * f32(t.weight, 1) * value
        put(t.dx, rstd * (m - h * row_mean(m * h)))
        put(t.dgate, dy * f32(t.weight, 1) * h * slope)
        put(t.dweight, column_sum(dy * h * value))


def gated_rms_norm(
    x: Array,
    gate: Array,
    weight: Array | None = None,
    *,
    eps: float = 1e-6,
    activation: str = "silu",
    out: Array | None = None,
) -> Array:
    """RMSNorm times a gate, rounded once.

        y = x / sqrt(mean(x**2, axis=-1) + eps) * weight * activation(gate)

    Args:
        x, gate: Shape (..., hidden).
        weight: Shape (hidden,).
        activation: "silu" or "sigmoid".
        out: Where to write the result.

    Returns:
        An array with the shape and dtype of `x`.

    Example:
        >>> gated_rms_norm(np.float32([3, -3]), np.float32([0, 0]), eps=0, activation="sigmoid")
        array([ 0.5, -0.5], dtype=float32)
    """
    options = GatedRmsNorm.options(eps=eps, activation=activation)
    return call(GatedRmsNorm, (x, gate, weight), options, out)[0]


gated_rms_norm_forward, gated_rms_norm_backward = explicit(GatedRmsNorm, gated_rms_norm)
