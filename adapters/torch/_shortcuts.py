"""The cheapest route, for a call whose signature has already run eagerly.

Reading each tensor's shape, strides, dtype and device from Python costs as much as a launch.
torch's `TensorGuards` compares all of them in one call, along with the exact type, the dispatch
keys and `requires_grad`.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from corekernels.runtime.execute import is_due, program_for, recall, remember
from corekernels.runtime.op import Op, Stage
from corekernels.runtime.shortcuts import first_occurrences, shortcut
from corekernels.runtime.views import Array

from ._autograd import Differentiation
from ._backend import BACKEND
from ._eager import _changed, may_bypass, run, written

_Guards: Any = getattr(torch._C._dynamo.guards, "TensorGuards", None)


def _matcher(tensors: Iterable[Array]) -> Any:
    """A test of whether its arguments are like these tensors."""
    return _Guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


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
    matches = _matcher(tensors.values())
    conditions = [f"matches({', '.join(tensors)})"]
    if any(t.requires_grad for t in tensors.values()):
        conditions.insert(0, f"grad_enabled() is {recorded is not None}")
    changed = [f"t{at}" for at in written(stage, len(arrays)) if arrays[at] is not None]
    if recorded:
        program, one_launch = recorded.repeater(options, arrays), None
    else:
        program, one_launch = program_for(BACKEND, stage, arrays, options)
    made = shortcut(
        program,
        arrays,
        conditions,
        "{}.data_ptr()",
        {"matches": matches, "changed": _changed, "grad_enabled": torch.is_grad_enabled},
        one_launch=one_launch,
        after=f"changed(({', '.join(changed)},))" if changed else "",
        spread=recorded is not None,
    )
    remember(key, (*recall(key, ()), made))


def _addresses(arrays: Sequence[Array]) -> tuple[list[int], tuple[int, int]]:
    """Also whether all start on 16 bytes, and how many have no memory."""
    addresses = [0 if t is None else t.data_ptr() for t in arrays]
    return addresses, (functools.reduce(operator.or_, addresses) & 15, addresses.count(0))


def run_lists(stage: Stage, arrays: Sequence[Array], options: Any) -> Sequence[Array]:
    """Run an op on lists, for which `may_bypass` holds.

    Its last signature is kept, once the options have stayed the same for two calls.
    """
    options = stage.as_key(options)
    outputs, (earlier, _) = run(stage, arrays, options), recall(stage, (None, None))
    known = None
    if _Guards and earlier == options and not (placed := _addresses(arrays)[1])[0]:
        matches = _matcher(t for t in arrays if t is not None)
        program = program_for(BACKEND, stage, arrays, options)
        known = [t is None for t in arrays], matches, placed, program.run
    remember(stage, (options, known))
    return outputs


def repeat_lists(stage: Stage, arrays: Sequence[Array], options: Any) -> Sequence[Array] | None:
    """The outputs, if this call is like the one that `run_lists` has kept."""
    earlier, known = recall(stage, (None, None))
    if not (known and may_bypass(()) and earlier == stage.as_key(options)):
        return None
    absent, matches, placed, program = known
    if absent != [t is None for t in arrays] or not matches(*[t for t in arrays if t is not None]):
        return None
    addresses, now = _addresses(arrays)
    if now != placed:
        return None
    return run(stage, arrays, options, known=lambda: program(arrays, addresses))
