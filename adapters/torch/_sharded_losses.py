"""Cross entropy from a head whose classes are spread over ranks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from corekernels.ops.losses.head_shard import _head_shard
from corekernels.runtime.checks import SMALLEST_NORMAL
from corekernels.runtime.op import Arrays
from corekernels.runtime.views import Array

from ._mesh import Cut


def with_a_sharded_head(
    cut: Cut, classes: int, op: Any, t: Arrays, on_target: Tensor, divisors: Sequence[Array]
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
        scale = scale + _zero_unless_bad_divisor(cut, op, t, live)
    loss, z_loss = (loss * scale / d).where(live, 0), (z_loss * scale / n).where(live, 0)
    return (loss + z_loss).float(), z_loss.float(), predicted


def _zero_unless_bad_divisor(cut: Cut, op: Any, t: Arrays, live: Tensor) -> Tensor:
    """The op's own verdict, from the loss of one token over one class: NaN and a report."""
    zero, target = t.x.new_zeros(1, 1), live.any().long().reshape(1) - 1
    token = {"x": zero, "weight": zero, "target": target, "bias": None, "class_weight": None}
    return cut.run(op, t, **token, ignore_index=-1, reduction="sum")[0].detach()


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
