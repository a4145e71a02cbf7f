"""The cheapest route, for a call whose signature has already run eagerly.

Reading each tensor's shape, strides, dtype and device from Python costs as much as a launch.
torch's `TensorGuards` compares all of them in one call, along with the exact type, the dispatch
keys and `requires_grad`. A shortcut takes a call's arrays, and returns its outputs or None.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from corekernels.runtime.execute import program_for, recall, remember
from corekernels.runtime.op import Op
from corekernels.runtime.views import Array

from ._autograd import Differentiation
from ._backend import BACKEND
from ._eager import _changed, written

_MOST = 8  # signatures that share a key
_Guards = getattr(torch._C._dynamo.guards, "TensorGuards", None)

_TEMPLATE = """
def make(matches, run):
    def shortcut(arrays):
        {names}, = arrays
        if {conditions}:
            {read}
            if {nonzero} and not ({bits}) & 15:
                outputs = run({arguments})
                {tell}
                return outputs
    return shortcut
"""


@functools.cache
def _maker(
    pattern: tuple[int | None, ...], changed: tuple[int, ...], grad_enabled: bool | None
) -> Callable[..., Any]:
    """Write out a shortcut's code: loops over the arrays would cost what the guards save.

    Args:
        pattern: For each array, where it first occurs among them, or None.
        changed: The arrays that the call writes.
        grad_enabled: What the mode must be, or None if no array requires grad.
    """
    names = ["None" if first is None else f"t{first}" for first in pattern]
    distinct = [at for at, first in enumerate(pattern) if first == at]
    conditions = [f"t{at} is {name}" for at, name in enumerate(names) if at not in distinct]
    conditions += [f"grad_enabled() is {grad_enabled}"] * (grad_enabled is not None)
    conditions += [f"matches({', '.join(names[at] for at in distinct)})"]
    addresses = f"[{', '.join('0' if first is None else f'a{first}' for first in pattern)}]"
    source = _TEMPLATE.format(
        names=", ".join(f"t{at}" for at in range(len(pattern))),
        conditions=" and ".join(conditions),
        read="; ".join(f"a{at} = t{at}.data_ptr()" for at in distinct),
        nonzero=" and ".join(f"a{at}" for at in distinct),
        bits=" | ".join(f"a{at}" for at in distinct),
        arguments=", ".join([addresses, *names] if grad_enabled else ["arrays", addresses]),
        tell=f"changed(({', '.join(names[at] for at in changed)},))" if changed else "",
    )
    scope: dict[str, Any] = {"changed": _changed, "grad_enabled": torch.is_grad_enabled}
    exec(source, scope)
    return scope["make"]


def add(
    op: type[Op], arrays: Sequence[Array], options: Any, recorded: Differentiation | None = None
) -> None:
    """Make a shortcut for a call that has just run, if its tensors all start on 16 bytes."""
    if _Guards is None or op.autocast:
        return
    key, stage = (op, options, len(arrays), arrays[0].numel()), op.forward_stage
    try:
        shortcuts = recall(key, ())
    except TypeError:
        return
    tensors = list({id(t): t for t in arrays if t is not None}.values())
    if len(shortcuts) >= _MOST or any(a & 15 or not a for a in map(BACKEND.address, tensors)):
        return
    identities = [id(t) for t in arrays]
    make = _maker(
        tuple(None if t is None else identities.index(id(t)) for t in arrays),
        tuple(at for at in written(stage, len(arrays)) if arrays[at] is not None),
        recorded is not None if any(t.requires_grad for t in tensors) else None,
    )
    guards = _Guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    if recorded:
        run = recorded.repeater(options, arrays)
    else:
        run = program_for(BACKEND, stage, arrays, options)
    remember(key, (*shortcuts, make(guards.check, run)))
