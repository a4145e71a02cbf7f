"""The cheapest route: a call without gradients whose signature has already run eagerly.

Reading each tensor's shape, strides, dtype and device from Python costs more than a launch.
torch's `TensorGuards` compares all of them in one call, along with the exact type, the dispatch
keys and `requires_grad`. A call that matches no shortcut takes the ordinary route.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from corekernels.runtime.execute import program_for, recall, remember
from corekernels.runtime.op import Op
from corekernels.runtime.views import Array

from ._backend import BACKEND
from ._eager import (
    _PLAIN,
    _changed,
    _dispatch_modes,
    _function_modes,
    _tracing,
    _transforms,
    written,
)

_MOST = 8  # signatures that share a key
_Guards = getattr(torch._C._dynamo.guards, "TensorGuards", None)
_address, _grad_enabled = torch.Tensor.data_ptr, torch.is_grad_enabled


_TEMPLATE = """
def make(matches, program, requires_grad):
    def shortcut(arrays):
        {names}, = arrays
        if {same}matches({distinct}) and not (requires_grad and _grad_enabled()):
            {read}
            if {nonzero} and not ({bits}) & 15:
                outputs = program(arrays, [{addresses}])
                {tell}
                return outputs
    return shortcut
"""


@functools.cache
def _maker(pattern: tuple[int | None, ...], changed: tuple[int, ...]) -> Callable[..., Any]:
    """Write out the code for a `pattern`: for each array, where it first occurs, or None.

    Loops over the arrays would cost as much as the guards save.
    """
    distinct = [at for at, first in enumerate(pattern) if first == at]
    source = _TEMPLATE.format(
        names=", ".join(f"t{at}" for at in range(len(pattern))),
        same="".join(
            f"t{at} is {None if first is None else f't{first}'} and "
            for at, first in enumerate(pattern)
            if first != at
        ),
        distinct=", ".join(f"t{at}" for at in distinct),
        read="; ".join(f"a{at} = _address(t{at})" for at in distinct),
        nonzero=" and ".join(f"a{at}" for at in distinct),
        bits=" | ".join(f"a{at}" for at in distinct),
        addresses=", ".join("0" if first is None else f"a{first}" for first in pattern),
        tell=f"_changed([{', '.join(f't{at}' for at in changed)}])" if changed else "",
    )
    names: dict[str, Any] = {
        "_address": _address,
        "_changed": _changed,
        "_grad_enabled": _grad_enabled,
    }
    exec(source, names)
    return names["make"]


def repeat(op: type[Op], arrays: Sequence[Array], options: Any) -> Sequence[Array] | None:
    """Run the call and return its outputs, or return None if it has no shortcut."""
    first = arrays[0]
    if type(first) not in _PLAIN or forward_ad._current_level >= 0:
        return None
    if _dispatch_modes() or _function_modes() or _transforms() or _tracing():
        return None
    try:
        shortcuts = recall((op, options, len(arrays), first.numel()), ())
    except TypeError:  # an option that can't be hashed
        return None
    for shortcut in shortcuts:
        if (outputs := shortcut(arrays)) is not None:
            return outputs
    return None


def add(op: type[Op], arrays: Sequence[Array], options: Any) -> None:
    """Make a shortcut for a call that has just run, if its tensors all start on 16 bytes."""
    if _Guards is None or op.autocast:
        return
    key, stage = (op, options, len(arrays), arrays[0].numel()), op.forward_stage
    try:
        shortcuts = recall(key, ())
    except TypeError:
        return
    tensors = list({id(t): t for t in arrays if t is not None}.values())
    if len(shortcuts) >= _MOST or any(a & 15 or not a for a in map(_address, tensors)):
        return
    identities = [id(t) for t in arrays]
    pattern = tuple(None if t is None else identities.index(id(t)) for t in arrays)
    changed = tuple(at for at in written(stage, len(arrays)) if arrays[at] is not None)
    shortcut = _maker(pattern, changed)(
        _Guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check,
        program_for(BACKEND, stage, arrays, options),
        any(t.requires_grad for t in tensors),
    )
    remember(key, (*shortcuts, shortcut))
