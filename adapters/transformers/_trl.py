"""The head that TRL's trainers give a model, with our log-probabilities in place of theirs.

Those come from a private function of TRL's, so a probe checks it first.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import types
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

import corekernels as ck

from ._binding import supported
from ._linears import autocast_dtype
from ._methods import TRL
from ._probes import numbers, require_same, trial
from ._reading import reading
from ._watch import Forward, Unrecognised, cells_holding, layers_of, package_of

_FUNCTION = "_ChunkedLogProbFunction"
_METRICS = ("log_sum_sq_probs", "mean_logits", "is_top1")


class _LogProbs:
    """Has the `apply` of TRL's function."""

    def __init__(self, stock: Any) -> None:
        self.stock = stock

    def apply(self, *args: Any) -> Sequence[Tensor | None]:
        x, weight, bias, target, temperature, _, softcap, scale, outputs, *ids = args
        sharded = any(hasattr(t, "ds_id") for t in (weight, bias))  # by DeepSpeed
        usual = all(each is None for each in ids) and min(temperature, scale) > 0
        if sharded or not (usual and supported(x, weight, bias)):
            return self.stock.apply(*args)
        found = ck.fused_linear_log_probs(
            x,
            weight,
            target,
            bias,
            temperature=temperature,
            logit_scale=scale,
            softcap=softcap,
            return_entropy=True,
            return_metrics=not set(_METRICS).isdisjoint(outputs),
            compute_dtype=autocast_dtype(x) or x.dtype,
        )
        is_top = found.is_top.bool() if "is_top1" in outputs else None
        rest = zip(
            ("entropy", *_METRICS),
            (found.entropy, found.log_sum_squares, found.mean_logit, is_top),
            strict=True,
        )
        return found.log_probs, *(each if name in outputs else None for name, each in rest), None


def _check(stock: Any) -> None:
    def run(function: Any) -> Any:
        arrays = [
            each.clone().requires_grad_()
            for each in (numbers(4, 8), numbers(5, 8).flip(1), numbers(5))
        ]
        options = (0.7, 2, 3.0, 1.5, ("entropy", *_METRICS), None, None)
        with torch.enable_grad():
            found = function.apply(*arrays, torch.tensor([0, 4, 1, 2]), *options)
            return found, torch.autograd.grad((found[0] * found[1]).sum(), arrays)

    require_same(run(_LogProbs(stock)), run(stock), 1e-4)


def head_of(model: Any) -> Any:
    """The forward that TRL has given this model, if it has."""
    own = layers_of(vars(model).get("forward") if isinstance(model, PreTrainedModel) else None)
    return next((function for function in own if package_of(function) == "trl"), None)


def _around(theirs: Forward, ours: Forward) -> Forward:
    @functools.wraps(theirs)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (
            not (kwargs.get("fused_lm_head") and vars(self).get(TRL))
            or torch.compiler.is_compiling()
        ):
            return theirs(self, *args, **kwargs)
        with reading(self.base_model, kwargs.get("labels"), kwargs, unseen=True):
            return ours(self, *args, **kwargs)

    return forward


def _holder(own: Any, theirs: Forward) -> Any:
    """The innermost of accelerate's wrappers for mixed precision, or None if there are none."""
    outer = list(itertools.takewhile(lambda each: each is not theirs, layers_of(own)))
    usual = inspect.ismethod(own) and all(package_of(f) in ("accelerate", "torch") for f in outer)
    if not usual or (outer and not cells_holding(outer[-1], theirs)):
        raise Unrecognised("something has wrapped TRL's forward; patch the trainer before that")
    return outer[-1] if outer else None


def _with_our_function(theirs: Any) -> Forward:
    stock = theirs.__globals__.get(_FUNCTION)
    if stock is None or _FUNCTION not in theirs.__code__.co_names:
        raise Unrecognised(f"this version of TRL does not call {_FUNCTION}")
    try:
        with trial():
            _check(stock)
    except Unrecognised as error:
        raise Unrecognised(f"TRL's {_FUNCTION} has changed: {error}") from error
    scope = theirs.__globals__ | {_FUNCTION: _LogProbs(stock)}
    ours = types.FunctionType(theirs.__code__, scope, None, theirs.__defaults__, theirs.__closure__)
    ours.__kwdefaults__ = theirs.__kwdefaults__
    return _around(theirs, ours)


def fuse_head(model: Any) -> None:
    own, theirs = vars(model)["forward"], head_of(model)
    if not any(getattr(each, "__globals__", None) is globals() for each in layers_of(own)):
        holder, ours = _holder(own, theirs), _with_our_function(theirs)
        if holder is None:
            model.forward = types.MethodType(ours, model)
        else:  # as for a reference model, which a trainer prepares when it is made
            for cell in cells_holding(holder, theirs):
                cell.cell_contents = holder.__wrapped__ = ours
    vars(model)[TRL] = True
