"""Bad indices that kernels find, which the host learns of later without waiting."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

FLAG_WORDS = 256


class OutOfBoundsError(ValueError, AssertionError):
    """A label, expert id or position lies outside its range."""


class ErrorFlags:
    """Pairs (raised, value) in host memory that a device can write: one for each op and cause."""

    def __init__(self, words: np.ndarray[Any, Any], address: int, wait: Callable[[], None]) -> None:
        self.address, self._words, self._wait = address, words, wait
        self._offsets: dict[tuple[str, str], int] = {}
        self._lock = threading.Lock()
        words[:] = 0
        _ALL.append(self)

    def reserve(self, op_name: str, cause: str) -> int:
        with self._lock:
            return self._offsets.setdefault((op_name, cause), 2 * len(self._offsets))

    def raised(self, op_name: str | None = None) -> list[tuple[str, str, int]]:
        flags: Iterable[tuple[tuple[str, str], int]] = tuple(self._offsets.items())
        return [
            (n, cause, at) for (n, cause), at in flags if self._words[at] and op_name in (n, None)
        ]

    def check(self, op_name: str | None = None) -> None:
        """Wait for the device, then raise and clear what it has reported."""
        self._wait()
        found = []
        for name, cause, at in self.raised(op_name):
            found.append(f"{name}: {cause.format(self._words[at + 1])}")
            self._words[at] = 0
        if found:
            raise OutOfBoundsError("; ".join(found) + " (found on the GPU by an earlier call)")


_ALL: list[ErrorFlags] = []


def check_errors() -> None:
    """Wait for every GPU in use, and raise if a kernel has met a bad index.

    A kernel that meets a label, expert id or position out of range makes the affected result
    NaN and records the cause. The next eager call of the same op raises it too.

    Raises:
        OutOfBoundsError: Once for each cause. It names the op and one bad value.
    """
    for flags in _ALL:
        flags.check()
