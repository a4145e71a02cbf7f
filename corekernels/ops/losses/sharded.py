"""Losses whose rows are spread over devices. Every device gets the loss of the whole batch.

The arrays are torch's or JAX's, so only what both have is used.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from corekernels.runtime.op import Arrays
from corekernels.runtime.pieces import Pieces
from corekernels.runtime.views import Array

if TYPE_CHECKING:
    from .distribution_loss import DistributionLoss
    from .label_loss import LabelLoss


def distribution_loss(op: DistributionLoss, t: Arrays, pieces: Pieces) -> Sequence[Array]:
    if op.reduction == "none" or not pieces.cuts_rows:
        return pieces.run(op, t)
    divisor, per_row = t.divisor, op.divisor_per_row(t.x.shape[-1])
    if divisor is None and per_row:
        every = t.x[..., :0].sum(-1) == 0  # true for each row, at no cost
        live = every if t.labels is None else t.labels != op.ignore_index
        divisor = pieces.constant(pieces.sum_over_rows(live.sum())) * float(per_row)
    return [pieces.sum_over_rows(pieces.run(op, t, divisor=divisor)[0])]


def label_loss(op: LabelLoss, t: Arrays, pieces: Pieces) -> Sequence[Array]:
    if pieces.over_classes is None and (op.reduction == "none" or not pieces.cuts_rows):
        return pieces.run(op, t)
    total, live = pieces.sum_over_rows, t.target != op.ignore_index
    count, on_target = total(live.sum()), pieces.constant(live)
    if t.class_weight is not None:  # a target out of range is the kernel's to report
        weights = pieces.constant(t.class_weight)
        on_target = on_target * weights[t.target.clip(0, len(weights) - 1)]
    divisors = t.divisor, t.divisor
    if t.divisor is None and op.fixed_divisor is None and op.reduction == "mean":
        divisors = count if t.class_weight is None else total(on_target.sum()), count

    if pieces.over_classes is None:
        loss, z_loss, predicted = _with_whole_rows(op, t, pieces, divisors)
    else:
        loss, z_loss, predicted = pieces.over_classes(op, t, on_target, divisors)
    accuracy = pieces.constant((predicted == t.target) & live) if op.return_token_accuracy else None
    z_loss = pieces.constant(z_loss) if op.return_z_loss else None
    if op.reduction != "none":
        loss = total(loss.sum())
        z_loss = None if z_loss is None else total(z_loss.sum())
        accuracy = None if accuracy is None else total(accuracy.sum()) / pieces.constant(count)
    return loss, z_loss, accuracy, predicted if op.return_predicted_tokens else None


def _with_whole_rows(
    op: LabelLoss, t: Arrays, pieces: Pieces, divisors: Sequence[Array]
) -> Sequence[Array]:
    """This device's share of the loss and of its z term, and its predictions."""
    predict = op.return_token_accuracy or op.return_predicted_tokens
    changes: dict[str, Any] = {
        "divisor": divisors[0],
        "return_token_accuracy": False,
        "return_predicted_tokens": predict,
    }
    if divisors[0] is divisors[1] or not op.lse_square_scale:
        found = pieces.run(op, t, **changes)
        return found[0], found[1], found[3]
    # The op takes one divisor, so the z term needs a call of its own: one in which no class counts.
    changes["overwrite_logits"] = False
    found = pieces.run(op, t, **changes, lse_square_scale=0.0)
    changes |= {"divisor": divisors[1], "class_weight": pieces.constant(t.class_weight) * 0}
    z_loss = pieces.run(op, t, **changes)[0]
    return found[0] + z_loss, z_loss, found[3]
