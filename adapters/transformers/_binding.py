"""Changing one module's forward, and finding out what others have done to a module."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as torch_module

from ._families import Family

Forward = Callable[..., Any]

_PLAIN = (torch.Tensor, nn.Parameter)
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


class Unrecognised(Exception):
    """Why a part of a model stays as it is."""


@dataclass(frozen=True)
class Fusion:
    """What a patched module's forward needs to know. It is the module's `_corekernels`."""

    family: Family
    gated: Forward | None = None
    logits: str = "on_request"


class Overlay:
    """A module with some attributes replaced, to pass as `self` to its own class's forward."""

    def __init__(self, module: Any, replaced: dict[str, Any]) -> None:
        self._module, self._replaced = module, replaced

    def __getattr__(self, name: str) -> Any:
        return self._replaced[name] if name in self._replaced else getattr(self._module, name)


def with_globals(function: Any, values: dict[str, Any]) -> Forward:
    """A copy of a function, inside its decorators, in which some globals have other values."""
    inner, scope, cells = getattr(function, "__wrapped__", None), function.__globals__, None
    if inner is None and values.keys() <= set(function.__code__.co_names):
        # torch.compile would look globals up in the module that __name__ gives.
        scope = {key: item for key, item in scope.items() if key != "__name__"} | values
    elif inner and any(cell.cell_contents is inner for cell in function.__closure__ or ()):
        changed = types.CellType(with_globals(inner, values))
        cells = tuple(changed if c.cell_contents is inner else c for c in function.__closure__)
    else:
        raise Unrecognised(f"its forward does not call {', '.join(values)} directly")
    code, cells = function.__code__.replace(), cells or function.__closure__
    copy = types.FunctionType(code, scope, None, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


@functools.cache
def method_of(stock: Forward, fused: Forward) -> Forward:
    """`fused` under the signature of the class's forward, which Trainer and generate inspect."""

    @functools.wraps(stock)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self._corekernels is None:  # unpatched, inside a wrapper that still holds this method
            return type(self).forward(self, *args, **kwargs)
        return fused(self, *args, **kwargs)

    # torch.compile limits the variants of each code.
    forward.__code__ = forward.__code__.replace()  # type: ignore[attr-defined]
    _METHODS.add(forward)
    return forward


_METHODS: set[Forward] = set()


def _replicate_for_data_parallel(module: Any) -> nn.Module:
    """A replica copies the attributes, so its forward would run the original's weights."""
    replica = type(module)._replicate_for_data_parallel(module)
    for name in ("forward", "_replicate_for_data_parallel"):
        if getattr(method := vars(module).get(name), "__self__", None) is module:
            vars(replica)[name] = types.MethodType(method.__func__, replica)
    return replica


def bind(module: nn.Module, method: Forward, fusion: Fusion) -> None:
    if not wrapped(module):
        vars(module)["forward"] = types.MethodType(method, module)
    vars(module).update(
        _corekernels=fusion,
        _replicate_for_data_parallel=types.MethodType(_replicate_for_data_parallel, module),
    )


def unbind(module: nn.Module) -> None:
    if "_corekernels" not in vars(module):
        return
    if wrapped(module):
        vars(module)["_corekernels"] = None
        return
    for name in ("forward", "_corekernels", "_replicate_for_data_parallel"):
        vars(module).pop(name, None)


def _own_forward(module: Any) -> Any:
    own = module.__dict__.get("forward")
    return getattr(own, "__func__", own)


def wrapped(module: Any) -> bool:
    """Whether something else has given this instance a forward."""
    own = _own_forward(module)
    return own is not None and own not in _METHODS and own is not type(module).forward


def hooks(module: Any) -> list[Forward]:
    return [
        *module._forward_pre_hooks.values(),
        *module._forward_hooks.values(),
        *module._backward_pre_hooks.values(),
        *module._backward_hooks.values(),
    ]


def bare(module: Any) -> bool:
    """Whether calling the module just runs its forward, so that we may do that work elsewhere."""
    if not isinstance(module, nn.Module) or hooks(module) or wrapped(module):
        return False
    return not torch_module._has_any_global_hook()


def fusion_of(module: Any) -> Fusion | None:
    """How a module is patched, if it is, and if nothing else has a say in its calls."""
    return module.__dict__.get("_corekernels") if bare(module) else None


def supported(*tensors: Any) -> bool:
    """Whether these are ordinary tensors of a dtype and device that the ops take."""
    for t in tensors:
        if t is not None and not (type(t) in _PLAIN and t.dtype in _FLOATS and _placed(t)):
            return False
    return True


def _placed(t: torch.Tensor) -> bool:
    return t.is_cuda or t.is_cpu
