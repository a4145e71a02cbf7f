"""The log-probability of each token under a linear head, without its logits."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from corekernels.ops.shared import product
from corekernels.ops.shared.copy import aligned, padded
from corekernels.ops.shared.host import Floats, f32, row_sum
from corekernels.runtime import checks
from corekernels.runtime.backend import call
from corekernels.runtime.gradients import explicit
from corekernels.runtime.op import Arrays, Outputs
from corekernels.runtime.plan import Plan
from corekernels.runtime.source import kernels
from corekernels.runtime.views import INDICES, Array, Spec, View, ceil_div, dtype_name

from .fused_linear import DEFAULT_SCRATCH_BYTES, FusedLinear, Pairs, even_pieces
from .label_loss import BAD_TARGET, live_targets

_kernel = kernels(__file__, "log_probs.cu")

_SUMMARY_BYTES = 20


class LogProbs(NamedTuple):
    """Each field has a float32 for each token, or is None if it was not asked for."""

    log_probs: Array
    entropy: Array | None
    mean_logit: Array | None
    """The mean of z over the classes."""
    log_sum_squares: Array | None
    """log(sum(p**2))."""
    is_top: Array | None
    """1 if the target is the first of the likeliest classes, as `argmax` has it, else 0."""


@dataclass(frozen=True)
class FusedLinearLogProbs(FusedLinear):
    temperature: float
    logit_scale: float
    softcap: float | None
    ignore_index: int
    return_entropy: bool
    return_metrics: bool
    max_scratch_bytes: int | None
    compute_dtype: str | None

    name = "fused_linear_log_probs"
    inputs = ("x", "weight", "target", "bias")
    optional = ("bias", "entropy")
    results = LogProbs._fields
    metrics = results[2:]
    row_wise = ("x", "target")
    heads = (("x", "weight"),)
    differentiable = ("x", "weight", "bias")
    extras = ("stats",)
    saves = (*inputs, *extras)
    reads_indices = True

    def check(self, t: Arrays) -> Outputs:
        self.check_heads(t)
        tokens, classes = t.x.shape[:-1], t.weight.shape[0]
        checks.array("bias", t.bias, shape=(classes,), why="to match the rows of weight")
        checks.array("target", t.target, dtypes=INDICES, shape=tokens, why="to match x")
        for name in ("temperature", "logit_scale", "softcap"):
            checks.number(name, getattr(self, name), least=1e-12, most=1e12)
        each = Spec(tokens, "float32")
        found = {"log_probs": each, "stats": Spec((*tokens, 4), "float32")}
        if self.return_entropy:
            found["entropy"] = each
        if self.return_metrics:
            found |= {"mean_logit": each, "log_sum_squares": each, "is_top": each}
        return found

    @property
    def _scales(self) -> dict[str, float]:
        if self.softcap is None:
            return {"inner": self.logit_scale / self.temperature, "outer": 1.0}
        return {"inner": self.logit_scale / self.softcap, "outer": self.softcap / self.temperature}

    def _operands(self, p: Plan, t: Arrays) -> Pairs:
        t.bias = t.bias and aligned(p, t.bias, "float32")
        return super()._operands(p, t)

    def _epilogue(self, t: Arrays, corner: tuple[int, int], width: int) -> dict[str, Any]:
        return {
            "target": t.target.merged(),
            "bias": t.bias and t.bias[corner[1] : corner[1] + width],
            "first_row": corner[0],
            "first_class": corner[1],
            "width": width,
            "ignore_index": self.ignore_index,
            "CAPPED": self.softcap is not None,
            **self._scales,
        }

    def _run(
        self, p: Plan, name: str, x: View, weight: View, stored: View | None, **arguments: Any
    ) -> None:
        """Run an epilogue of x @ weight.T. If it can't run inside that, it needs `stored`."""
        if product.suits(p.device, x, weight):
            kernel = _kernel(name + "_product")
            product.launch_product(p, kernel, [x], [weight.T], logits=stored, **arguments)
            return
        assert stored
        p.product(x, weight.T, stored, tf32=True)
        blocks = ceil_div(x.shape[0], 16) * ceil_div(weight.shape[0], product.TILE_COLUMNS)
        p.launch(_kernel(name + "_logits"), blocks, 128, logits=stored, T=x.dtype, **arguments)

    def forward(self, p: Plan, t: Arrays) -> None:
        ((x, weight),), classes = self._operands(p, t), t.weight.shape[0]
        tiles, fuses = ceil_div(classes, product.TILE_COLUMNS), product.suits(p.device, x, weight)
        room = (self.max_scratch_bytes or DEFAULT_SCRATCH_BYTES) // (tiles * _SUMMARY_BYTES)
        chunks = even_pieces(x.shape[0], max(room, 1) if fuses else self._chunk_rows(t, False))
        height = chunks[0].stop if chunks else 0
        stored = None if fuses else padded(p, (height, classes), x.dtype)
        summaries: Any = {
            "summaries": p.empty((height, tiles, 4), "float32"),
            "plain_sums": p.empty((height, tiles), "float32") if self.return_metrics else None,
            "at_target": p.empty((height, 2), "float32"),
            "METRICS": self.return_metrics,
        }
        results = {name: (out := getattr(t, name)) and out.merged() for name in self.results}
        for rows in chunks:
            common = self._epilogue(t, (rows.start, 0), classes) | summaries
            count = rows.stop - rows.start
            self._run(p, "summarize", x[rows], weight, stored and stored[:count], **common)
            p.launch(
                _kernel("log_probs_of_summaries"),
                count,
                128,
                shared=256,
                stats=t.stats and t.stats.reshape(x.shape[0], 4),
                error=p.error_flag(BAD_TARGET),
                **common | results,
            )

    def fill_logits(
        self,
        p: Plan,
        t: Arrays,
        pairs: Pairs,
        logits: list[View],
        gradient: bool,
        corner: tuple[int, int],
    ) -> None:
        self._run(
            p,
            "differentiate",
            *pairs[0],
            logits[0],
            stats=t.stats.merged(keep=1),
            dlog_probs=t.dlog_probs and t.dlog_probs.merged(),
            dentropy=t.dentropy and t.dentropy.merged(),
            **self._epilogue(t, corner, logits[0].shape[1]),
        )

    def forward_numpy(self, t: Arrays) -> None:
        live_targets(t.target, self.ignore_index, len(t.weight))
        self.walk_numpy(t, "early_")

    def logits_numpy(self, t: Arrays, logits: list[Floats], rows: slice, gradient: bool) -> Floats:
        inner, outer = map(np.float32, self._scales.values())
        z, slopes = (logits[0] + f32(t.bias)) * inner, f32(inner)
        if self.softcap is not None:
            z, slopes = outer * np.tanh(z), inner * outer * (1 - np.tanh(z) ** 2)
        target = t.target.reshape(-1, 1)[rows]
        live, chosen = target != self.ignore_index, target == np.arange(z.shape[1])
        gaps = z - z.max(-1, keepdims=True)
        rest, own = (row_sum(np.where(mask, np.exp(gaps), 0)) for mask in (~chosen, chosen))
        log_p = gaps - np.where(own == 1, np.log1p(rest), np.log(rest + own))
        p, bounded = np.exp(log_p), np.maximum(log_p, np.float32(-1e30))
        entropy = -row_sum(p * bounded)
        if gradient:
            g, h = (
                f32(0) if d is None else f32(d).reshape(-1, 1)[rows]
                for d in (t.dlog_probs, t.dentropy)
            )
            dz = g * np.where(chosen, rest / (rest + own), -p) - h * p * (bounded + entropy)
            return np.where(live, dz * slopes, 0)
        at_target, is_top = row_sum(np.where(chosen, log_p, 0)), z.argmax(-1)[:, None] == target
        found = (at_target, entropy, z.mean(-1, keepdims=True), np.log(row_sum(p * p)), is_top)
        for name, values in zip(self.results, found, strict=True):
            if (out := getattr(t, name)) is not None:
                out.flat[rows] = np.where(live, values, 0)
        if t.stats is not None:  # the host needs none
            t.stats[...] = 0
        return z


def fused_linear_log_probs(
    x: Array,
    weight: Array,
    target: Array,
    bias: Array | None = None,
    *,
    temperature: float = 1.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    return_entropy: bool = False,
    return_metrics: bool = False,
    max_scratch_bytes: int | None = None,
    compute_dtype: Any = None,
) -> Any:
    """Each token's log-probability under a linear head. The logits are never all in memory.

        z = softcap * tanh((x @ weight.T + bias) * logit_scale / softcap) / temperature
        log_probs = log_softmax(z)[target]

    Gradients flow through the log-probabilities and the entropy. With backward it costs four
    products, or three if `weight` is frozen.

    Args:
        x: Shape (..., hidden).
        weight: Shape (classes, hidden).
        target: int64 or int32, shaped like the leading axes of `x`.
        bias: Shape (classes,). A class with -inf is left out.
        softcap: None for no cap.
        ignore_index: A token with this target gets zeros, and passes on no gradient.
        return_entropy: Whether to give each token's entropy too.
        return_metrics: Whether to give the other fields of `LogProbs`, which have no gradient.
        max_scratch_bytes: The most that logits may take at once. By default 512 MiB.
        compute_dtype: The dtype of the products, to which they are rounded. By default that of
            torch's autocast, or else that of `x`, which `weight` must then have too.

    Returns:
        A float32 array shaped like `target`, or with either `return_` option a `LogProbs`.

    Example:
        >>> x, weight = np.float32([[1.0]]), np.log(np.float32([[1], [3]]))
        >>> np.exp(fused_linear_log_probs(x, weight, np.array([1]))).round(4)
        array([0.75], dtype=float32)
    """
    options = FusedLinearLogProbs.options(
        temperature=temperature,
        logit_scale=logit_scale,
        softcap=softcap,
        ignore_index=ignore_index,
        return_entropy=return_entropy,
        return_metrics=return_metrics,
        max_scratch_bytes=max_scratch_bytes,
        compute_dtype=dtype_name(compute_dtype),
    )
    found = call(FusedLinearLogProbs, (x, weight, target, bias), options)
    return LogProbs(*found[:5]) if return_entropy or return_metrics else found[0]


fused_linear_log_probs_forward, fused_linear_log_probs_backward = explicit(
    FusedLinearLogProbs, fused_linear_log_probs
)
