"""Cross entropy of logits that the caller holds."""

from __future__ import annotations

from dataclasses import dataclass

from corekernels.ops.shared.host import Floats, f32, put
from corekernels.runtime import checks
from corekernels.runtime.backend import call
from corekernels.runtime.gradients import explicit
from corekernels.runtime.op import Arrays, Outputs
from corekernels.runtime.plan import Plan
from corekernels.runtime.views import Array

from .divisor import split_divisor
from .label_loss import LabelLoss, loss_or_result


@dataclass(frozen=True)
class CrossEntropy(LabelLoss):
    overwrite_logits: bool

    name = "cross_entropy"
    inputs = ("logits", "target", "class_weight", "divisor")
    optional = ("class_weight", "divisor")
    row_wise = ("logits", "target")
    differentiable = ("logits",)
    extras = ("norms", "stats")
    saves = ("logits", "target", "class_weight", *extras)

    def overwrites(self) -> tuple[str, ...]:
        return ("logits",) if self.overwrite_logits else ()

    def check(self, t: Arrays) -> Outputs:
        checks.array("logits", t.logits, axes="..., classes")
        return self.check_labels(t, t.logits.shape[:-1], t.logits.shape[-1], "logits")

    def forward(self, p: Plan, t: Arrays) -> None:
        classes = t.logits.shape[-1]
        self.begin(p, t, classes)
        self.launch_window(p, t, t.logits[None], None, classes)
        self.end(p, t)

    def backward(self, p: Plan, t: Arrays) -> None:
        self.launch_window(p, t, t.logits[None], t.dlogits[None], t.logits.shape[-1])

    def _all_rows(self, t: Arrays, gradient: bool) -> Floats:
        z = f32(t.logits).reshape(-1, t.logits.shape[-1])
        return self.rows_numpy(t, z, t.logits.dtype, slice(None), gradient)

    def forward_numpy(self, t: Arrays) -> None:
        self.begin_numpy(t, t.logits.shape[-1])
        self._all_rows(t, gradient=False)
        self.end_numpy(t)

    def backward_numpy(self, t: Arrays) -> None:
        put(t.dlogits, self._all_rows(t, gradient=True).reshape(t.logits.shape))


def cross_entropy(
    logits: Array,
    target: Array,
    *,
    class_weight: Array | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    lse_square_scale: float = 0.0,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    divisor: float | Array | None = None,
    return_z_loss: bool = False,
    return_token_accuracy: bool = False,
    return_predicted_tokens: bool = False,
    overwrite_logits: bool = False,
) -> Array:
    """Softmax cross entropy against class indices. For each row whose target y is not ignored:

        z = softcap * tanh(logits * logit_scale / softcap),  L = logsumexp(z),  e = label_smoothing
        loss = ((1 - e) * w[y] * (L - z[y]) + e * mean(w * (L - z))) / D
               + lse_square_scale * L**2 / n

    Under "mean", n is the number of such rows and D the sum of their w[y]; otherwise both are 1.
    If every row is ignored, the loss and its gradient are 0.

    Args:
        logits: Shape (..., classes). Off the target they may be -inf, unless labels are smoothed.
        target: Shape (...), int64 or int32. For one out of range, see `check_errors`.
        class_weight: w, of shape (classes,). By default ones.
        ignore_index: A target that marks padding. Such a row is never read.
        reduction: "mean" and "sum" add up the rows; "none" keeps one loss for each.
        softcap: None leaves out the tanh.
        divisor: Replaces D and n under any reduction, as gradient accumulation needs. A number,
            or an array of one element on the device. It may be 0 only if every row is ignored.
        return_z_loss, return_token_accuracy, return_predicted_tokens: Ask for metrics.
        overwrite_logits: Lets backward write the gradient over the logits, which saves an array
            of their size. Backward can then run only once.

    Returns:
        The float32 loss, or a `CrossEntropyResult` if a metric was asked for.

    Example:
        >>> cross_entropy(np.zeros((2, 4), "float32"), np.int64([3, -100]))  # log(4)
        array(1.3862944, dtype=float32)
    """
    on_device, fixed = split_divisor(divisor)
    options = CrossEntropy.options(
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
        lse_square_scale=lse_square_scale,
        softcap=softcap,
        logit_scale=logit_scale,
        fixed_divisor=fixed,
        token_scaling=False,
        return_z_loss=return_z_loss,
        return_token_accuracy=return_token_accuracy,
        return_predicted_tokens=return_predicted_tokens,
        overwrite_logits=overwrite_logits,
    )
    return loss_or_result(call(CrossEntropy, (logits, target, class_weight, on_device), options))


cross_entropy_forward, cross_entropy_backward = explicit(CrossEntropy, cross_entropy)
