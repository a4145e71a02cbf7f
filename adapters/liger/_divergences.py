"""Liger's distillation losses. `shift_labels` only marks rows as ignored; nothing is shifted."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

import corekernels.adapters.torch as ck

from ._function import function_class

__all__ = [
    "LigerFusedLinearJSD",
    "LigerFusedLinearJSDFunction",
    "LigerJSD",
    "LigerJSDFunction",
    "LigerKLDIVLoss",
    "LigerKLDivLossFunction",
    "LigerTVDLoss",
    "LigerTVDLossFunction",
    "liger_fused_linear_jsd",
    "liger_jsd",
    "liger_kl_div",
    "liger_tvd",
]


def liger_kl_div(
    input: Tensor,
    target: Tensor,
    size_average: bool = True,
    reduce: bool = True,
    reduction: str = "mean",
    log_target: bool = False,
    eps: float = 1e-10,
) -> Tensor:
    """`kl_div`, by default over all elements. `size_average` and `reduce` are ignored."""
    return _kl_div(input, target, reduction, log_target, eps)


def _kl_div(
    y_pred: Tensor,
    y_true: Tensor,
    reduction: str = "batchmean",
    log_target: bool = False,
    eps: float = 1e-10,
) -> Tensor:
    return ck.kl_div(y_pred, y_true, reduction=reduction, log_target=log_target, eps=eps)


def liger_tvd(
    input: Tensor,
    target: Tensor,
    shift_labels: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
) -> Tensor:
    """`tvd`, by default over all elements."""
    return _tvd(input, target, shift_labels, reduction, ignore_index)


def _tvd(
    p: Tensor,
    q: Tensor,
    shift_labels: Tensor | None = None,
    reduction: str = "batchmean",
    ignore_index: int = -100,
) -> Tensor:
    return ck.tvd(p, q, shift_labels, reduction=reduction, ignore_index=ignore_index)


def liger_jsd(
    input: Tensor,
    target: Tensor,
    shift_labels: Tensor | None = None,
    beta: float = 0.5,
    ignore_index: int = -100,
) -> Tensor:
    """`jsd`, in the input's dtype."""
    return ck.jsd(input, target, shift_labels, beta=beta, ignore_index=ignore_index).to(input.dtype)


def liger_fused_linear_jsd(
    student_input: Tensor,
    student_weight: Tensor,
    teacher_input: Tensor,
    teacher_weight: Tensor,
    shift_labels: Tensor | None = None,
    jsd_beta: float = 0.5,
    ignore_index: int = -100,
    temperature: float = 1.0,
    accum_dtype: torch.dtype | None = None,
) -> Tensor:
    """`fused_linear_jsd`."""
    return ck.fused_linear_jsd(
        student_input,
        student_weight,
        teacher_input,
        teacher_weight,
        shift_labels,
        beta=jsd_beta,
        temperature=temperature,
        ignore_index=ignore_index,
        accumulate_in_float32=accum_dtype not in (None, student_weight.dtype),
    )


def _jsd(
    input: Tensor,
    target: Tensor,
    shift_labels: Tensor | None = None,
    beta: float = 0.5,
    ignore_index: int = -100,
    jsd_impl: str | None = None,
    jsd_mode: str | None = None,
) -> Tensor:
    """`liger_jsd`. The last two choose among Liger's kernels, and change nothing here."""
    return liger_jsd(input, target, shift_labels, beta, ignore_index)


def _fused_linear_jsd(
    student_input: Tensor,
    student_weight: Tensor,
    teacher_input: Tensor,
    teacher_weight: Tensor,
    shift_labels: Tensor | None = None,
    jsd_beta: float = 0.5,
    ignore_index: int = -100,
    temperature: float = 1.0,
    accum_dtype: torch.dtype | None = None,
    jsd_impl: str | None = None,
    jsd_mode: str | None = None,
) -> Tensor:
    """`liger_fused_linear_jsd`. The last two are ignored, as in `LigerJSDFunction`."""
    heads = (student_input, student_weight, teacher_input, teacher_weight)
    options = (jsd_beta, ignore_index, temperature, accum_dtype)
    return liger_fused_linear_jsd(*heads, shift_labels, *options)


LigerKLDivLossFunction = function_class("LigerKLDivLossFunction", _kl_div)
LigerTVDLossFunction = function_class("LigerTVDLossFunction", _tvd)
LigerJSDFunction = function_class("LigerJSDFunction", _jsd)
LigerFusedLinearJSDFunction = function_class("LigerFusedLinearJSDFunction", _fused_linear_jsd)


class LigerKLDIVLoss(torch.nn.KLDivLoss):
    """`liger_kl_div` as a module. After `eps` it takes the arguments of `torch.nn.KLDivLoss`."""

    def __init__(self, eps: float = 1e-10, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.eps = eps

    def forward(self, y_pred: Tensor, y_true: Tensor) -> Tensor:
        return _kl_div(y_pred, y_true, self.reduction, self.log_target, self.eps)


class LigerTVDLoss(torch.nn.Module):
    """`liger_tvd` as a module, by default divided by the number of rows."""

    def __init__(self, reduction: str = "batchmean", ignore_index: int = -100) -> None:
        super().__init__()
        self.reduction, self.ignore_index = reduction, ignore_index

    def forward(self, p: Tensor, q: Tensor, shift_labels: Tensor | None = None) -> Tensor:
        return _tvd(p, q, shift_labels, self.reduction, self.ignore_index)


class LigerJSD(torch.nn.Module):
    """`liger_jsd` as a module."""

    def __init__(self, beta: float = 0.5, ignore_index: int = -100) -> None:
        super().__init__()
        self.beta, self.ignore_index = beta, ignore_index

    def forward(self, log_q: Tensor, log_p: Tensor, shift_labels: Tensor | None = None) -> Tensor:
        return liger_jsd(log_q, log_p, shift_labels, self.beta, self.ignore_index)


class LigerFusedLinearJSD(torch.nn.Module):
    """`liger_fused_linear_jsd` as a module."""

    def __init__(
        self,
        jsd_beta: float = 0.5,
        ignore_index: int = -100,
        temperature: float = 1.0,
        accum_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.jsd_beta, self.ignore_index = jsd_beta, ignore_index
        self.temperature, self.accum_dtype = temperature, accum_dtype

    def forward(
        self,
        student_input: Tensor,
        student_weight: Tensor,
        teacher_input: Tensor,
        teacher_weight: Tensor,
        shift_labels: Tensor | None,
    ) -> Tensor:
        heads = (student_input, student_weight, teacher_input, teacher_weight)
        options = (self.jsd_beta, self.ignore_index, self.temperature, self.accum_dtype)
        return liger_fused_linear_jsd(*heads, shift_labels, *options)
