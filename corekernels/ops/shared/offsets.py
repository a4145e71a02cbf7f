"""`cu_seqlens`: the offsets of sequences that are packed into one row."""

from __future__ import annotations

from itertools import pairwise

from corekernels.runtime import checks
from corekernels.runtime.index_errors import OutOfBoundsError
from corekernels.runtime.views import INDICES, Array, Spec

BAD_OFFSET = "cu_seqlens must rise from 0 to the number of tokens, got {}"


def count_sequences(name: str, x: Spec, cu_seqlens: Spec | None) -> int:
    """Check `cu_seqlens` against `x`, whose first axes are the batch and the tokens."""
    if cu_seqlens is None:
        return x.shape[0]
    checks.array("cu_seqlens", cu_seqlens, dtypes=INDICES, axes="sequences + 1")
    if cu_seqlens.shape[0] < 1:
        raise ValueError("cu_seqlens must start with 0, got an empty array")
    if x.shape[0] != 1:
        raise ValueError(f"{name} must have a batch of 1 with cu_seqlens, got shape {x.shape}")
    return cu_seqlens.shape[0] - 1


def host_offsets(cu_seqlens: Array, length: int, cause: str = BAD_OFFSET) -> list[int]:
    """The offsets, once they are seen to rise from 0 to `length`."""
    offsets: list[int] = cu_seqlens.tolist()
    bad = [end for start, end in pairwise(offsets) if not start <= end <= length]
    bad += [got for got, needed in ((offsets[0], 0), (offsets[-1], length)) if got != needed]
    if bad:
        raise OutOfBoundsError(cause.format(bad[0]))
    return offsets
