"""RMSNorm, alone and fused with the residual add before it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from corekernels.ops.shared.host import Floats, column_sum, f32, put, rounded, row_mean
from corekernels.ops.shared.rows import launch_rows
from corekernels.runtime import checks
from corekernels.runtime.backend import call
from corekernels.runtime.gradients import explicit
from corekernels.runtime.op import Arrays, Op, Outputs
from corekernels.runtime.plan import Plan
from corekernels.runtime.source import kernels
from corekernels.runtime.views import Array, Spec, View

_kernel = kernels(__file__, "rms_norm.cu")


@dataclass(frozen=True)
class _RmsNorm(Op):
    eps: float
    offset: float
    round_before_weight: bool

    optional = ("weight",)
    extras = ("rstd",)

    def check(self, t: Arrays) -> Outputs:
        checks.array("x", t.x, axes="..., hidden")
        checks.array("residual", getattr(t, "residual", None), shape=t.x.shape, why="to match x")
        checks.per_column("weight", t.weight, t.x)
        checks.number("eps", self.eps, least=0)
        return {"y": t.x, "s": t.x, "rstd": Spec(t.x.shape[:-1], "float32")}

    @property
    def _exact_sum(self) -> bool:
        return not getattr(self, "round_before_mean", True)

    def _common(self, t: Arrays, like: View) -> dict[str, Any]:
        return {
            "parameters": {"weight": t.weight},
            "rstd": t.rstd and t.rstd.merged(),
            "offset": self.offset,
            "inverse_cols": 1 / max(like.shape[-1], 1),
            "ROUND_FIRST": self.round_before_weight,
        }

    def forward(self, p: Plan, t: Arrays, **coded: Any) -> None:
        arrays: Any = {name: getattr(t, name, None) for name in ("x", "residual", "y", "s")} | coded
        common: Any = self._common(t, t.x) | {"EXACT_SUM": self._exact_sum, "fixed_width": True}
        launch_rows(p, _kernel("rms_norm_forward"), t.x, eps=self.eps, **arrays, **common)

    def backward(self, p: Plan, t: Arrays) -> None:
        s = getattr(t, self.saves[0])
        names = ("dy", "ds", "dx", "dresidual", "y")
        arrays: Any = {name: getattr(t, name, None) for name in names}
        arrays["overlap"] = arrays["y"] is None  # a tenth slower if it starts beside a product
        totals, common = {"dweight": t.dweight}, self._common(t, s)
        launch_rows(p, _kernel("rms_norm_backward"), s, totals=totals, s=s, **arrays, **common)

    def _gain(self, weight: Floats | None) -> Floats:
        return f32(1) if weight is None else f32(weight) + np.float32(self.offset)

    def _weighed(self, h: Floats, dtype: Any) -> Floats:
        return rounded(h, dtype) if self.round_before_weight else h

    def forward_numpy(self, t: Arrays) -> None:
        s = exact = f32(t.x)
        if hasattr(t, "residual"):
            exact = s + f32(t.residual)
            s = rounded(exact, t.x.dtype)
            put(t.s, s)
        squares = np.square(exact if self._exact_sum else s)
        rstd = 1 / np.sqrt(row_mean(squares) + np.float32(self.eps))
        put(t.rstd, rstd[..., 0])
        put(t.y, self._weighed(s * rstd, t.x.dtype) * self._gain(t.weight))

    def backward_numpy(self, t: Arrays) -> None:
        s, dy, rstd = getattr(t, self.saves[0]), f32(t.dy), t.rstd[..., None]
        h, m = f32(s) * rstd, dy * self._gain(t.weight)
        dx = rstd * (m - h * row_mean(m * h)) + f32(getattr(t, "ds", None))
        put(t.dx, dx)
        put(getattr(t, "dresidual", None), dx)
        if t.dweight is not None:
            put(t.dweight, column_sum(dy * self._weighed(h, s.dtype)))
        if hasattr(t, "y"):
            put(t.y, self._weighed(h, s.dtype) * self._gain(t.weight))


class RmsNorm(_RmsNorm):
    name = "rms_norm"
    inputs = differentiable = ("x", "weight")
    results = ("y",)
    row_wise = ("x",)
    saves = ("x", "weight", "rstd")
    in_place = {"y": ("x",)}
    gathers = "x"


@dataclass(frozen=True)
class FusedAddRmsNorm(_RmsNorm):
    round_before_mean: bool

    name = "fused_add_rms_norm"
    inputs = differentiable = ("x", "residual", "weight")
    results = ("y", "s")
    row_wise = ("x", "residual")
    saves = ("s", "weight", "rstd")
    in_place = {"y": ("x", "residual"), "s": ("x", "residual")}
    same_gradient = {"residual": "x"}


def rms_norm(
    x: Array,
    weight: Array | None = None,
    *,
    eps: float = 1e-6,
    offset: float = 0.0,
    round_before_weight: bool = False,
    out: Array | None = None,
) -> Array:
    """Scale each row of `x` to unit root mean square, then by `weight`.

        y = x / sqrt(mean(x**2, axis=-1) + eps) * (weight + offset)

    Args:
        x: Shape (..., hidden).
        weight: Shape (hidden,), of any floating dtype. None leaves out the last factor.
        eps: Keeps a row of zeros finite.
        offset: Added to the weight in float32. Gemma uses 1.
        round_before_weight: Round the normalised row to x's dtype before the weight multiplies
            it, as Hugging Face's Llama does. Otherwise the result is rounded once.
        out: Where to write the result. It may be `x`.

    Returns:
        An array with the shape and dtype of `x`.

    Example:
        >>> rms_norm(np.float32([[1, 7]]), np.float32([5, 10]), eps=0)
        array([[ 1., 14.]], dtype=float32)
    """
    options = RmsNorm.options(eps=eps, offset=offset, round_before_weight=round_before_weight)
    return call(RmsNorm, (x, weight), options, out)[0]


def fused_add_rms_norm(
    x: Array,
    residual: Array,
    weight: Array | None = None,
    *,
    eps: float = 1e-6,
    offset: float = 0.0,
    round_before_weight: bool = False,
    round_before_mean: bool = True,
    out: tuple[Array, Array] | None = None,
) -> tuple[Array, Array]:
    """Add `residual` to `x` and normalise the sum, in one pass over memory.

        s = x + residual, rounded to x's dtype;  y = rms_norm(s, weight)

    `x` and `residual` have equal gradients, so backward gives one array for both if their
    dtypes agree.

    Args:
        x: Shape (..., hidden).
        residual: The shape of `x`, in any floating dtype.
        weight, eps, offset, round_before_weight: As in `rms_norm`.
        round_before_mean: If false, the mean square is that of the float32 sums, as in SGLang.
            The rounded `s` is still what it scales.
        out: Where to write (y, s). Each may be `x` or `residual`.

    Returns:
        (y, s), both with the shape and dtype of `x`.

    Example:
        >>> fused_add_rms_norm(np.float32([[1, 3]]), np.float32([[0, 4]]), eps=0)
        (array([[0.2, 1.4]], dtype=float32), array([[1., 7.]], dtype=float32))
    """
    options = FusedAddRmsNorm.options(
        eps=eps,
        offset=offset,
        round_before_weight=round_before_weight,
        round_before_mean=round_before_mean,
    )
    found = call(FusedAddRmsNorm, (x, residual, weight), options, out)
    return found[0], found[1]


rms_norm_forward, rms_norm_backward = explicit(RmsNorm, rms_norm)
fused_add_rms_norm_forward, fused_add_rms_norm_backward = explicit(
    FusedAddRmsNorm, fused_add_rms_norm
)
