"""Where each sequence's queries and keys lie, and how the kernels' tasks are ordered."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from corekernels.ops.shared.offsets import BAD_OFFSET, host_offsets
from corekernels.runtime.index_errors import OutOfBoundsError
from corekernels.runtime.op import Arrays
from corekernels.runtime.plan import Plan
from corekernels.runtime.source import kernels
from corekernels.runtime.views import ceil_div, larger, smaller

_kernel = kernels(__file__, "spans.cu")

NO_ROOM = -1
"""The length that stands for a sequence whose cache was full."""
BAD_LENGTH = "lengths must be from 0 to the number of keys in k, got {}"

_BAD_KEY_OFFSET = "cu_seqlens_k must rise from 0 to the number of keys, got {}"
_SECTION_BYTES = 16 * 2**20  # that stay in L2 while their heads are served
_PARTS, _PART_TOKENS = 8, 16384


def tiles_of(
    p: Plan, t: Arrays, rows: int, reach: dict[str, Any], group: int = 1, sides: int = 1
) -> dict[str, Any]:
    """The arguments by which a kernel finds its tiles of queries and, with two `sides`, of keys.

    A tile has `rows` rows, and each token `group` of them. For a packed row, `tiles` is a bound.
    """
    tokens, keys = t.q.shape[1], t.k.shape[1]
    sizes = (tokens * group, keys)[:sides]
    if t.cu_seqlens is None:
        return {"table": None, "tiles": tuple(ceil_div(size, rows) for size in sizes)}
    tiles = tuple(size // rows + t.cu_seqlens.shape[0] for size in sizes)
    table = p.empty((sides, 1 + max(tiles), 8), "int32")
    p.launch(
        _kernel("attention_spans"),
        sides,
        1024,
        shared=8192,
        offsets=t.cu_seqlens,
        key_offsets=t.cu_seqlens_k or t.cu_seqlens,
        table=table,
        flag=p.error_flag(BAD_OFFSET),
        key_flag=p.error_flag(_BAD_KEY_OFFSET if t.cu_seqlens_k else BAD_OFFSET),
        tokens=tokens,
        keys=keys,
        group=group,
        rows=rows,
        part=larger(ceil_div(tokens, _PARTS), _PART_TOKENS),
        behind=reach["behind"],
        ahead=reach["ahead"],
    )
    return {"table": table.read_only(), "tiles": tiles}


def section(streamed_bytes: int, sharing: int, all_heads: int) -> int:
    """The heads that are served together, if each `sharing` of them stream that many bytes."""
    return smaller(larger(1, _SECTION_BYTES // streamed_bytes) * sharing, all_heads)


class Span(NamedTuple):
    """A sequence, on the host."""

    batch: int
    tokens: range
    keys: range
    bad: bool = False


def host_spans(t: Arrays) -> Iterator[Span]:
    (batch, tokens, *_), keys = t.q.shape, t.k.shape[1]
    if t.cu_seqlens is not None:
        offsets = key_offsets = host_offsets(t.cu_seqlens, tokens)
        if t.cu_seqlens_k is not None:
            key_offsets = host_offsets(t.cu_seqlens_k, keys, _BAD_KEY_OFFSET)
        pairs = zip(itertools.pairwise(offsets), itertools.pairwise(key_offsets), strict=True)
        return (Span(0, range(*own), range(*others)) for own, others in pairs)
    lengths = np.full(batch, keys) if t.lengths is None else t.lengths
    if (bad := lengths[(lengths < NO_ROOM) | (lengths > keys)]).size:
        raise OutOfBoundsError(BAD_LENGTH.format(bad[0]))
    return (
        Span(b, range(tokens), range(max(length, 0)), length == NO_ROOM)
        for b, length in enumerate(lengths.tolist())
    )
