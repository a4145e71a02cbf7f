"""Losses whose rows or head are spread over ranks. Every rank gets the loss of the whole batch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from corekernels.ops.losses.distribution_loss import DistributionLoss
from corekernels.ops.losses.head_shard import _head_shard
from corekernels.ops.losses.label_loss import LabelLoss
from corekernels.runtime.backend import call
from corekernels.runtime.checks import SMALLEST_NORMAL
from corekernels.runtime.op import Arrays
from corekernels.runtime.views import Array

from ._mesh import Cut


def _run(op: Any, t: Arrays, **changes: Any) -> Sequence[Array]:
    """Run an op on this rank's pieces, with some of its inputs or options replaced."""
    arrays = tuple(changes.get(name, getattr(t, name)) for name in op.inputs)
    options = tuple(changes.get(name, getattr(op, name)) for name in op.__match_args__)
    return call(type(op), arrays, options)


def distribution_loss(op: DistributionLoss, t: Arrays, cut: Cut) -> Sequence[Array]:
    if op.reduction == "none" or not cut.cuts_rows:
        return _run(op, t)
    divisor, per_row = t.divisor, op.divisor_per_row(t.x.shape[-1])
    if divisor is None and per_row:
        every = t.x.new_ones(t.x.shape[:-1], dtype=torch.bool)
        live = every if t.labels is None else t.labels != op.ignore_index
        divisor = cut.sum_over_rows(live.sum()) * per_row
    return [cut.sum_over_rows(_run(op, t, divisor=divisor)[0])]


def label_loss(op: LabelLoss, t: Arrays, cut: Cut, classes: int) -> Sequence[Array]:
    """`classes` is the size of the whole head, if there is one."""
    if not cut.cuts_classes and (op.reduction == "none" or not cut.cuts_rows):
        return _run(op, t)
    live = t.target != op.ignore_index
    count = cut.sum_over_rows(live.sum())
    on_target = live.float()
    if t.class_weight is not None:  # a target out of range is the kernel's to report
        on_target = on_target * t.class_weight.detach()[t.target.clamp(0, len(t.class_weight) - 1)]
    divisors = t.divisor, t.divisor
    if t.divisor is None and op.fixed_divisor is None and op.reduction == "mean":
        weighted = count if t.class_weight is None else cut.sum_over_rows(on_target.sum())
        divisors = weighted, count

    if cut.cuts_classes:
        loss, z_loss, predicted = _with_a_sharded_head(op, t, cut, classes, on_target, divisors)
    else:
        loss, z_loss, predicted = _with_whole_rows(op, t, divisors)
    accuracy = ((predicted == t.target) & live).float() if op.return_token_accuracy else None
    z_loss = z_loss.detach() if op.return_z_loss else None
    if op.reduction != "none":
        loss = cut.sum_over_rows(loss.sum())
        z_loss = None if z_loss is None else cut.sum_over_rows(z_loss.sum())
        accuracy = None if accuracy is None else cut.sum_over_rows(accuracy.sum()) / count
    return loss, z_loss, accuracy, predicted if op.return_predicted_tokens else None


def _with_whole_rows(op: LabelLoss, t: Arrays, divisors: Sequence[Array]) -> Sequence[Array]:
    """This rank's share of the loss and of its z term, and its predictions."""
    predict = op.return_token_accuracy or op.return_predicted_tokens
    changes: dict[str, Any] = {
        "divisor": divisors[0],
        "return_token_accuracy": False,
        "return_predicted_tokens": predict,
    }
    if divisors[0] is divisors[1] or not op.lse_square_scale:
        found = _run(op, t, **changes)
        return found[0], found[1], found[3]
    # The op takes one divisor, so the z term needs a call of its own: one in which no class counts.
    changes["overwrite_logits"] = False
    found = _run(op, t, **changes, lse_square_scale=0.0)
    changes |= {"divisor": divisors[1], "class_weight": torch.zeros_like(t.class_weight)}
    z_loss = _run(op, t, **changes)[0]
    return found[0] + z_loss, z_loss, found[3]


def _with_a_sharded_head(
    op: Any, t: Arrays, cut: Cut, classes: int, on_target: Tensor, divisors: Sequence[Array]
) -> Sequence[Array]:
    """Each row's loss, z term and prediction, by the formulas of cross_entropy.cu."""
    weights = None
    if op.label_smoothing:
        given = t.class_weight
        weights = on_target.new_ones(classes) if given is None else given.detach().float()
    lse, target_z, weighted, predicted = _row_statistics(op, t, cut, classes, weights)

    loss = (1 - op.label_smoothing) * on_target * (lse - target_z)
    if weights is not None:
        loss = loss + op.label_smoothing / classes * (weights.double().sum() * lse - weighted)
    z_loss = op.lse_square_scale * lse * lse
    live = t.target != op.ignore_index
    scale = (target_z - lse).detach().exp() if op.token_scaling else 1
    fixed = 1.0 if op.fixed_divisor is None else op.fixed_divisor
    # Dividing an ignored row by 1 keeps a divisor of 0 out of the gradient.
    d, n = (torch.where(live, fixed if v is None else v.detach().reshape(()), 1) for v in divisors)
    if t.divisor is not None or fixed < SMALLEST_NORMAL:
        scale = scale + _zero_unless_bad_divisor(op, t, live)
    loss, z_loss = (loss * scale / d).where(live, 0), (z_loss * scale / n).where(live, 0)
    return (loss + z_loss).float(), z_loss.float(), predicted


def _zero_unless_bad_divisor(op: Any, t: Arrays, live: Tensor) -> Tensor:
    """The op's own verdict, from the loss of one token over one class: NaN and a report."""
    zero, target = t.x.new_zeros(1, 1), live.any().long().reshape(1) - 1
    token = {"x": zero, "weight": zero, "target": target, "bias": None, "class_weight": None}
    return _run(op, t, **token, ignore_index=-1, reduction="sum")[0].detach()


def _row_statistics(
    op: Any, t: Arrays, cut: Cut, classes: int, weights: Tensor | None
) -> Sequence[Tensor]:
    """Over all ranks' classes: each row's log-sum-exp, target logit, weighted sum and argmax."""
    last_rank = [cut.mesh.size(axis) - 1 for axis in range(cut.mesh.ndim)]
    if not cut.class_range(classes, last_rank)[1]:
        raise ValueError(f"{op.name}: weight must leave each rank a class, got {classes} in all")
    first, count = cut.class_range(classes, cut.mesh.get_coordinate())
    found = _head_shard(
        t.x,
        t.weight,
        t.target,
        t.bias,
        None if weights is None else weights[first : first + count],
        first_class=first,
        classes=classes,
        ignore_index=op.ignore_index,
        softcap=op.softcap,
        logit_scale=op.logit_scale,
        find_best=op.return_token_accuracy or op.return_predicted_tokens,
        max_scratch_bytes=op.max_scratch_bytes,
        compute_dtype=op.compute_dtype,
    )
    # One exchange, in float64, which holds class indices exactly and large logits to spare.
    own = [(t.target if part is None else part).double() for part in (*found, t.target)]
    every = cut.gather_over_classes(torch.stack(own))
    log_sum, target_z, weighted, peak, best, targets = every.unbind(1)
    agree = (targets == own[-1]).all()
    if t.x.device.type == "cpu" and not torch.compiler.is_compiling() and not agree:
        raise ValueError(f"{op.name}: target must be equal on the ranks that share a sharded head")
    lse = (peak.detach() + log_sum).logsumexp(0) * torch.where(agree, 1, torch.nan)
    predicted = best.gather(0, peak.argmax(0, keepdim=True))[0].long()
    return lse, target_z.sum(0), weighted.sum(0), predicted
