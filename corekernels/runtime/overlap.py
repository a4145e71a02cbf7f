"""Refuses outputs that share memory with themselves or with other arrays of the call."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from types import SimpleNamespace

import numpy as np

from .views import View

_MAX_SAFE = 64  # sets of addresses remembered


def _extent(view: View) -> tuple[int, int]:
    """The bytes that a view spans, relative to its first element."""
    reaches = [(n - 1) * s * view.itemsize for n, s in zip(view.shape, view.strides, strict=True)]
    return sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0) + view.itemsize


def _steps(view: View) -> list[tuple[int, int]]:
    return [(s, n) for n, s in zip(view.shape, view.strides, strict=True) if n > 1]


def _repeats(view: View) -> bool:
    span = 1
    for step, n in sorted((abs(s), n) for s, n in _steps(view)):
        if step < span:
            return True
        span += (n - 1) * step
    return False


@functools.lru_cache(maxsize=1024)
def _share(a: View, b: View, distance: int) -> bool:
    """Whether two views whose extents meet have an element in common: slices of qkv don't."""

    def stand_in(view: View, address: int) -> np.ndarray:
        interface = {
            "data": (address, True),  # never read
            "shape": view.shape,
            "strides": tuple(s * view.itemsize for s in view.strides),
            "typestr": f"V{view.itemsize}",
            "version": 3,
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface))

    try:
        return np.shares_memory(stand_in(a, 1 << 50), stand_in(b, (1 << 50) + distance), 10**6)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def guard(
    op_name: str,
    given: Sequence[tuple[str, View]],
    written: Collection[str],
    aliases: Mapping[str, tuple[str, ...]],
) -> Callable[[Sequence[int]], None]:
    """Check the `written` arrays, and return the part of the check that needs their addresses."""
    for name, view in given:
        if name in written and not view.writable:
            raise ValueError(f"the array for {name} must be writable, got a read-only one")
        if name in written and view.size and _repeats(view):
            raise ValueError(
                f"the array for {name} must not overlap itself, "
                f"got shape {view.shape} with strides {view.strides}"
            )
    extents = [(view.slot, *_extent(view)) for _, view in given if view.size]
    by_slot = {view.slot: (name, view) for name, view in given}
    safe: set[tuple[int, ...]] = set()

    def compare(a: int, b: int, addresses: Sequence[int]) -> None:
        """Two arrays whose extents meet."""
        a, b = sorted((a, b), key=lambda slot: (by_slot[slot][0] not in written, slot))
        (name, view), (other_name, other) = by_slot[a], by_slot[b]
        distance = addresses[b] - addresses[a]
        same = not distance and other.itemsize == view.itemsize and _steps(other) == _steps(view)
        allowed = name not in written or (same and other_name in aliases.get(name, ()))
        if not allowed and _share(view, other, distance):
            raise ValueError(f"{op_name}: the array for {name} overlaps {other_name}")

    def check(addresses: Sequence[int]) -> None:
        if (key := tuple(addresses)) in safe:
            return
        starts = [key[slot] + low for slot, low, _ in extents]
        ends = [key[slot] + high for slot, _, high in extents]
        if any(map(operator.gt, sorted(ends), sorted(starts)[1:])):  # some extents meet
            unended: list[tuple[int, int]] = []
            for start, end, (a, _, _) in sorted(zip(starts, ends, extents, strict=True)):
                unended = [each for each in unended if each[0] > start]
                for _, b in unended:
                    compare(a, b, key)
                unended.append((end, a))
        if len(safe) >= _MAX_SAFE:
            safe.clear()
        safe.add(key)

    return check
