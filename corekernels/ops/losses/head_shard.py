"""One rank's share of a linear cross entropy whose head is sharded by vocabulary.

The op reduces its slice of the logits to a few numbers for each row. The ranks exchange those,
and backward rebuilds the logits. It is private: adapters/torch/_sharded_losses.py drives it.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from corekernels.ops.shared.host import Floats, f32, rounded, row_sum
from corekernels.ops.shared.rows import launch_rows
from corekernels.runtime.backend import call
from corekernels.runtime.gradients import explicit
from corekernels.runtime.op import Arrays, Outputs
from corekernels.runtime.plan import Plan
from corekernels.runtime.source import kernels
from corekernels.runtime.views import Array, Spec, View, numpy_dtype

from .fused_linear import FusedLinear
from .label_loss import BAD_TARGET, live_targets

_kernel = kernels(__file__, "head_shard.cu")


@dataclass(frozen=True)
class HeadShard(FusedLinear):
    first_class: int
    classes: int
    ignore_index: int
    softcap: float | None
    logit_scale: float
    find_best: bool
    max_scratch_bytes: int | None
    compute_dtype: str | None

    name = "_head_shard"
    inputs = ("x", "weight", "target", "bias", "smoothing_weight")
    optional = ("bias", "smoothing_weight")
    heads = (("x", "weight"),)
    differentiable = ("x", "weight", "bias")
    results = ("log_sum", "target_z", "weighted", "peak", "best")
    metrics = ("peak", "best")
    saves = (*inputs, "log_sum", "peak")
    reads_indices = True
    accumulate_in_float32 = True

    def check(self, t: Arrays) -> Outputs:
        """The caller has checked the whole arrays, as those of `fused_linear_cross_entropy`."""
        self.check_heads(t)
        value = Spec(t.target.shape, "float32")
        return {
            "log_sum": value,
            "target_z": value,
            "weighted": value,
            "peak": value,
            "best": Spec(t.target.shape, "int64") if self.find_best else None,
        }

    def _without_early_gradients(self, t: Arrays) -> Arrays:
        t.early_x = t.early_weight = t.early_bias = t.unscale = None
        return t

    def forward(self, p: Plan, t: Arrays) -> None:
        self.walk_forward(p, self._without_early_gradients(t))

    def launch_logits(
        self, p: Plan, t: Arrays, logits: list[View], gradient: bool, corner: tuple[int, int]
    ) -> None:
        columns = slice(corner[1], corner[1] + logits[0].shape[-1])
        per_class = {"bias": t.bias, "smoothing_weight": t.smoothing_weight}
        per_row = ("log_sum", "peak", "dlog_sum", "dtarget_z", "dweighted")
        views = {n: getattr(t, n) for n in ("target", *(per_row if gradient else self.results))}
        arguments: dict[str, Any] = {name: view and view.merged() for name, view in views.items()}
        # The leading axes keep the arrays of one value a row from being taken for logits.
        window = logits[0][(None,) * t.target.ndim]
        launch_rows(
            p,
            _kernel("head_shard_backward" if gradient else "head_shard_forward"),
            window,
            mode="split" if gradient else "stream",
            parameters={name: view and view[columns] for name, view in per_class.items()},
            logits=window.read_only(),
            dlogits=window if gradient else None,
            flag=p.error_flag(BAD_TARGET),
            first_row=corner[0],
            first_class=self.first_class + corner[1],
            classes=self.classes,
            ignore_index=self.ignore_index,
            scale=self.logit_scale,
            softcap=self.softcap or 0.0,
            inverse_softcap=1 / (self.softcap or 1),
            SOFTCAP=self.softcap is not None,
            **arguments,
        )

    def forward_numpy(self, t: Arrays) -> None:
        live_targets(t.target, self.ignore_index, self.classes)
        self.walk_numpy(self._without_early_gradients(t), "early_")

    def logits_numpy(self, t: Arrays, logits: list[Floats], rows: slice, gradient: bool) -> Floats:
        z, dtype = logits[0], numpy_dtype(self.product_dtype(t))
        if t.bias is not None:
            z = rounded(z + f32(t.bias), dtype if t.bias.dtype == dtype else np.float32)
        z = z * np.float32(self.logit_scale)
        z = self.softcap * np.tanh(z / np.float32(self.softcap)) if self.softcap else z
        target = t.target.flat[rows][:, None]
        live = target != self.ignore_index
        is_target = target - self.first_class == np.arange(z.shape[-1])
        weights, peak = f32(t.smoothing_weight), z.max(-1, keepdims=True, initial=-3.4028234e38)
        exps = np.exp(z - peak)
        sums = row_sum(exps)
        if gradient:
            on_p, on_target, on_weight = (
                f32(0 if g is None else g.flat[rows])[..., None]
                for g in (t.dlog_sum, t.dtarget_z, t.dweighted)
            )
            dz = exps * np.where(sums == 0, 0, on_p / sums) + on_target * is_target
            dz = (dz + on_weight * weights) * np.float32(self.logit_scale)
            return np.where(live, dz * (1 - (z / self.softcap) ** 2) if self.softcap else dz, 0)
        weighted = 0 if t.smoothing_weight is None else row_sum(weights * z)
        best = self.first_class + z.argmax(-1, keepdims=True)
        found = (np.log(sums), row_sum(np.where(is_target, z, 0)), weighted, peak, best)
        for name, values in zip(self.results, found, strict=True):
            if (out := getattr(t, name)) is not None:
                out.flat[rows] = np.where(live, values, -1 if name == "best" else 0)
        return z


def _head_shard(
    x: Array,
    weight: Array,
    target: Array,
    bias: Array | None = None,
    smoothing_weight: Array | None = None,
    *,
    first_class: int,
    classes: int,
    ignore_index: int = -100,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    find_best: bool = False,
    max_scratch_bytes: int | None = None,
    compute_dtype: str | None = None,
) -> tuple[Array, ...]:
    """The statistics in head_shard.cu. An ignored row gets zeros, and -1 as its best class."""
    arrays = (x, weight, target, bias, smoothing_weight)
    options = HeadShard.options(
        first_class=first_class,
        classes=classes,
        ignore_index=ignore_index,
        softcap=softcap,
        logit_scale=logit_scale,
        find_best=find_best,
        max_scratch_bytes=max_scratch_bytes,
        compute_dtype=compute_dtype,
    )
    return tuple(call(HeadShard, arrays, options))


_head_shard_forward, _head_shard_backward = explicit(HeadShard, _head_shard)
