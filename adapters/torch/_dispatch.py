"""Chooses the route of each call on torch tensors, and registers every op."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from corekernels.runtime.backend import CALLERS
from corekernels.runtime.execute import recall
from corekernels.runtime.gradients import RUNNERS
from corekernels.runtime.op import OPS, Op, Stage
from corekernels.runtime.views import Array

from . import _eager, _operators, _shortcuts
from ._autograd import Differentiation
from ._backend import NAMES
from ._eager import _PLAIN
from ._internals import dispatch_modes, function_modes, in_forward_mode

_differentiation: dict[str, Differentiation] = {}
_autocast_option: dict[str, int] = {}
_latest: dict[type[Op], tuple[Any, int, Any]] = {}
"""For each op, the options, number of arrays and shortcut of its last call. The options are None
unless the call before took that shortcut too, so an op whose signatures alternate tries no guess.
"""
_compiling, _grad_enabled = torch.compiler.is_dynamo_compiling, torch.is_grad_enabled


def call(op: type[Op], arrays: tuple[Array, ...], options: tuple[Any, ...]) -> Sequence[Array]:
    """Take the call's shortcut if it has one. This is the hot path.

    A model's layers repeat a signature, so the op's latest shortcut is tried before any look-up.
    A shortcut itself notices torch.func and jit.trace, which add to the thread's dispatch keys.
    """
    if _compiling() or in_forward_mode() or dispatch_modes() or function_modes():
        return _route(op, arrays, options)
    try:
        options = op.forward_stage.as_key(options)
    except TypeError:  # a tracer's stand-in for a number, or something to refuse
        return _route(op, arrays, options)
    repeated, count, latest = _latest.get(op, (None, 0, None))
    if options == repeated and len(arrays) == count and (outputs := latest(arrays)) is not None:
        return outputs
    if type(arrays[0]) in _PLAIN:
        for shortcut in recall((op, options, len(arrays), arrays[0].numel()), ()):
            if (outputs := shortcut(arrays)) is not None:
                _latest[op] = (options if shortcut is latest else None, len(arrays), shortcut)
                return outputs
    return _route(op, arrays, options)


def _route(op: type[Op], arrays: tuple[Array, ...], options: tuple[Any, ...]) -> Sequence[Array]:
    stage = op.forward_stage
    direct = not _compiling() and _eager.may_bypass(arrays)
    if not direct:
        _check_types(stage, arrays)
    if (direct or not (_compiling() or torch.jit.is_tracing())) and type(arrays[0]) in _PLAIN:
        options = stage.as_key(options)  # the operators' schemas would take more, and less
    if in_forward_mode():
        raise NotImplementedError(f"{op.name}: forward-mode derivatives are not supported")
    if op.autocast:
        options = _with_autocast(op, arrays[0].device.type, options)
    if not direct and any(is_dtensor(t) for t in arrays):
        from . import _dtensor  # torch.distributed is slow to import, and some builds lack it

        return _dtensor.call(op, arrays, options)
    if _grad_enabled():
        for t in arrays:
            if t is not None and t.requires_grad:
                return _call_with_gradient(op, arrays, options, direct)
    if direct:
        outputs = _eager.run(stage, arrays, options)
        _shortcuts.add(op, arrays, options)
        return outputs
    return _operators.run(stage, arrays, options)


def is_dtensor(t: Array) -> bool:
    return hasattr(t, "device_mesh")


def _call_with_gradient(
    op: type[Op], arrays: tuple[Array, ...], options: tuple[Any, ...], direct: bool
) -> Sequence[Array]:
    if op.mutates or len(arrays) > len(op.inputs):
        raise ValueError(
            f"{op.name}: writing in place or to out records no gradient, but an argument "
            "requires one; call it under torch.no_grad()"
        )
    differentiation = _differentiation[op.name]
    needs = differentiation.needs(arrays)
    if direct:
        results = differentiation.apply(options, needs, arrays)
        _shortcuts.add(op, arrays, options, differentiation)
        return results
    return _operators.run(op.forward_stage, arrays, options, needs)


def _check_types(stage: Stage, arrays: Sequence[Array]) -> None:
    for name, t in zip(stage.inputs + ("out",) * len(stage.outputs), arrays):
        if t is not None and not isinstance(t, torch.Tensor):
            raise TypeError(
                f"{stage.name}: {name} must be a torch.Tensor like the other arrays, "
                f"got {type(t).__name__}; torch.from_dlpack views it as one"
            )


def _with_autocast(op: type[Op], device: str, options: tuple[Any, ...]) -> tuple[Any, ...]:
    at = _autocast_option[op.name]
    if options[at] is None and device in ("cpu", "cuda") and torch.is_autocast_enabled(device):
        return (*options[:at], NAMES[torch.get_autocast_dtype(device)], *options[at + 1 :])
    return options


def _run_without_autograd(stage: Stage, arrays: Sequence[Array], options: Any, wants: Any) -> Any:
    with torch.no_grad():
        if stage.op.lists and (outputs := _shortcuts.repeat_lists(stage, arrays, options)):
            return outputs
        _check_types(stage, arrays)
        if _eager.may_bypass(arrays):
            if stage.op.lists:
                return _shortcuts.run_lists(stage, arrays, options)
            return _eager.run(stage, arrays, options, wants)
        if any(is_dtensor(t) for t in arrays):
            raise TypeError(f"{stage.name}: DTensors need autograd; call {stage.op.name} itself")
        inputs = arrays[: len(stage.inputs)] if stage.backward else arrays
        return _operators.run(stage, inputs, options, wants)


def _register(op: type[Op]) -> None:
    _operators.define(op)
    _differentiation[op.name] = Differentiation(op)
    _differentiation[op.name].register()
    if op.autocast:
        _autocast_option[op.name] = list(op.option_types()).index(op.autocast)


_operators.begin()
for _op in OPS.values():
    _register(_op)
RUNNERS[torch.Tensor] = _run_without_autograd
CALLERS[torch.Tensor] = CALLERS[torch.nn.Parameter] = call
