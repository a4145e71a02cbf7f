"""Cross entropy of a linear head, without its logits."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from corekernels.ops.shared.copy import padded, unpadded
from corekernels.ops.shared.host import Floats
from corekernels.ops.shared.rows import column_sum
from corekernels.runtime import checks
from corekernels.runtime.backend import call
from corekernels.runtime.gradients import explicit
from corekernels.runtime.op import Arrays, Outputs, Run
from corekernels.runtime.plan import Device, Plan
from corekernels.runtime.views import Array, Spec, View, dtype_name, numpy_dtype

from .divisor import split_divisor
from .fused_linear import FusedLinear, Pairs
from .held_chunk import Held, HeldProduct
from .label_loss import LabelLoss, loss_or_result
from .live_rows import LiveRows


@dataclass(frozen=True)
class FusedLinearCrossEntropy(FusedLinear, LabelLoss):
    max_scratch_bytes: int | None
    compute_dtype: str | None
    accumulate_in_float32: bool

    name = "fused_linear_cross_entropy"
    inputs = ("x", "weight", "target", "bias", "class_weight", "divisor")
    optional = ("bias", "class_weight", "divisor")
    row_wise = ("x", "target")
    class_wise = ("weight", "bias")
    heads = (("x", "weight"),)
    differentiable = ("x", "weight", "bias")
    early = ("early_x", "early_weight", "early_bias", "unscale")
    extras = ("norms", "stats", *early)
    saves = ("x", "weight", "target", "bias", "class_weight", "norms", "stats")

    def check(self, t: Arrays) -> Outputs:
        self.check_heads(t)
        classes = t.weight.shape[0]
        checks.array("bias", t.bias, shape=(classes,), why="to match the rows of weight")
        outputs = self.check_labels(t, t.x.shape[:-1], classes, "x")
        return outputs if self.reduction == "none" else {**outputs, **self.early_specs(t)}

    def eager_extras(self, device: Device, t: Arrays) -> Outputs:
        """In bfloat16 there is nothing to unscale, so that extra is free to hold a chunk."""
        narrow = t.early_weight and t.early_weight.dtype == t.x.dtype == "bfloat16"
        x, chunks = t.x.merged(keep=1), self.chunks(t)
        if not (narrow and chunks and x.ndim == 2 and self.max_scratch_bytes is None):
            return {}
        if not LiveRows.suits(device, x, t.weight, chunks[0].stop):
            return {}
        held = {"unscale": Held.spec(chunks[0].stop, *t.weight.shape)}
        return held if len(chunks) > 1 else {**held, "early_weight": None}

    @classmethod
    def finish(
        cls,
        run: Run,
        early: Sequence[Array],
        grads: Sequence[Array],
        wants: Sequence[Spec | None],
        in_place: bool,
    ) -> Sequence[Array]:
        early_x, sums, early_bias, held = early
        if not (held.shape and wants[1]):
            return super().finish(run, early, grads, wants, in_place)
        dx, _, dbias = super().finish(
            run, (early_x, None, early_bias, None), grads, (wants[0], None, wants[2]), in_place
        )
        out = (sums,) if in_place and sums is not None else ()
        (dweight,) = run(HeldProduct.forward_stage, (held, grads[0], sums, *out), wants[1].shape)
        return dx, dweight, dbias

    def forward(self, p: Plan, t: Arrays) -> None:
        t.held = Held.of(t.unscale, t.x.shape[-1]) if t.unscale and t.unscale.ndim else None
        t.unscale = t.held.unscale if t.held else t.unscale
        self.begin(p, t, t.weight.shape[0], prescale=self.product_dtype(t) == "float16")
        self.walk_forward(p, t)
        self.end(p, t)

    def walk_rows(
        self, p: Plan, t: Arrays, pairs: Pairs, chunks: list[slice], *gradients: View | None
    ) -> None:
        (x, weight), (dx, dweight, dbias) = pairs[0], gradients
        height, classes = chunks[0].stop if chunks else 0, weight.shape[0]
        if not LiveRows.suits(p.device, x, weight, height):
            return super().walk_rows(p, t, pairs, chunks, *gradients)
        held, trains = t.held, t.unscale is not None
        chunk = held.x if held else p.empty((height, x.shape[1]), x.dtype)
        count = held.live if held else p.empty((1,), "int32")
        live = LiveRows(p, x, weight, t.target, self.ignore_index, chunk, count)
        plain = x.dtype == "bfloat16" and self._plain(t)
        if plain and not trains:
            for rows in chunks:
                live.losses(rows, None, self.term_arguments(t, classes))
            return
        scratch = (
            unpadded(p, held.padded, classes) if held else padded(p, (height, classes), x.dtype)
        )
        for at, rows in enumerate([*chunks[1:], chunks[0]] if held else chunks):
            logits, factors = scratch[: rows.stop - rows.start], None
            if plain:
                factors = live.losses(rows, logits, self.term_arguments(t, classes))
            else:
                live.logits(rows, logits)
                dlogits = logits if trains else None
                self.launch_window(p, t, logits, dlogits, classes, (rows.start, 0), live.order)
            if dx:
                live.dx(rows, logits, factors, dx.reshape(*x.shape))
            if dweight and not (held and rows is chunks[0]):
                # With a factor, though it is 1, this compiles the kernel that `finish` runs.
                sums, factor = (dweight, held and held.unscale) if at else (None, None)
                live.dweight(rows, logits, dweight, sums, factor)
            if dbias:
                column_sum(p, logits, dbias, accumulate=at > 0)

    def _plain(self, t: Arrays) -> bool:
        """Whether the loss needs no more of a row than its log-sum-exp and its target's logit."""
        argmax = self.return_token_accuracy or self.return_predicted_tokens
        bent = t.bias is not None or self.softcap is not None or not 1e-6 <= self.logit_scale <= 1e6
        return not (argmax or bent or self.label_smoothing)

    def launch_logits(
        self, p: Plan, t: Arrays, logits: list[View], gradient: bool, corner: tuple[int, int]
    ) -> None:
        dlogits = logits[0] if gradient else None
        self.launch_window(p, t, logits[0], dlogits, t.weight.shape[0], corner)

    def forward_numpy(self, t: Arrays) -> None:
        self.begin_numpy(t, t.weight.shape[0])
        self.walk_numpy(t, "early_")
        self.end_numpy(t)

    def logits_numpy(self, t: Arrays, logits: list[Floats], rows: slice, gradient: bool) -> Floats:
        return self.rows_numpy(t, logits[0], numpy_dtype(self.product_dtype(t)), rows, gradient)


def fused_linear_cross_entropy(
    x: Array,
    weight: Array,
    target: Array,
    bias: Array | None = None,
    *,
    class_weight: Array | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    lse_square_scale: float = 0.0,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    divisor: float | Array | None = None,
    token_scaling: bool = False,
    return_z_loss: bool = False,
    return_token_accuracy: bool = False,
    return_predicted_tokens: bool = False,
    max_scratch_bytes: int | None = None,
    compute_dtype: Any = None,
    accumulate_in_float32: bool = False,
) -> Array:
    """`cross_entropy(x @ weight.T + bias, target)`, holding only a chunk of the logits at a time.

    Labels are not shifted. Only the gradients that will be asked for are computed.

    Args:
        x: Shape (..., hidden).
        weight: Shape (classes, hidden).
        target: Shape (...), int64 or int32.
        bias: Shape (classes,).
        token_scaling: Multiply each row's loss by its target's probability, held constant.
        max_scratch_bytes: The most logits to hold, at least one row. The default is 512 MiB, or
            more where that takes less memory than a float32 copy of the weight would. With a
            limit that needs such a copy and has no room for it, backward recomputes the logits.
            Only without a limit may the last logits be held until backward.
        compute_dtype: The dtype of the products and logits. By default that of torch's autocast,
            or else of `x`, which `weight` must then share.
        accumulate_in_float32: Always sum the weight's gradient over chunks in float32. By default
            a bfloat16 one is summed in bfloat16 over up to four chunks.

    The other options and the result are those of `cross_entropy`.

    Example:
        >>> x, weight = np.ones((2, 3), "float32"), np.ones((4, 3), "float32")
        >>> fused_linear_cross_entropy(x, weight, np.int64([0, 3]))  # log(4)
        array(1.3862944, dtype=float32)
    """
    on_device, fixed = split_divisor(divisor)
    arrays = (x, weight, target, bias, class_weight, on_device)
    options = FusedLinearCrossEntropy.options(
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
        lse_square_scale=lse_square_scale,
        softcap=softcap,
        logit_scale=logit_scale,
        fixed_divisor=fixed,
        token_scaling=token_scaling,
        return_z_loss=return_z_loss,
        return_token_accuracy=return_token_accuracy,
        return_predicted_tokens=return_predicted_tokens,
        max_scratch_bytes=max_scratch_bytes,
        compute_dtype=dtype_name(compute_dtype),
        accumulate_in_float32=accumulate_in_float32,
    )
    return loss_or_result(call(FusedLinearCrossEntropy, arrays, options))


fused_linear_cross_entropy_forward, fused_linear_cross_entropy_backward = explicit(
    FusedLinearCrossEntropy, fused_linear_cross_entropy
)
