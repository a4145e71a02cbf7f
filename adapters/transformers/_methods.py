"""Methods of a single module, which still dies, copies and pickles as it would without them.

A bound method in a module's own `__dict__` would be a reference cycle, which keeps the weights
until a garbage collection, and a shallow copy's method would run the original.
"""

from __future__ import annotations

import functools
import types
import weakref
from collections.abc import Callable
from typing import Any

from corekernels.adapters.torch._internals import replica_of

STATE, BLOCKS, TRL = "_corekernels", "_corekernels_blocks", "_corekernels_trl"
_NAMES = ("forward", "__reduce_ex__", "_replicate_for_data_parallel")


class _Handle:
    """The `self` of a module's methods.

    It holds the module weakly and its attributes strongly, so that a `forward` which outlives the
    module still works. The module's death takes the methods out of the attributes: no cycle stays.
    """

    def __init__(self, module: Any) -> None:
        self._kind, self._attributes = type(module), vars(module)
        self._module = weakref.ref(module, functools.partial(_forget, vars(module)))

    def __getattr__(self, name: str) -> Any:
        return getattr(owner(self), name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return next, (iter([owner(self)]),)  # a copy of the handle is a copy of the module


def _forget(attributes: dict[str, Any], dead: Any, names: tuple[str, ...] = _NAMES) -> None:
    # No global is read here: this also runs while the interpreter shuts down.
    for name in names:
        handle = getattr(attributes.get(name), "__self__", None)
        if getattr(handle, "_module", None) is dead:
            del attributes[name]


def owner(self: Any) -> Any:
    """The module that a method's `self` stands for. Wrappers may also pass the module itself."""
    if type(self) is not _Handle:
        return self
    module = self._module()
    if module is None:
        module = object.__new__(self._kind)
        object.__setattr__(module, "__dict__", self._attributes)
    return module


def attach(module: Any, forward: Callable[..., Any] | None, state: Any) -> None:
    """Give a module this state, and this forward unless it is None."""
    handle, attributes = _Handle(module), vars(module)
    for name, function in zip(_NAMES, (forward, _reduce, _replicate), strict=True):
        if function is not None:
            attributes[name] = types.MethodType(function, handle)
    attributes[STATE] = state
    attributes.pop(BLOCKS, None)


def detach(module: Any, keep_forward: bool) -> None:
    for name in (*_NAMES[keep_forward:], STATE, BLOCKS):
        vars(module).pop(name, None)


def _attached_forward(module: Any) -> Any:
    method: Any = vars(module).get("forward")
    handle = getattr(method, "__self__", None)
    ours = type(handle) is _Handle and handle._attributes is vars(module)
    return method.__func__ if ours else None


def _replicate(self: Any) -> Any:
    module = owner(self)
    replica = replica_of(module)
    attach(replica, _attached_forward(module), vars(module)[STATE])
    return replica


def _reduce(self: Any, protocol: int) -> Any:
    module = owner(self)
    kind: Any = type(module)
    make, arguments, attributes, *rest = kind.__reduce_ex__(module, protocol)
    forward = _attached_forward(module)
    ours = (*_NAMES[forward is None :], STATE, BLOCKS)
    others = {name: item for name, item in attributes.items() if name not in ours}
    return _Maker(make, forward, vars(module)[STATE]), arguments, others, *rest


class _Maker:
    """`copy` calls this, and gets a module with our methods. `pickle` saves the plain maker."""

    def __init__(self, make: Callable[..., Any], forward: Any, state: Any) -> None:
        self.make, self.forward, self.state = make, forward, state

    def __call__(self, *arguments: Any) -> Any:
        module = self.make(*arguments)
        attach(module, self.forward, self.state)
        return module

    def __reduce__(self) -> Any:
        return functools.partial, (self.make,)
