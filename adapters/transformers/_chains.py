"""Runs a chain of ops as one autograd node, and holds the FP8 casts that chains keep of weights."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from corekernels.adapters.torch import _eager, _shortcuts
from corekernels.adapters.torch._backend import NAMES
from corekernels.adapters.torch._internals import in_forward_mode, is_under_fsdp
from corekernels.ops.shared.chain import chain, step
from corekernels.ops.shared.fp8 import keeping_casts, kept_bytes
from corekernels.runtime.op import Op
from corekernels.runtime.views import Spec

from ._ahead import compile_backward

_casts: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()


def may_chain(x: Tensor) -> bool:
    """False if something watches the operators, which a chain would bypass."""
    if torch.compiler.is_compiling():
        return False
    return _eager.may_bypass((x,)) and not in_forward_mode()


def casts_of(module: Any, name: str = "weight") -> Tensor | None:
    """The array that keeps a weight's casts. None under FSDP, as it would not be sharded."""
    if is_under_fsdp(module):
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


@functools.cache
def _places(op: type[Op]) -> tuple[list[int], list[int]]:
    """Where the saved arrays are among the inputs and outputs, and the inputs among the gradients.

    An input that has no gradient gets the place after the last.
    """
    names, wanted = op.inputs + op.forward_stage.outputs, op.differentiable
    gradients = [wanted.index(name) if name in wanted else len(wanted) for name in op.inputs]
    return [names.index(name) for name in op.saves], gradients


def _gradients(ctx: Any, *grads: Any) -> tuple[Any, ...]:
    op, needs, saved = ctx.op, ctx.needs, ctx.saved_tensors
    stage, arrays = op.backward_stage, (*grads, *saved)
    wants, known = _shortcuts.noted(key := (stage, needs), arrays)
    if not known:
        inputs = zip(op.inputs, saved)
        specs = {n: Spec(tuple(t.shape), NAMES[t.dtype]) for n, t in inputs if n in needs}
        wants = tuple(map(specs.get, op.differentiable))
    found = [*_eager.run(stage, arrays, (), wants, known), None]
    if not known:
        _shortcuts.note(key, stage, arrays, wants)
    return None, *[found[at] for at in _places(op)[1]]


_gradients_once = once_differentiable(_gradients)


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *inputs: Tensor) -> tuple[Tensor, ...]:
        op, needs, known = call
        outputs = _eager.run(op.forward_stage, inputs, (), needs, known)
        arrays, ctx.op, ctx.needs = (*inputs, *outputs), op, needs
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*[arrays[at] for at in _places(op)[0]])
        return tuple(outputs[: len(op.results)])

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        return (_gradients_once if torch.is_grad_enabled() else _gradients)(ctx, *grads)


# Without `Function.apply`'s Python, which only serves functorch, whose tensors are never noted.
_apply_to_plain = super(torch.autograd.Function, _Node).apply


def needs_of(op: type[Op], arrays: dict[str, Any]) -> tuple[str, ...]:
    """The inputs for whose gradients autograd would record this call."""
    names = op.differentiable if torch.is_grad_enabled() else ()
    return tuple(n for n in names if (t := arrays.get(n)) is not None and t.requires_grad)


def run_chain(op: type[Op], arrays: dict[str, Any]) -> Sequence[Tensor]:
    """The results. A model's layers repeat a signature, so the latest ones are tried first."""
    stage, inputs = op.forward_stage, [arrays[name] for name in op.inputs]
    needs, known = _shortcuts.noted(key := (stage, torch.is_grad_enabled()), inputs)
    if not known:
        needs = needs_of(op, arrays)
    if needs and known:
        results = _apply_to_plain((op, needs, known), *inputs)
    elif needs:
        # Of frozen layers with adapters, only the first gives its input no gradient.
        later = tuple(name for name in op.differentiable if name in (*needs, "x"))
        with compile_backward(op, (), needs, inputs), compile_backward(op, (), later, inputs):
            results = _Node.apply((op, needs, known), *inputs)
    else:
        results = _eager.run(stage, inputs, (), (), known)[: len(op.results)]
    if not known:
        _shortcuts.note(key, stage, inputs, needs)
    return results
