"""What the losses between two distributions share: ignored rows, the divisor, and their terms."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from corekernels.ops.losses import sharded
from corekernels.ops.shared.host import Floats, f32, put
from corekernels.runtime import checks
from corekernels.runtime.op import Arrays, Op
from corekernels.runtime.pieces import Pieces
from corekernels.runtime.plan import Plan
from corekernels.runtime.source import kernels
from corekernels.runtime.views import INDICES, Spec

from .divisor import BAD_DIVISOR, check_divisor, host_divisor

_kernel = kernels(__file__, "divergence.cu")

SCALES = Spec((2,), "float32")
"""What a sum is multiplied by, and the prescale of early gradients, as in divergence.cuh."""


@dataclass(frozen=True)
class DistributionLoss(Op):
    reduction: str
    ignore_index: int
    fixed_divisor: float | None

    optional = ("labels", "divisor")
    results = ("loss",)
    reads_indices = True

    def check_rows(self, t: Arrays, reductions: tuple[str, ...]) -> None:
        rows = t.x.shape[:-1]
        checks.array("labels", t.labels, dtypes=INDICES, shape=rows, why="to match the rows of x")
        check_divisor(t.divisor, self.fixed_divisor)
        checks.one_of("reduction", self.reduction, reductions)

    def on_pieces(self, t: Arrays, pieces: Pieces) -> Sequence[Any]:
        return sharded.distribution_loss(self, t, pieces)

    def divisor_per_row(self, classes: int) -> int:
        """What each row that is not ignored adds to the divisor; 0 if rows are not counted."""
        if self.fixed_divisor is not None or self.reduction in ("sum", "none"):
            return 0
        return max(classes, 1) if self.reduction == "mean" else 1

    def _divisor_parts(self, t: Arrays) -> tuple[float, float]:
        per_row = self.divisor_per_row(t.x.shape[-1])
        fixed = 1.0 if self.fixed_divisor is None else self.fixed_divisor
        return float(per_row), 0.0 if per_row else fixed

    def label_arguments(self, t: Arrays) -> dict[str, Any]:
        """The kernel arguments that `is_live` reads."""
        return {"labels": t.labels and t.labels.merged(), "ignore_index": self.ignore_index}

    def begin(self, p: Plan, t: Arrays, headroom: float = 0.0) -> None:
        """Find the batch's scales. Early gradients are prescaled to about `headroom`, if not 0."""
        t.scales = t.scales or p.empty(SCALES.shape, SCALES.dtype)
        per_row, fixed = self._divisor_parts(t)
        p.launch(
            _kernel("divergence_scale"),
            1,
            1024,
            shared=2048,
            divisor=t.divisor and t.divisor.merged(),
            divisor_flag=p.error_flag(BAD_DIVISOR),
            scales=t.scales,
            unscale=getattr(t, "unscale", None),
            rows=math.prod(t.x.shape[:-1]),
            per_row=per_row,
            fixed_divisor=fixed,
            headroom=headroom,
            **self.label_arguments(t),
        )

    def live_numpy(self, t: Arrays, rows: tuple[int, ...]) -> Floats:
        return np.ones(rows, bool) if t.labels is None else t.labels != self.ignore_index

    def begin_numpy(self, t: Arrays) -> None:
        live, (per_row, fixed) = self.live_numpy(t, t.x.shape[:-1]).sum(), self._divisor_parts(t)
        divisor = f32(host_divisor(t.divisor, live * per_row + fixed, live > 0))
        t.scales = np.empty(SCALES.shape, np.float32) if t.scales is None else t.scales
        put(t.scales, (1 / divisor if live else 0, 1))


def relative_entropy(p: Floats, log_ratio: Floats) -> Floats:
    """p * log(p / q), with 0 * log(0) = 0."""
    return np.where(p == 0, np.float32(0), p * log_ratio)


def jsd_numpy(x: Floats, target: Floats, beta: float) -> tuple[Floats, Floats]:
    """The terms of the generalised JSD between log-probabilities, and their slopes in x."""
    q, p = np.exp(x), np.exp(target)
    if beta == 0:
        return relative_entropy(p, target - x), -p
    if beta == 1:
        terms = relative_entropy(q, x - target)
        return terms, terms + q
    high = np.maximum(x, target)
    x, target = x - high, target - high
    log_mixture = np.log(beta * np.exp(target) + (1 - beta) * np.exp(x))
    slopes = (1 - beta) * relative_entropy(q, x - log_mixture)
    return slopes + beta * relative_entropy(p, target - log_mixture), slopes


def jsd_weights(beta: float) -> dict[str, Any]:
    """The kernel arguments that weigh the target's and x's share of the mixture."""
    return {"beta": beta, "rest": 1 - beta}
