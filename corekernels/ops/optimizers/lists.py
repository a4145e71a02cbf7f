"""Deals lists of arrays out to as few launches as their arguments fit in. See lists.cuh."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from corekernels.runtime.views import View, ceil_div

_ROOM = 4096 - 128  # bytes of a kernel's arguments, less those that aren't lists
_NO_BLOCK = 2**32 - 1


class Item(NamedTuple):
    """Arrays of one shape that a kernel walks together."""

    views: Mapping[str, View]
    numbers: Mapping[str, int]
    """What else the kernel must know of them."""
    constants: Mapping[str, Hashable]
    tile: int
    """Elements for each block."""

    @property
    def blocks(self) -> int:
        return ceil_div(next(iter(self.views.values())).size, self.tile)


def flattened(views: Mapping[str, View], reorder: bool) -> dict[str, View]:
    """Views of one shape, with as few axes as they all allow.

    With `reorder` their elements may be taken in the order that the first has them in memory.
    """
    first = next(iter(views.values()))
    order = [axis for axis, n in enumerate(first.shape) if n > 1]
    if reorder:
        order.sort(key=lambda axis: -abs(first.strides[axis]))
    shape: list[int] = []
    inner: list[int] = []  # the last of the axes that each new one is made of
    for axis in order:
        n = first.shape[axis]
        if inner and all(v.strides[inner[-1]] == n * v.strides[axis] for v in views.values()):
            shape[-1], inner[-1] = shape[-1] * n, axis
        else:
            shape.append(n)
            inner.append(axis)
    return {
        name: View(
            tuple(shape) or (1,),
            v.dtype,
            tuple(v.strides[axis] for axis in inner) or (1,),
            v.slot,
            v.offset,
            v.phase,
            v.writable,
        )
        for name, v in views.items()
    }


def launches(items: Sequence[Item]) -> Iterator[tuple[int, dict[str, Any]]]:
    """The number of blocks and the arguments of each launch.

    Items share one if they would compile alike. Its lists are padded to a fixed length, so that
    the number of items compiles nothing. UNROLLED says whether the arrays are plain runs.
    """
    kinds: dict[Hashable, list[Item]] = {}
    for item in items:
        layouts = ((n, v.dtype, v.ndim, v.dense_rows, v.aligned) for n, v in item.views.items())
        kinds.setdefault((*layouts, *item.constants.items()), []).append(item)
    for alike in kinds.values():
        views, numbers, constants, _ = alike[0]
        length = _ROOM // (8 * (sum(1 + 2 * v.ndim for v in views.values()) + len(numbers) + 1))
        unrolled = all(v.ndim == 1 and v.dense_rows for v in views.values())
        for start in range(0, len(alike), length):
            own = alike[start : start + length]
            *firsts, blocks = itertools.accumulate((item.blocks for item in own), initial=0)
            spare = length - len(own)
            own += own[:1] * spare
            arguments: dict[str, Any] = {**constants, "UNROLLED": unrolled}
            arguments |= {name: tuple(item.views[name] for item in own) for name in views}
            arguments |= {name: tuple(item.numbers[name] for item in own) for name in numbers}
            yield blocks, arguments | {"first_blocks": (*firsts, *[_NO_BLOCK] * spare)}
