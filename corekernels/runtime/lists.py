"""Ops that take lists of arrays. To the rest of the runtime, each item is an input of its own."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from .gradients import run_stage
from .op import Op, Stage
from .views import Array


class _Flat(Stage):
    """An op's forward for lists of given lengths, with inputs such as "weights[0]"."""

    def __init__(self, op: type[Op], lengths: Sequence[int | None]) -> None:
        super().__init__(op, backward=False)
        self._items = {
            name: [f"{name}[{at}]" for at in range(length)]
            for name, length in zip(op.lists, lengths, strict=True)
            if length is not None
        }
        self.inputs, self.mutates = (
            tuple(item for name in names for item in self._items.get(name, [name]))
            for names in (op.inputs, op.mutates)
        )

    def grouped(self, named: dict[str, Any]) -> dict[str, Any]:
        named = dict(named)
        return {name: tuple(map(named.pop, items)) for name, items in self._items.items()} | named


@functools.lru_cache(maxsize=256)
def stage_for(op: type[Op], lengths: tuple[int | None, ...]) -> Stage:
    return _Flat(op, lengths)


def flattened(op: type[Op], inputs: Sequence[Any]) -> tuple[Stage, list[Array]]:
    """The stage and the arrays that stand for a call."""
    arrays: list[Array] = []
    lengths: list[int | None] = []
    for name, given in zip(op.inputs, inputs, strict=True):
        if name not in op.lists:
            arrays.append(given)
        elif given is None and name in op.optional:
            arrays.append(None)
            lengths.append(None)
        elif isinstance(given, (list, tuple)):
            arrays += given
            lengths.append(len(given))
        else:
            raise TypeError(
                f"{op.name}: {name} must be a list of arrays, got {type(given).__name__}"
            )
    if not lengths[0]:
        raise ValueError(f"{op.name}: {op.lists[0]} must hold at least one array")
    return stage_for(op, tuple(lengths)), arrays  # type: ignore[arg-type]


def call_with_lists(
    op: type[Op], inputs: Sequence[Any], options: tuple[Any, ...]
) -> Sequence[Array]:
    """`call` for an op that declares `lists`."""
    return run_stage(*flattened(op, inputs), options)
