"""Jensen-Shannon distillation between two linear heads, without their logits."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from corekernels.ops.shared.host import Floats, f32, put, row_sum
from corekernels.ops.shared.row_totals import total
from corekernels.ops.shared.rows import launch_rows
from corekernels.runtime import checks
from corekernels.runtime.backend import call
from corekernels.runtime.gradients import explicit
from corekernels.runtime.op import Arrays, Outputs
from corekernels.runtime.plan import Plan
from corekernels.runtime.source import kernels
from corekernels.runtime.views import Array, Spec, View, dtype_name

from .distribution_loss import SCALES, DistributionLoss, jsd_numpy, jsd_weights
from .divisor import split_divisor
from .fused_linear import FusedLinear

_kernel = kernels(__file__, "fused_linear_jsd.cu")


@dataclass(frozen=True)
class FusedLinearJsd(FusedLinear, DistributionLoss):
    beta: float
    temperature: float
    max_scratch_bytes: int | None
    compute_dtype: str | None
    accumulate_in_float32: bool

    name = "fused_linear_jsd"
    inputs = ("x", "weight", "teacher_x", "teacher_weight", "labels", "divisor")
    row_wise = ("x", "teacher_x", "labels")
    heads = (("x", "weight"), ("teacher_x", "teacher_weight"))
    differentiable = ("x", "weight")
    early = ("early_x", "early_weight", "unscale")
    extras = ("scales", "stats", *early)
    saves = (*inputs[:5], "scales", "stats")

    def check(self, t: Arrays) -> Outputs:
        self.check_heads(t)
        self.check_rows(t, ("batchmean", "sum", "none"))
        checks.number("beta", self.beta, least=0, most=1)
        checks.number("temperature", self.temperature, least=1e-30)
        rows = t.x.shape[:-1]
        kept = {"scales": SCALES, "stats": Spec((math.prod(rows), 5), "float32")}
        if self.reduction == "none":
            return {"loss": Spec(rows, "float32"), **kept}
        return {"loss": Spec((), "float32"), **kept, **self.early_specs(t)}

    def forward(self, p: Plan, t: Arrays) -> None:
        # A row's gradient is at most 1 / T, but for KL(Q | P), where it grows with log(Q / P).
        headroom = self.temperature * (16 if self.beta == 1 else 1024)
        self.begin(p, t, headroom if self.product_dtype(t) == "float16" else 0.0)
        reduced = self.reduction != "none"
        t.terms = p.empty(t.x.shape[:-1], "float32") if reduced else t.loss
        self.walk_forward(p, t)
        if reduced:
            total(p, t.terms, t.loss)

    def launch_logits(
        self, p: Plan, t: Arrays, logits: list[View], gradient: bool, corner: tuple[int, int]
    ) -> None:
        forward, (student, teacher) = hasattr(t, "loss"), logits
        launch_rows(
            p,
            _kernel("fused_linear_jsd"),
            student,
            mode="hold" if forward else "split",
            student=student.read_only(),
            teacher=teacher.read_only(),
            dstudent=student if gradient else None,
            scales=t.scales,
            stats=t.stats and t.stats[:, 0],
            loss=t.terms.merged() if forward else None,
            dloss=None if forward else t.dloss.broadcast_to(t.x.shape[:-1]).merged(),
            first_row=corner[0],
            sharpness=math.log2(math.e) / self.temperature,
            LOSS=forward,
            FORWARD_KL=self.beta == 0,
            REVERSE_KL=self.beta == 1,
            **jsd_weights(self.beta),
            **self.label_arguments(t),
        )

    def forward_numpy(self, t: Arrays) -> None:
        self.begin_numpy(t)
        put(t.stats, 0)  # this path finds them again
        t.terms = np.zeros(t.x.shape[:-1], np.float32)
        self.walk_numpy(t, "early_")
        put(t.loss, t.terms if self.reduction == "none" else t.terms.sum(dtype=np.float64))

    def _log_softmax(self, logits: Floats) -> Floats:
        z = (logits - logits.max(-1, keepdims=True)) / np.float32(self.temperature)
        return z - np.log(row_sum(np.exp(z)))

    def logits_numpy(self, t: Arrays, logits: list[Floats], rows: slice, gradient: bool) -> Floats:
        student, teacher = map(self._log_softmax, logits)
        terms, slopes = jsd_numpy(student, teacher, self.beta)
        live = self.live_numpy(t, t.x.shape[:-1]).flat[rows]
        if hasattr(t, "loss"):
            t.terms.flat[rows] = np.where(live, terms.sum(-1) * t.scales[0], 0)
        if gradient:
            incoming = np.broadcast_to(f32(getattr(t, "dloss", None), 1), t.x.shape[:-1])
            slopes -= np.exp(student) * row_sum(slopes)
            slopes *= incoming.flat[rows][:, None] * t.scales[0] / np.float32(self.temperature)
            slopes[~live] = 0
        return slopes


def fused_linear_jsd(
    x: Array,
    weight: Array,
    teacher_x: Array,
    teacher_weight: Array,
    labels: Array | None = None,
    *,
    beta: float = 0.5,
    temperature: float = 1.0,
    reduction: str = "batchmean",
    ignore_index: int = -100,
    divisor: float | Array | None = None,
    max_scratch_bytes: int | None = None,
    compute_dtype: Any = None,
    accumulate_in_float32: bool = False,
) -> Array:
    """`jsd` between two linear heads, holding only a chunk of their logits at a time.

        jsd(log_softmax(x @ weight.T / T), log_softmax(teacher_x @ teacher_weight.T / T), labels)

    There is no factor of T**2. The teacher gets no gradient.

    Args:
        x, weight: The student's, of shapes (..., hidden) and (classes, hidden).
        teacher_x, teacher_weight: The same, with a hidden size of their own.
        labels, beta, ignore_index, divisor: As in `jsd`.
        temperature: T, above 0.
        reduction: "batchmean" divides the sum by the number of rows that are not ignored, "sum"
            by 1. "none" keeps one loss for each row.
        max_scratch_bytes, compute_dtype, accumulate_in_float32: As in
            `fused_linear_cross_entropy`. The scratch holds the logits of both heads.

    Returns:
        The float32 loss: one value, or shape (...) under "none".

    Example:
        >>> x, weight = np.float32([[1]]), np.float32([[50], [-50]])
        >>> fused_linear_jsd(x, weight, -x, weight)  # log(2)
        array(0.6931472, dtype=float32)
    """
    on_device, fixed = split_divisor(divisor)
    arrays = (x, weight, teacher_x, teacher_weight, labels, on_device)
    options = FusedLinearJsd.options(
        reduction=reduction,
        ignore_index=ignore_index,
        fixed_divisor=fixed,
        beta=beta,
        temperature=temperature,
        max_scratch_bytes=max_scratch_bytes,
        compute_dtype=dtype_name(compute_dtype),
        accumulate_in_float32=accumulate_in_float32,
    )
    return call(FusedLinearJsd, arrays, options)[0]


fused_linear_jsd_forward, fused_linear_jsd_backward = explicit(FusedLinearJsd, fused_linear_jsd)
