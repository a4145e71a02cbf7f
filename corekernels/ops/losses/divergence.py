"""KL, Jensen-Shannon and total variation losses between distributions that the caller holds."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from corekernels.ops.shared.host import Floats, f32, put
from corekernels.ops.shared.row_totals import total
from corekernels.ops.shared.rows import column_sum, launch_rows, split_parts
from corekernels.runtime import checks
from corekernels.runtime.backend import call
from corekernels.runtime.gradients import explicit
from corekernels.runtime.op import Arrays, Outputs
from corekernels.runtime.plan import Plan
from corekernels.runtime.source import kernels
from corekernels.runtime.views import Array, Spec, View

from .distribution_loss import SCALES, DistributionLoss, jsd_numpy, jsd_weights, relative_entropy
from .divisor import split_divisor

_kernel = kernels(__file__, "divergence.cu")

_HELD = 8  # registers for a vector of x and one of the target
_SIGN_SHIFTS = np.array([0, 2, 4, 6], np.uint8)
_SIGN_SLOPES = f32([0, 0.5, -0.5, np.nan])  # by code, as in divergence.cu


class Divergence(DistributionLoss):
    inputs = ("x", "target", "labels", "divisor")
    row_wise = ("x", "target", "labels")
    differentiable = ("x",)
    extras: ClassVar[tuple[str, ...]] = ("scales",)

    def term(self) -> dict[str, Any]:
        """The kernel arguments that choose the formula."""
        raise NotImplementedError

    def terms_numpy(self, t: Arrays) -> Floats:
        raise NotImplementedError

    def slopes_numpy(self, t: Arrays) -> Floats:
        raise NotImplementedError

    def check(self, t: Arrays) -> Outputs:
        checks.array("x", t.x, axes="..., classes")
        checks.array("target", t.target, shape=t.x.shape, why="to match x")
        self.check_rows(t, ("batchmean", "mean", "sum", "none"))
        return {
            "loss": Spec(t.x.shape if self.reduction == "none" else (), "float32"),
            "scales": SCALES,
            "signs": Spec((math.prod(t.x.shape[:-1]), (t.x.shape[-1] + 7) // 8 * 2), "uint8"),
        }

    def _launch(self, p: Plan, t: Arrays, kernel: str, like: View, **arrays: View | None) -> None:
        # Two more axes on the arrays of like's shape keep the others from being taken for such.
        given = {name: getattr(t, name, None) for name in ("x", "target")} | arrays
        views: dict[str, Any] = {
            name: view if name in ("sums", "dsum") else view and view[None, None]
            for name, view in given.items()
        }
        launch_rows(
            p,
            _kernel(kernel),
            like[None, None],
            mode="split",
            held=_HELD,
            scales=t.scales,
            signs=getattr(t, "signs", None),
            FORWARD=hasattr(t, "loss"),
            **views,
            **self.label_arguments(t),
            **self.term(),
        )

    def forward(self, p: Plan, t: Arrays) -> None:
        self.begin(p, t)
        if self.reduction == "none":
            self._launch(p, t, "divergence_forward", t.x, terms=t.loss, sums=None)
            return
        rows, parts = math.prod(t.x.shape[:-1]), split_parts(t.x, _HELD)
        sums = p.empty((parts, rows), "float32")
        self._launch(p, t, "divergence_forward", t.x, terms=None, sums=sums)
        if parts > 1:
            pieces, sums = sums, p.empty((rows,), "float32")
            column_sum(p, pieces, sums)
        total(p, sums, t.loss)

    def backward(self, p: Plan, t: Arrays) -> None:
        dterms, dsum = (t.dloss, None) if self.reduction == "none" else (None, t.dloss)
        self._launch(p, t, "divergence_backward", t.dx, dx=t.dx, dterms=dterms, dsum=dsum)

    def _scaled(self, t: Arrays, values: Floats) -> Floats:
        live = self.live_numpy(t, values.shape[:-1])
        return np.where(live[..., None], values * t.scales[0], np.float32(0))

    def forward_numpy(self, t: Arrays) -> None:
        self.begin_numpy(t)
        terms = self._scaled(t, self.terms_numpy(t))
        put(t.loss, terms if self.reduction == "none" else terms.sum(dtype=np.float64))

    def backward_numpy(self, t: Arrays) -> None:
        put(t.dx, self._scaled(t, self.slopes_numpy(t) * f32(t.dloss)))


@dataclass(frozen=True)
class KlDiv(Divergence):
    log_target: bool
    eps: float

    name = "kl_div"
    saves = ("target", "labels", "scales")

    def check(self, t: Arrays) -> Outputs:
        checks.number("eps", self.eps, least=0)
        return super().check(t)

    def term(self) -> dict[str, Any]:
        return {"TERM": "ForwardKl" if self.log_target else "KlDiv", "eps": self.eps}

    def terms_numpy(self, t: Arrays) -> Floats:
        target = f32(t.target)
        logs = target if self.log_target else np.log(np.maximum(target, self.eps))
        return relative_entropy(-self.slopes_numpy(t), logs - f32(t.x))

    def slopes_numpy(self, t: Arrays) -> Floats:
        return -np.exp(f32(t.target)) if self.log_target else -f32(t.target)


@dataclass(frozen=True)
class Jsd(Divergence):
    beta: float

    name = "jsd"
    saves = ("x", "target", "labels", "scales")

    def check(self, t: Arrays) -> Outputs:
        checks.number("beta", self.beta, least=0, most=1)
        return super().check(t)

    def term(self) -> dict[str, Any]:
        formula = {0.0: "ForwardKl", 1.0: "ReverseKl"}.get(self.beta, "Jsd")
        return {"TERM": formula, **jsd_weights(self.beta)}

    def terms_numpy(self, t: Arrays) -> Floats:
        return jsd_numpy(f32(t.x), f32(t.target), self.beta)[0]

    def slopes_numpy(self, t: Arrays) -> Floats:
        return jsd_numpy(f32(t.x), f32(t.target), self.beta)[1]


class Tvd(Divergence):
    name = "tvd"
    extras = ("scales", "signs")
    saves = ("labels", *extras)

    def term(self) -> dict[str, Any]:
        return {"TERM": "Tvd"}

    def terms_numpy(self, t: Arrays) -> Floats:
        x, target = f32(t.x), f32(t.target)
        if t.signs is not None:
            (rows, width), classes = t.signs.shape, x.shape[-1]
            codes = np.zeros((rows, 4 * width), np.uint8)
            codes[:, :classes] = (~(x <= target) + 2 * ~(x >= target)).reshape(rows, classes)
            put(t.signs, (codes.reshape(rows, width, 4) << _SIGN_SHIFTS).sum(-1))
        return np.abs(x - target) / 2

    def slopes_numpy(self, t: Arrays) -> Floats:
        rows, width = t.signs.shape
        codes = (t.signs[..., None] >> _SIGN_SHIFTS & 3).reshape(rows, 4 * width)
        return _SIGN_SLOPES[codes[:, : t.dx.shape[-1]]].reshape(t.dx.shape)


def kl_div(
    x: Array,
    target: Array,
    labels: Array | None = None,
    *,
    log_target: bool = False,
    eps: float = 1e-10,
    reduction: str = "batchmean",
    ignore_index: int = -100,
    divisor: float | Array | None = None,
) -> Array:
    """The Kullback-Leibler divergence KL(target | exp(x)). Only `x` has a gradient.

        term = target * (log(max(target, eps)) - x), and 0 where target is 0

    If every row is ignored, the loss and its gradient are 0.

    Args:
        x: Log-probabilities of shape (..., classes).
        target: Probabilities of the same shape, in any floating dtype.
        labels: Shape (...), int64 or int32. A row whose label is `ignore_index` is never read and
            adds nothing. Other values mean nothing.
        log_target: Whether `target` holds log-probabilities. Then `eps` is not used.
        reduction: "batchmean" divides the sum of the terms by the number of rows that are not
            ignored, "mean" also by the number of classes, and "sum" by 1. "none" keeps each term.
        divisor: Replaces that divisor under any reduction, as gradient accumulation needs. A
            number, or an array of one element on the device. It may be 0 only if every row is
            ignored.

    Returns:
        The float32 loss: one value, or the shape of `x` under "none".

    Example:
        >>> kl_div(np.log(np.float32([[0.5, 0.5]])), np.float32([[1, 0]]))  # log(2)
        array(0.6931472, dtype=float32)
    """
    on_device, fixed = split_divisor(divisor)
    options = KlDiv.options(
        reduction=reduction,
        ignore_index=ignore_index,
        fixed_divisor=fixed,
        log_target=log_target,
        eps=eps,
    )
    return call(KlDiv, (x, target, labels, on_device), options)[0]


def jsd(
    x: Array,
    target: Array,
    labels: Array | None = None,
    *,
    beta: float = 0.5,
    reduction: str = "batchmean",
    ignore_index: int = -100,
    divisor: float | Array | None = None,
) -> Array:
    """The generalised Jensen-Shannon divergence. Only `x` has a gradient.

        Q = exp(x),  P = exp(target),  M = beta * P + (1 - beta) * Q
        term = beta * P * log(P / M) + (1 - beta) * Q * log(Q / M),  with 0 * log(0) = 0

    Args:
        x, target: The student's and the teacher's log-probabilities, of shape (..., classes).
            They may be -inf, and are not normalised again.
        beta: From 0 to 1. Exactly 0 gives KL(P | Q), and exactly 1 gives KL(Q | P).

    The other arguments and the result are those of `kl_div`.

    Example:
        >>> jsd(np.float32([[0, -np.inf]]), np.float32([[-np.inf, 0]]))  # log(2)
        array(0.6931472, dtype=float32)
    """
    on_device, fixed = split_divisor(divisor)
    options = Jsd.options(
        reduction=reduction, ignore_index=ignore_index, fixed_divisor=fixed, beta=beta
    )
    return call(Jsd, (x, target, labels, on_device), options)[0]


def tvd(
    x: Array,
    target: Array,
    labels: Array | None = None,
    *,
    reduction: str = "batchmean",
    ignore_index: int = -100,
    divisor: float | Array | None = None,
) -> Array:
    """The total variation distance. Only `x` has a gradient, which is 0 where the two are equal.

        term = abs(x - target) / 2

    Backward needs neither input: forward keeps two bits for each element.

    Args:
        x, target: Probabilities of shape (..., classes).

    The other arguments and the result are those of `kl_div`.

    Example:
        >>> tvd(np.float32([[0.25, 0.75]]), np.float32([[1, 0]]))
        array(0.75, dtype=float32)
    """
    on_device, fixed = split_divisor(divisor)
    options = Tvd.options(reduction=reduction, ignore_index=ignore_index, fixed_divisor=fixed)
    return call(Tvd, (x, target, labels, on_device), options)[0]


kl_div_forward, kl_div_backward = explicit(KlDiv, kl_div)
jsd_forward, jsd_backward = explicit(Jsd, jsd)
tvd_forward, tvd_backward = explicit(Tvd, tvd)
