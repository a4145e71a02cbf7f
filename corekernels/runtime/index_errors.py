"""Bad indices and numbers that kernels find, which the host learns of later without waiting."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from .lock import LOCK

FLAG_WORDS = 256


class OutOfBoundsError(ValueError, AssertionError):
    """A label, expert id, position, divisor or global scale lies outside its range."""


class ErrorFlags:
    """Pairs (raised, value) in host memory that a device can write: one for each op and cause."""

    def __init__(self, words: np.ndarray[Any, Any], address: int, wait: Callable[[], None]) -> None:
        self.address, self._words, self._wait = address, words, wait
        self._offsets: dict[tuple[str, str], int] = {}
        self._of_op: dict[str, list[int]] = {}
        words[:] = 0
        _ALL.append(self)

    def reserve(self, op_name: str, cause: str) -> int:
        """`cause` shows the value as `{}`, or as `{number}` if it is the bits of a float32."""
        with LOCK:
            at = self._offsets.setdefault((op_name, cause), 2 * len(self._offsets))
            if at not in (offsets := self._of_op.setdefault(op_name, [])):
                offsets.append(at)
            return at

    def watcher(self, op_name: str) -> Callable[[], int]:
        """Return a test of whether the op has reported anything, quick enough for every call."""
        offsets, words = self._of_op.setdefault(op_name, []), self._words.data.cast("B").cast("q")

        def has_reported() -> int:
            for at in offsets:  # a generator takes three times as long
                if words[at]:
                    return 1
            return 0

        return has_reported

    def check(self, op_name: str | None = None) -> None:
        """Wait for the device, then raise and clear what it has reported."""
        self._wait()
        found = {}
        for (name, cause), at in tuple(self._offsets.items()):
            if not self._words[at] or op_name not in (name, None):
                continue
            word = self._words[at + 1]
            number = word.astype(np.uint32).view(np.float32)
            found[at] = f"{name}: {cause.format(word, number=number)}"
        if not found:
            return
        try:
            raise OutOfBoundsError(
                f"{'; '.join(found.values())} (found on the GPU by an earlier call)"
            )
        except OutOfBoundsError:  # cleared last, so that an interrupt can't lose the report
            self._words[list(found)] = 0
            raise


_ALL: list[ErrorFlags] = []


def check_errors() -> None:
    """Wait for every GPU in use, and raise if a kernel has met a value out of range.

    A kernel that meets a bad label, expert id, position, divisor or global scale makes the
    affected result NaN and records the cause. The next eager call of the same op raises it too.

    Raises:
        OutOfBoundsError: Once for each cause. It names the op and one bad value.
    """
    for flags in _ALL:
        flags.check()
