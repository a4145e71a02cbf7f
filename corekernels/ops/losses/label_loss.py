"""The mathematics of cross entropy, shared by the plain and the fused linear op."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from corekernels.ops.losses import sharded
from corekernels.ops.shared.host import Floats, f32, put, rounded, row_sum
from corekernels.ops.shared.row_totals import spans, total
from corekernels.ops.shared.rows import Mode, launch_rows
from corekernels.runtime import checks
from corekernels.runtime.index_errors import OutOfBoundsError
from corekernels.runtime.op import Arrays, Op
from corekernels.runtime.pieces import Pieces
from corekernels.runtime.plan import Plan
from corekernels.runtime.source import kernels
from corekernels.runtime.views import INDICES, Array, Spec, View

from .divisor import BAD_DIVISOR, check_divisor, host_divisor

_kernel = kernels(__file__, "cross_entropy.cu")

MAX_CLASSES = 2**32 - 1
BAD_TARGET = "target {} is out of bounds for the number of classes"
_OVER_D, _OVER_D_PRIME, _WEIGHT_SUM, _LIVE_ROWS, _PRESCALE = range(5)  # as in label_terms.cuh
_TERMS = ("loss", "z_loss", "token_accuracy")


class CrossEntropyResult(NamedTuple):
    """A cross entropy with its metrics. Those not asked for are None; none has a gradient."""

    loss: Array
    z_loss: Array | None
    """The part of the loss that `lse_square_scale` adds, reduced like the loss."""
    token_accuracy: Array | None
    """Hits over live rows (NaN if there are none), or 1 or 0 for each row under "none"."""
    predicted_tokens: Array | None
    """Each row's int64 argmax, the lowest on ties; -1 for an ignored row."""


def loss_or_result(found: Sequence[Array]) -> Array | CrossEntropyResult:
    if found[1] is None and found[2] is None and found[3] is None:
        return found[0]
    return CrossEntropyResult(*found[:4])


def live_targets(target: Array, ignore_index: int, classes: int) -> Array:
    """The host's targets that are not ignored. Raises if one is out of range."""
    live = target[target != ignore_index]
    if (bad := live[(live < 0) | (live >= classes)]).size:
        raise OutOfBoundsError(BAD_TARGET.format(bad[0]))
    return live


@dataclass(frozen=True)
class LabelLoss(Op):
    ignore_index: int
    reduction: str
    label_smoothing: float
    lse_square_scale: float
    softcap: float | None
    logit_scale: float
    fixed_divisor: float | None
    token_scaling: bool
    return_z_loss: bool
    return_token_accuracy: bool
    return_predicted_tokens: bool

    results = (*_TERMS, "predicted_tokens")
    metrics = results[1:]
    reads_indices = True

    def check_labels(
        self, t: Arrays, rows: tuple[int, ...], classes: int, of: str
    ) -> dict[str, Any]:
        checks.array(
            "target", t.target, dtypes=INDICES, shape=rows, why=f"to match the rows of {of}"
        )
        checks.array("class_weight", t.class_weight, shape=(classes,), why="to match the classes")
        check_divisor(t.divisor, self.fixed_divisor)
        checks.number("the number of classes", classes, least=1, most=MAX_CLASSES)
        checks.one_of("reduction", self.reduction, ("mean", "sum", "none"))
        checks.number("label_smoothing", self.label_smoothing, least=0, most=1)
        checks.number("lse_square_scale", self.lse_square_scale, least=0)
        checks.number("softcap", self.softcap, above=0)
        term = Spec(rows if self.reduction == "none" else (), "float32")
        return {
            "loss": term,
            "z_loss": term if self.return_z_loss else None,
            "token_accuracy": term if self.return_token_accuracy else None,
            "predicted_tokens": Spec(rows, "int64") if self.return_predicted_tokens else None,
            "norms": Spec((5,), "float32"),
            "stats": Spec((math.prod(rows), 3), "float32"),
        }

    def on_pieces(self, t: Arrays, pieces: Pieces) -> Sequence[Array]:
        return sharded.label_loss(self, t, pieces)

    def _counts_divisor(self, t: Arrays) -> bool:
        return self.reduction == "mean" and t.divisor is None and self.fixed_divisor is None

    def _divisor(self) -> float:
        return 1.0 if self.fixed_divisor is None else self.fixed_divisor

    def begin(self, p: Plan, t: Arrays, classes: int, prescale: bool = False) -> None:
        """Find the batch's divisors, and make room for the rows' terms."""
        t.norms = t.norms or p.empty((5,), "float32")
        parts, span = spans(t.target.size)
        counting: dict[str, Any] = {
            "shared": 2048,
            "target": t.target.merged(),
            "class_weight": t.class_weight,
            "counts": p.empty((parts, 2), "float32") if parts > 1 else None,
            "flag": p.error_flag(BAD_TARGET),
            "rows": t.target.size,
            "classes": classes,
            "ignore_index": self.ignore_index,
        }
        if parts > 1:
            p.launch(_kernel("cross_entropy_counts"), parts, 1024, span=span, **counting)
        p.launch(
            _kernel("cross_entropy_norms"),
            1,
            1024,
            **counting,
            divisor=t.divisor and t.divisor.merged(),
            divisor_flag=p.error_flag(BAD_DIVISOR),
            norms=t.norms,
            unscale=getattr(t, "unscale", None),
            fixed_divisor=self._divisor(),
            scale=self.logit_scale,
            MEAN=self._counts_divisor(t),
            PRESCALE=prescale,
            z_scale=self.lse_square_scale,
        )
        t.terms = [getattr(t, name) for name in _TERMS]
        if self.reduction != "none":
            t.terms = [out and p.empty((t.target.size,), "float32") for out in t.terms]

    def end(self, p: Plan, t: Arrays) -> None:
        """Reduce the rows' terms."""
        for name, terms in zip(_TERMS, t.terms, strict=True):
            if terms and self.reduction != "none":
                divisor = t.norms[_LIVE_ROWS] if name == "token_accuracy" else None
                total(p, terms, getattr(t, name), divisor)

    def launch_window(
        self,
        p: Plan,
        t: Arrays,
        logits: View,
        dlogits: View | None,
        classes: int,
        corner: tuple[int, int] = (0, 0),
        order: View | None = None,
    ) -> None:
        """Work on the logits that start at `corner`: forward whole rows, backward any window."""
        forward = hasattr(t, "loss")
        outputs = (t.terms[2], t.predicted_tokens) if forward else (None, None)
        hit, predicted = (out and out.merged() for out in outputs)
        columns = slice(corner[1], corner[1] + logits.shape[-1])
        bias = getattr(t, "bias", None)
        mode: Mode = "split" if not forward else "hold" if dlogits else "stream"
        smoothed = t.class_weight if self.label_smoothing else None
        launch_rows(
            p,
            _kernel("cross_entropy"),
            logits,
            mode=mode,
            parameters={
                "bias": bias and bias[columns],
                "smoothing_weight": smoothed and smoothed[columns],
            },
            logits=logits.read_only(),
            dlogits=dlogits,
            target=t.target.merged(),
            dloss=None if forward else t.dloss.broadcast_to(t.target.shape).merged(),
            hit=hit,
            predicted=predicted,
            order=order,
            first_row=corner[0],
            first_class=corner[1],
            softcap=self.softcap or 0.0,
            inverse_softcap=1 / (self.softcap or 1),
            LOSS=forward,
            LIVE_ONLY=bool(order and not t.early_bias),
            SCALED=self.logit_scale != 1,
            SOFTCAP=self.softcap is not None,
            SMOOTH=self.label_smoothing > 0,
            ARGMAX=bool(hit or predicted),
            **self.term_arguments(t, classes),
        )

    def term_arguments(self, t: Arrays, classes: int) -> dict[str, Any]:
        """Those of a kernel that uses label_terms.cuh."""
        loss, z_loss = t.terms[:2] if hasattr(t, "loss") else (None, None)
        return {
            "loss": loss and loss.merged(),
            "z_loss": z_loss and z_loss.merged(),
            "stats": t.stats and t.stats[:, 0],
            "norms": t.norms,
            "class_weight": t.class_weight,
            "classes": classes,
            "ignore_index": self.ignore_index,
            "scale": self.logit_scale,
            "smoothing": self.label_smoothing,
            "smoothing_each": self.label_smoothing / classes,
            "z_scale": self.lse_square_scale,
            "TOKEN_SCALING": self.token_scaling,
        }

    def begin_numpy(self, t: Arrays, classes: int) -> None:
        live = live_targets(t.target, self.ignore_index, classes)
        weights = np.broadcast_to(f32(t.class_weight, 1), classes)
        divisors = f32([weights[live].sum(dtype=np.float64), live.size])
        if not self._counts_divisor(t):
            divisors[:] = host_divisor(t.divisor, self._divisor(), live.size > 0)
        t.norms = np.empty(5, np.float32) if t.norms is None else t.norms
        t.norms[:] = *(1 / divisors if live.size else (0, 0)), weights.sum(), live.size, 1
        put(t.stats, 0)  # this path finds them again
        t.terms = np.zeros((3, t.target.size), np.float32)
        t.argmax = np.empty(t.target.size, np.int64)

    def end_numpy(self, t: Arrays) -> None:
        terms = t.terms.reshape(3, *t.target.shape)
        if self.reduction != "none":
            terms = t.terms.sum(-1, np.float64) / f32([1, 1, t.norms[_LIVE_ROWS]])
        for name, values in zip(_TERMS, terms, strict=True):
            put(getattr(t, name), values)
        put(t.predicted_tokens, t.argmax.reshape(t.target.shape))

    def rows_numpy(self, t: Arrays, z: Floats, dtype: Any, rows: slice, gradient: bool) -> Floats:
        """Work on the float32 logits z of some rows, and return their gradient if asked."""
        if (bias := getattr(t, "bias", None)) is not None:
            z = rounded(z + f32(bias), dtype if bias.dtype == dtype else np.float32)
        z *= np.float32(self.logit_scale)
        if self.softcap:
            z = self.softcap * np.tanh(z / np.float32(self.softcap))
        target, classes = t.target.flat[rows][:, None], z.shape[-1]
        live = target != self.ignore_index
        y, weights = np.where(live, target, 0), np.broadcast_to(f32(t.class_weight, 1), classes)
        over_d, over_d_prime, weight_sum = t.norms[[_OVER_D, _OVER_D_PRIME, _WEIGHT_SUM]]

        peak = z.max(-1, keepdims=True)
        p = np.exp(z - peak)
        exp_sum = row_sum(p)
        lse, surprise = (
            peak + np.log(exp_sum),
            peak - np.take_along_axis(z, y, -1) + np.log(exp_sum),
        )
        scale = np.exp(-surprise) if self.token_scaling else np.float32(1)
        hard = (1 - self.label_smoothing) * weights[y] * over_d
        soft, square = self.label_smoothing / classes * over_d, self.lse_square_scale * over_d_prime

        if hasattr(t, "loss"):
            z_loss = square * lse * lse if square else 0 * hard
            spread = soft * row_sum(weights * (lse - z)) if soft else 0
            best = z.argmax(-1, keepdims=True)
            terms = (hard * surprise + spread + z_loss) * scale, z_loss * scale, best == y
            t.terms[:, rows] = np.where(live, terms, 0)[..., 0]
            t.argmax[rows] = np.where(live, best, -1)[:, 0]
        if not gradient:
            return p
        p *= (hard + soft * weight_sum + 2 * square * lse) / exp_sum
        np.put_along_axis(p, y, np.take_along_axis(p, y, -1) - hard, -1)
        if soft:
            p -= soft * weights
        if self.softcap:
            p *= 1 - (z / np.float32(self.softcap)) ** 2
        incoming = np.broadcast_to(f32(getattr(t, "dloss", None), 1), t.target.shape)
        p *= incoming.flat[rows][:, None] * scale * np.float32(self.logit_scale)
        p[~live[:, 0]] = 0
        return p
