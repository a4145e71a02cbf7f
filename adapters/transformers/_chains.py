"""Runs a chain of ops as one autograd node, and holds the FP8 casts that chains keep of weights."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.autograd.function import once_differentiable

from corekernels.adapters.torch import _eager
from corekernels.adapters.torch._backend import NAMES
from corekernels.ops.shared.chain import chain, step
from corekernels.ops.shared.fp8 import keeping_casts, kept_bytes
from corekernels.runtime.op import Op
from corekernels.runtime.views import Spec

_casts: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()


def may_chain(x: Tensor) -> bool:
    """False if something watches the operators, which a chain would bypass."""
    if torch.compiler.is_compiling():
        return False
    return _eager.may_bypass((x,)) and forward_ad._current_level < 0


def casts_of(module: Any, name: str = "weight") -> Tensor | None:
    """The array that keeps a weight's casts. None under FSDP, as it would not be sharded."""
    if getattr(module, "_is_fsdp_managed_module", False):
        return None
    weight, own = getattr(module, name), _casts.setdefault(module, {})
    made_for, casts = own.get(name, (None, None))
    if made_for != (weight.shape, weight.device):
        with torch.inference_mode(False):
            casts = torch.zeros(kept_bytes(weight.shape), dtype=torch.uint8, device=weight.device)
        own[name] = (weight.shape, weight.device), casts
    return casts


@functools.cache
def _alone(op: Any, options: tuple[Any, ...], names: tuple[str, ...]) -> type[Op]:
    wires: Any = {name: name for name in names}
    return chain((step(keeping_casts(op).with_options(options), "y", **wires),), ("y",))


def run_keeping_casts(op: Any, options: tuple[Any, ...], arrays: dict[str, Any]) -> Tensor:
    names = tuple(name for name, array in arrays.items() if array is not None)
    return run_chain(_alone(op, options, names), arrays)[0]


def forget_casts(module: Any) -> None:
    _casts.pop(module, None)


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: Any, needs: tuple[str, ...], *inputs: Tensor) -> tuple[Tensor, ...]:
        outputs = _eager.run(op.forward_stage, inputs, (), needs)
        named = dict(zip(op.inputs + op.forward_stage.outputs, (*inputs, *outputs), strict=True))
        ctx.op, ctx.needs = op, needs
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*map(named.get, op.saves))
        return tuple(outputs[: len(op.results)])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        op, saved = ctx.op, ctx.saved_tensors
        specs = {
            n: Spec(tuple(t.shape), NAMES[t.dtype])
            for n, t in zip(op.inputs, saved, strict=False)
            if n in ctx.needs
        }
        found = _eager.run(
            op.backward_stage, (*grads, *saved), (), tuple(map(specs.get, op.differentiable))
        )
        return None, None, *map(dict(zip(op.differentiable, found, strict=True)).get, op.inputs)


def run_chain(op: type[Op], arrays: dict[str, Any]) -> Sequence[Tensor]:
    inputs = [arrays[name] for name in op.inputs]
    needs = (
        tuple(n for n in op.differentiable if arrays[n].requires_grad)
        if torch.is_grad_enabled()
        else ()
    )
    if needs:
        return _Node.apply(op, needs, *inputs)
    return _eager.run(op.forward_stage, inputs, ())[: len(op.results)]
