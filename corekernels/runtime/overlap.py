"""Refuses outputs that share memory with themselves or with other arrays of the call."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace

import numpy as np

from .views import View

_MAX_SAFE = 64  # distances remembered for each pair of arrays whose extents meet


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
    given: Mapping[str, View],
    written: Sequence[str],
    aliases: Mapping[str, tuple[str, ...]],
) -> Callable[[Sequence[int]], None] | None:
    """Check the `written` arrays, and return the part of the check that needs their addresses."""
    pairs: list[tuple[int, int, int, int, bool, set[int]]] = []
    for at, name in enumerate(written):
        view = given[name]
        if not view.writable:
            raise ValueError(f"the array for {name} must be writable, got a read-only one")
        if view.size and _repeats(view):
            raise ValueError(
                f"the array for {name} must not overlap itself, "
                f"got shape {view.shape} with strides {view.strides}"
            )
        low, high = _extent(view)
        for other_name, other in given.items():
            if view.size and other.size and other_name not in written[: at + 1]:
                start, end = _extent(other)
                same = other.itemsize == view.itemsize and _steps(other) == _steps(view)
                may_be = same and other_name in aliases.get(name, ())
                pairs.append((view.slot, other.slot, low - end, high - start, may_be, set()))
    by_slot = {view.slot: (name, view) for name, view in given.items()}

    def check(addresses: Sequence[int]) -> None:
        for a, b, low, high, may_be, safe in pairs:
            distance = addresses[b] - addresses[a]
            if low < distance < high and distance not in safe:
                (name, view), (other_name, other) = by_slot[a], by_slot[b]
                if not (may_be and distance == 0) and _share(view, other, distance):
                    raise ValueError(f"{op_name}: the array for {name} overlaps {other_name}")
                if len(safe) >= _MAX_SAFE:
                    safe.clear()
                safe.add(distance)

    return check if pairs else None
