"""Keys and values in pages: token i of sequence b is at [page_table[b, i // size], i % size]."""

from __future__ import annotations

from typing import Any

import numpy as np

from corekernels.runtime import checks
from corekernels.runtime.index_errors import OutOfBoundsError
from corekernels.runtime.plan import Plan
from corekernels.runtime.source import kernels
from corekernels.runtime.views import INDICES, Array, Spec, View

_kernel = kernels(__file__, "pages.cu")

_BAD_PAGE = "page_table must name pages from 0 to one below their number, got {}"


def as_sequences(table: Spec, pool: Any, batch: int) -> Spec:
    """What a pool of pages stands for."""
    checks.array("page_table", table, dtypes=INDICES, axes="batch, pages")
    shape = (batch, table.shape[1])
    checks.array("page_table", table, dtypes=INDICES, shape=shape, why="to match the batch")
    checks.number("the size of a page", pool.shape[1], least=1)
    return Spec((batch, table.shape[1] * pool.shape[1], *pool.shape[2:]), pool.dtype)


def checked_lengths(
    p: Plan, table: View, pool: View, lengths: View, tokens: int, cause: str
) -> View:
    """`lengths`, with -1 for a sequence that has no room for `tokens` more, or a bad page."""
    checked = p.empty(lengths.shape, lengths.dtype)
    flags: Any = {"bad_page": p.error_flag(_BAD_PAGE), "bad_length": p.error_flag(cause)}
    sizes: Any = {"count": pool.shape[0], "page_size": pool.shape[1], "tokens": tokens}
    arrays: Any = {"pages": table, "lengths": lengths.read_only(), "checked": checked}
    p.launch(_kernel("check_pages"), lengths.size, 256, shared=512, **arrays, **sizes, **flags)
    return checked.read_only()


def host_pages(table: Array, pool: Array, ends: Array) -> Array:
    """The table with zeros for the pages that are not in use. Raises if another is bad."""
    used = np.arange(table.shape[1]) * pool.shape[1] < ends[:, None]
    if (bad := table[used & ((table < 0) | (table >= len(pool)))]).size:
        raise OutOfBoundsError(_BAD_PAGE.format(bad[0]))
    return np.where(used, table, 0)
