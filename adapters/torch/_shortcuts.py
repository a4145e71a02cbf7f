"""The cheapest route, for a call whose signature has already run eagerly.

Reading each tensor's shape, strides, dtype and device from Python costs as much as a launch.
torch's `TensorGuards` compares all of them in one call, along with the exact type, the dispatch
keys and `requires_grad`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from corekernels.runtime.execute import is_due, program_for, recall, remember
from corekernels.runtime.op import Op
from corekernels.runtime.shortcuts import first_occurrences, shortcut
from corekernels.runtime.views import Array

from ._autograd import Differentiation
from ._backend import BACKEND
from ._eager import _changed, written

_Guards = getattr(torch._C._dynamo.guards, "TensorGuards", None)


def add(
    op: type[Op], arrays: Sequence[Array], options: Any, recorded: Differentiation | None = None
) -> None:
    """Make a shortcut for a call that has just run, if its tensors all start on 16 bytes."""
    if _Guards is None or op.autocast:
        return
    key, stage = (op, options, len(arrays), arrays[0].numel()), op.forward_stage
    if not is_due(key, BACKEND, arrays):
        return
    tensors = {f"t{at}": arrays[at] for at in first_occurrences(arrays)}
    guards = _Guards(*tensors.values(), dynamic_dims_sizes=None, dynamic_dims_strides=None)
    conditions = [f"matches({', '.join(tensors)})"]
    if any(t.requires_grad for t in tensors.values()):
        conditions.insert(0, f"grad_enabled() is {recorded is not None}")
    changed = [f"t{at}" for at in written(stage, len(arrays)) if arrays[at] is not None]
    if recorded:
        run, one_launch = recorded.repeater(options, arrays), None
    else:
        run, one_launch = program_for(BACKEND, stage, arrays, options)
    made = shortcut(
        run,
        arrays,
        conditions,
        "{}.data_ptr()",
        {"matches": guards.check, "changed": _changed, "grad_enabled": torch.is_grad_enabled},
        one_launch=one_launch,
        after=f"changed(({', '.join(changed)},))" if changed else "",
        spread=recorded is not None,
    )
    remember(key, (*recall(key, ()), made))
