"""Sequences as rows of a batch, or packed into one row by `cu_seqlens`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise, zip_longest
from typing import Any

from corekernels.ops.shared.offsets import BAD_OFFSET, host_offsets
from corekernels.runtime.plan import Plan
from corekernels.runtime.source import kernels
from corekernels.runtime.views import Array, View, ceil_div

_kernel = kernels(__file__, "sequences.cu")


@dataclass(frozen=True)
class Sequences:
    """What `sequences.cuh` needs to find a sequence."""

    count: int
    length: int
    """Of a row of the batch."""
    offsets: View | None

    @classmethod
    def checked(cls, p: Plan, cu_seqlens: View | None, y: Any, *others: View | None) -> Sequences:
        """Plan the check of `cu_seqlens`, whose failure fills up to five outputs with NaN."""
        if cu_seqlens is None:
            return cls(y.shape[0], y.shape[1], None)
        offsets, flag = p.empty(cu_seqlens.shape, "int64"), p.error_flag(BAD_OFFSET)
        arguments: Any = {"given": cu_seqlens, "offsets": offsets, "y": y}
        arguments |= zip_longest(("second", "third", "fourth", "fifth"), others)
        p.launch(_kernel("check_offsets"), 1, 256, shared=512, flag=flag, **arguments)
        return cls(offsets.size - 1, y.shape[1], offsets.read_only())

    @property
    def arguments(self) -> dict[str, Any]:
        return {"offsets": self.offsets, "length": self.length}

    @property
    def longest(self) -> int:
        """The most tokens that a sequence can have if none is empty."""
        return self.length if self.offsets is None else self.length - self.count + 1

    def slots(self, tile: int) -> int:
        if self.offsets is None or not self.count:
            return self.count * max(ceil_div(self.length, tile), 1)
        return self.length // tile + self.count


def host_spans(cu_seqlens: Array | None, length: int) -> Iterator[tuple[slice, slice]]:
    """Groups of sequences of one length: their place among the states, and their tokens."""
    if cu_seqlens is None:
        yield slice(None), slice(None)
        return
    for n, (start, end) in enumerate(pairwise(host_offsets(cu_seqlens, length))):
        yield slice(n, n + 1), slice(start, end)
