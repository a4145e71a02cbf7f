"""The cheapest route, for a call whose signature has already run eagerly.

Reading each tensor's shape, strides, dtype and device from Python costs as much as a launch.
torch's `TensorGuards` compares all of them in one call, along with the exact type, the dispatch
keys and `requires_grad`.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from corekernels.runtime.execute import is_due, program_for, recall, remember
from corekernels.runtime.op import Op, Stage
from corekernels.runtime.shortcuts import Run, first_occurrences, shortcut
from corekernels.runtime.views import Array

from ._autograd import Differentiation
from ._backend import BACKEND
from ._eager import may_bypass, run, written
from ._internals import TensorGuards, count_write

_MOST_NOTED = 4  # for each key


def _matcher(tensors: Iterable[Array]) -> Any:
    """A test of whether its arguments are like these tensors."""
    return TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def add(
    op: type[Op], arrays: Sequence[Array], options: Any, recorded: Differentiation | None = None
) -> None:
    """Make a shortcut for a call that has just run, if its tensors all start on 16 bytes."""
    if TensorGuards is None or op.autocast:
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
        {"matches": matches, "changed": count_write, "grad_enabled": torch.is_grad_enabled},
        one_launch=one_launch,
        after=f"changed(({', '.join(changed)},))" if changed else "",
        spread=recorded is not None,
    )
    remember(key, (*recall(key, ()), made))


def _placed(addresses: list[int]) -> tuple[int, int]:
    """Whether any is off 16 bytes, and how many arrays have no memory."""
    return functools.reduce(operator.or_, addresses) & 15, addresses.count(0)


class Signature(NamedTuple):
    """That of a call with many tensors, which has run, and its program."""

    length: int
    absent: list[int]
    """The slots that hold None."""
    matches: Callable[..., bool]
    placed: tuple[int, int]
    program: Run
    wants: tuple[Any, ...]

    def addresses(self, arrays: Sequence[Array]) -> list[int] | None:
        """Those of the arrays, if they have this signature."""
        if len(arrays) != self.length:
            return None
        tensors = list(arrays)
        for slot in reversed(self.absent):
            if tensors.pop(slot) is not None:
                return None
        if not self.matches(*tensors):
            return None
        addresses = list(map(BACKEND.address, tensors))
        for slot in self.absent:
            addresses.insert(slot, 0)
        return addresses if _placed(addresses) == self.placed else None


def _signature(
    stage: Stage, arrays: Sequence[Array], options: Any, wants: tuple[Any, ...] = ()
) -> Signature | None:
    """None unless the tensors are plain and distinct, and start on 16 bytes."""
    tensors = [t for t in arrays if t is not None]
    if not (TensorGuards and may_bypass(tensors)) or len({*map(id, tensors)}) < len(tensors):
        return None
    try:
        placed = _placed([0 if t is None else t.data_ptr() for t in arrays])
    except RuntimeError:  # a tensor that has outlived its functorch transform
        return None
    if placed[0]:
        return None
    absent = [slot for slot, t in enumerate(arrays) if t is None]
    program = program_for(BACKEND, stage, arrays, options, wants).run
    return Signature(len(arrays), absent, _matcher(tensors), placed, program, wants)


def note(key: Hashable, stage: Stage, arrays: Sequence[Array], wants: tuple[Any, ...]) -> None:
    """Keep a call without options that has just run. Its key and tensors must decide `wants`."""
    if known := _signature(stage, arrays, (), wants):
        remember(key, (known, *recall(key, ())[: _MOST_NOTED - 1]))


def noted(key: Hashable, arrays: Sequence[Array]) -> tuple[Any, Any]:
    """For a call like one noted lately, its `wants` and a function that runs it. Else two Nones."""
    for known in recall(key, ()):
        if addresses := known.addresses(arrays):
            return known.wants, functools.partial(known.program, arrays, addresses)
    return None, None


def run_lists(stage: Stage, arrays: Sequence[Array], options: Any) -> Sequence[Array]:
    """Run an op on lists, for which `may_bypass` holds.

    Its last signature is kept, once the options have stayed the same for two calls.
    """
    options = stage.as_key(options)
    outputs, (earlier, _) = run(stage, arrays, options), recall(stage, (None, None))
    remember(stage, (options, _signature(stage, arrays, options) if earlier == options else None))
    return outputs


def repeat_lists(stage: Stage, arrays: Sequence[Array], options: Any) -> Sequence[Array] | None:
    """The outputs, if this call is like the one that `run_lists` has kept."""
    earlier, known = recall(stage, (None, None))
    if not (known and may_bypass(()) and earlier == stage.as_key(options)):
        return None
    if not (addresses := known.addresses(arrays)):
        return None
    return run(stage, arrays, options, known=lambda: known.program(arrays, addresses))
