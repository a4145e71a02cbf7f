"""Gradients of experts' weights that are worked out when first read, or else by our optimizer."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from corekernels.ops.moe.backward import Operands
from corekernels.ops.moe.deferred import (
    WEIGHTS,
    DeferringBackward,
    DeferringMoe,
    Gradient,
    may_defer,
    operands,
)
from corekernels.ops.moe.experts import Moe
from corekernels.runtime.backend import HOST
from corekernels.runtime.op import Arrays, Run, Stage

from . import _eager, _operators
from ._autograd import Differentiation
from ._backend import BACKEND
from ._internals import map_tensors, wrapper_like

OPTIMIZERS: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
"""Those that ask for deferred gradients, by the id of each parameter."""


def is_capturing(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


class _Product:
    """It runs on the stream of the backward that left it, as if that had made it."""

    def __init__(self, of: Operands) -> None:
        self.held: Operands | Tensor = of
        self._stream = torch.cuda.current_stream(of.left.device) if of.left.is_cuda else None
        self._done: Any = None

    def value(self) -> Tensor:
        if isinstance(of := self.held, Operands):
            if is_capturing(of.left):
                raise RuntimeError("a deferred gradient must be read before a capture that uses it")
            with torch.cuda.stream(self._stream), torch.inference_mode(False):
                self.held = _eager.run(Gradient.forward_stage, of, ())[0]
            self._done = self._stream and self._stream.record_event()
        value: Any = self.held
        if self._done and not is_capturing(value):
            self._done.wait(torch.cuda.current_stream(value.device))
        return value


class DeferredGradient(Tensor):
    """It has no memory of its own, and any use of it is one of the gradient that it stands for."""

    _product: _Product

    @staticmethod
    def of(product: _Product, like: Tensor) -> DeferredGradient:
        made = wrapper_like(DeferredGradient, like)
        made._product = product
        return made

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _on_values(func, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Callers in C++ come here. Autograd detaches a gradient to store it."""
        if func is torch.ops.aten.detach.default:
            return cls.of(args[0]._product, args[0])
        return _on_values(func, args, kwargs)


def _on_values(func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    args, kwargs = map_tensors(DeferredGradient, value_of, (args, kwargs or {}))
    return func(*args, **kwargs)


def held_by(grad: Any) -> Any:
    """A deferred gradient's Operands, or its value once it has one. Any other is itself."""
    return grad._product.held if type(grad) is DeferredGradient else grad


def value_of(grad: Any) -> Any:
    return grad._product.value() if type(grad) is DeferredGradient else grad


def _backward(stage: Stage, arrays: Sequence[Any], options: Any, wants: Any) -> Sequence[Any]:
    named = dict(zip(stage.inputs, arrays, strict=True))
    if is_capturing(named["dy"]):  # a replay would not renew a value that has been read
        return _eager.run(stage, arrays, options, wants)
    needs = tuple(n for n, want in zip(Moe.differentiable, wants) if want and n not in WEIGHTS)
    outputs = _eager.run(DeferringBackward.forward_stage, arrays, options, needs)
    found = dict(zip(Moe.differentiable, outputs))
    for name, of in operands(arrays, outputs, Moe(*options).transposed):
        found[name] = DeferredGradient.of(_Product(of), named[name])
    return list(found.values())


def _as_operator(stage: Stage, arrays: Sequence[Any], options: Any, wants: Any) -> Sequence[Any]:
    plain = Moe.backward_stage
    return _operators.run(plain, arrays[: len(plain.inputs)], options, wants)


class _Deferring(Differentiation):
    def _runner(self, direct: bool) -> Run:
        return _backward if direct else _as_operator


DEFERRING = _Deferring(DeferringMoe)


def op_for(options: tuple[Any, ...], named: dict[str, Any]) -> type[Moe]:
    """`Moe`, or its variant that DEFERRING runs."""
    weights = [named[name] for name in WEIGHTS]
    if not all(id(w) in OPTIMIZERS and w.requires_grad and w.is_contiguous() for w in weights):
        return Moe
    op = Moe(*options)
    if op.fp8 or not _eager.may_bypass(list(named.values())):
        return Moe
    if (index := BACKEND.view(weights[0])[1]) == HOST:
        return Moe
    views = {name: BACKEND.view(named[name])[0] for name in ("x", "expert_ids", "w_down")}
    return DeferringMoe if may_defer(BACKEND.device(index), Arrays(**views), op.transposed) else Moe
