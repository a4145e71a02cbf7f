"""Changing one module's forward, and finding out what others have done to a module."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from corekernels.adapters.torch._internals import (
    children_of,
    inputs_are_seen,
    last_op_is_seen,
    result_is_seen,
)

from ._methods import STATE, attach, detach, owner
from ._watch import Forward, Settings, Watch, changed, layers_of, unmet

_PLAIN = (torch.Tensor, nn.Parameter)
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)

# Newer transformers checkpoint inside the class's forward, and wrap that of each subclass again.
CHECKPOINTS_IN_FORWARD = "__call__" not in vars(GradientCheckpointingLayer)


class _Layer(GradientCheckpointingLayer):
    pass


_CHECKPOINTING = _Layer.forward.__code__ if CHECKPOINTS_IN_FORWARD else None


@dataclass(frozen=True, eq=False)
class Fusion:
    """How a module is patched, and what must stay as it is for that to be right."""

    part: str
    stock: Forward
    """The class's forward."""
    forward: Forward
    """What replaces it. It takes this fusion, the module, and the call's arguments."""
    watch: Watch = ()
    methods: tuple[str, ...] = ()
    """Those that `stock` calls, which the module must not have replaced."""
    settings: Settings = ()
    """What `stock` reads, and `forward` takes for granted."""
    detail: Any = None
    """What else `forward` needs."""
    skip: frozenset[str] = frozenset()
    fp8: bool = False
    """These two are as given to `patch`."""

    def __deepcopy__(self, memo: Any) -> Fusion:
        return self

    @property
    def recomputes(self) -> bool:
        """Whether the nodes of _recompute.py, which have no FP8, may run linear layers."""
        return "recomputed inputs" not in self.skip and not self.fp8

    @property
    def keeps_casts(self) -> bool:
        return self.fp8 and "FP8 casts" not in self.skip

    def obstacle(self, module: Any) -> str | None:
        """The name of something that has been replaced, so that the stock code must run."""
        kind = type(module)
        if kind.forward is not self.stock and not _only_checkpoints(kind.forward, self.stock):
            return "forward"
        for name in self.methods:
            if name in module.__dict__:
                return name
        return changed(self.watch) or unmet(module, self.settings)


def _only_checkpoints(forward: Any, stock: Forward) -> bool:
    """Whether this is `stock` as a subclass inherits it, such as one that FSDP makes."""
    while forward is not stock and getattr(forward, "__code__", False) is _CHECKPOINTING:
        forward = forward.__wrapped__
    return forward is stock


class Overlay:
    """A module with some attributes replaced, to pass as `self` to its own class's forward."""

    def __init__(self, module: Any, replaced: dict[str, Any]) -> None:
        self._module, self._replaced = module, replaced

    def __getattr__(self, name: str) -> Any:
        return self._replaced[name] if name in self._replaced else getattr(self._module, name)


class CalledOverlay(Overlay):
    """The same for a submodule, whose calls go to a function."""

    def __init__(self, module: Any, function: Forward, **replaced: Any) -> None:
        super().__init__(module, replaced)
        self._function = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)


@functools.cache
def _method_for(stock: Forward) -> Forward:
    """Our forward under the signature of the class's, which Trainer and generate inspect."""

    @functools.wraps(stock)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        module = owner(self)
        fusion = module.__dict__.get(STATE)  # none if unpatched inside another's wrapper
        if fusion is None or fusion.obstacle(module) or last_op_is_seen(module):
            return type(module).forward(module, *args, **kwargs)
        return fusion.forward(fusion, module, *args, **kwargs)

    # torch.compile limits the variants of each code.
    forward.__code__ = forward.__code__.replace()  # type: ignore[attr-defined]
    forward._corekernels_forward = forward  # type: ignore[attr-defined]
    return forward


def _is_ours(function: Any) -> bool:
    """A decorator copies the mark, which then names another function."""
    return function is not None and getattr(function, "_corekernels_forward", None) is function


def bind(module: nn.Module, fusion: Fusion) -> None:
    attach(module, None if wrapped(module) else _method_for(fusion.stock), fusion)


def restore_forwards(stack: nn.Module) -> None:
    """With `kernels` installed, `train()` and `eval()` delete the forwards of norms and MLPs."""

    def lost(module: Any) -> bool:
        return module is not None and STATE in vars(module) and "forward" not in vars(module)

    if any(map(lost, children_of(stack).values())):
        for module in filter(lost, stack.modules()):
            bind(module, vars(module)[STATE])


def unbind(module: nn.Module) -> None:
    if STATE in vars(module):
        detach(module, keep_forward=wrapped(module))


def _own_forward(module: Any) -> Any:
    """The instance's forward if it has one: as a function, if it is a method of this module."""
    own = module.__dict__.get("forward")
    if own is not None and owner(getattr(own, "__self__", None)) is module:
        return getattr(own, "__func__", own)
    return own


def wrapped(module: Any) -> bool:
    """Whether something else has given this instance a forward."""
    own = _own_forward(module)
    return own is not None and not _is_ours(own) and own is not type(module).forward


def wraps_ours(module: Any) -> bool:
    """Whether the instance's forward is a decorator around ours, as for mixed precision."""
    return any(map(_is_ours, layers_of(module.forward)))


def inserted_by(functions: Sequence[Forward], packages: str | tuple[str, ...]) -> bool:
    """Whether all these hooks or forwards come from these packages."""
    return all(str(getattr(f, "__module__", "")).startswith(packages) for f in functions)


def _inputs_unseen(module: Any) -> bool:
    """Whether a call's arguments reach the forward, and their gradients leave it, unobserved."""
    return not inputs_are_seen(module) and type(module).__call__ is nn.Module.__call__


def bare(module: Any) -> bool:
    """Whether calling the module just runs its forward, so that we may do that work elsewhere."""
    if not isinstance(module, nn.Module) or result_is_seen(module):
        return False
    return _inputs_unseen(module) and not wrapped(module)


def fusion_of(module: Any, part: str, *, called: bool = False) -> Fusion | None:
    """How a module is patched as this part, if it is, and if nothing else has a say in its calls.

    If it will still be `called`, hooks on its result do no harm. transformers leaves such hooks
    behind after a call with `output_hidden_states`.
    """
    fusion = module.__dict__.get(STATE) if isinstance(module, nn.Module) else None
    if fusion is None or fusion.part != part or (result_is_seen(module) and not called):
        return None
    ours = _inputs_unseen(module) and _is_ours(_own_forward(module))
    return fusion if ours and not fusion.obstacle(module) else None


def supported(*tensors: Any) -> bool:
    """Whether these are ordinary tensors of a dtype and device that the ops take."""
    for t in tensors:
        if t is not None and not (type(t) in _PLAIN and t.dtype in _FLOATS and _placed(t)):
            return False
    return True


def _placed(t: torch.Tensor) -> bool:
    return (t.is_cuda or t.is_cpu) and t.layout is torch.strided
