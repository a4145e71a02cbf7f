"""The keys and values of earlier tokens, with their lengths on the device."""

from __future__ import annotations

import math
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import numpy as np

from corekernels.ops.shared.copy import copy
from corekernels.ops.shared.fp8 import quantize_numpy
from corekernels.runtime import checks
from corekernels.runtime.backend import call
from corekernels.runtime.index_errors import OutOfBoundsError
from corekernels.runtime.op import Arrays, Op, Outputs
from corekernels.runtime.plan import Plan
from corekernels.runtime.source import kernels
from corekernels.runtime.views import (
    INDICES,
    VECTOR_BYTES,
    Array,
    Spec,
    ceil_div,
    dtype_name,
    next_power_of_two,
)

from . import pages
from .attention import AXES, MAX_TOKENS, attend, check_coded

_kernel = kernels(__file__, "cache.cu")

_FULL = "the cache must have room for the new tokens, got a sequence whose length is {}"
_THREADS, _FIRST_CAPACITY = 256, 256


@dataclass(frozen=True)
class KvCacheAppend(Op):
    name = "kv_cache_append"
    inputs = ("k", "v", "k_cache", "v_cache", "lengths", "page_table", "k_scales", "v_scales")
    optional = inputs[5:]
    mutates = ("k_cache", "v_cache", "lengths", "k_scales", "v_scales")
    results = ("ends",)
    reads_indices = True

    def check(self, t: Arrays) -> Outputs:
        checks.array("k", t.k, axes=AXES)
        if coded := check_coded(t, ("k_cache", "v_cache"), t.k.dtype):
            t = self.inputs_with(t, **coded)
        checks.array("k_cache", t.k_cache, axes=AXES)
        whole = (
            t.k_cache
            if t.page_table is None
            else pages.as_sequences(t.page_table, t.k_cache, t.k.shape[0])
        )
        (batch, capacity, *head), dtypes = whole.shape, (t.k_cache.dtype,)
        shape = (batch, t.k.shape[1], *head)
        checks.array("k", t.k, dtypes=dtypes, shape=shape, why="to match the cache")
        checks.array("v", t.v, dtypes=dtypes, shape=shape, why="to match k")
        checks.array("v_cache", t.v_cache, dtypes=dtypes, shape=t.k_cache.shape, why="like k_cache")
        checks.array("lengths", t.lengths, dtypes=INDICES, shape=(batch,), why="to match k")
        checks.number("the cache's capacity", capacity, most=MAX_TOKENS)
        checks.number("the number of new tokens", t.k.shape[1], most=capacity)
        return {"ends": Spec((batch,), t.lengths.dtype)}

    def forward(self, p: Plan, t: Arrays) -> None:
        table, tokens = t.page_table, t.k.shape[1]
        checked = table and pages.checked_lengths(p, table, t.k_cache, t.lengths, tokens, _FULL)
        growth: Any = {"lengths": t.lengths, "checked": checked, "ends": t.ends, "tokens": tokens}
        growth.update(flag=p.error_flag(_FULL), capacity=t.k_cache.shape[1], shared=2 * _THREADS)
        arrays = {name: getattr(t, name) for name in self.inputs[:4]}
        vec = VECTOR_BYTES // t.k.itemsize
        if t.k.shape[3] % vec or not all(array.aligned for array in arrays.values()):
            vec = 1
        count = t.k.size // vec
        at_once = bool(0 < count <= _THREADS and not t.k_scales)
        if not at_once:
            p.launch(_kernel("kv_cache_grow"), min(t.lengths.size, 1), _THREADS, **growth)
        arrays.update(growth if at_once else {"ends": t.ends.read_only()}, pages=table)
        if t.k_scales:
            rows = math.prod(t.k.shape[:3])
            arrays.update(k_scales=t.k_scales, v_scales=t.v_scales, rows=rows)
            p.launch(
                _kernel("kv_cache_write_fp8"), ceil_div(rows, _THREADS // 32), _THREADS, **arrays
            )
            return
        p.launch(
            _kernel("kv_cache_write"),
            ceil_div(count, _THREADS),
            _THREADS,
            VEC=vec,
            GROWS=at_once,
            INDEX="u32" if count < 2**31 else "u64",
            count=count,
            **arrays,
        )

    def forward_numpy(self, t: Arrays) -> None:
        batch, tokens = t.k.shape[:2]
        size, table = t.k_cache.shape[1], t.page_table
        capacity = size * (1 if table is None else table.shape[1])
        if (bad := t.lengths[(t.lengths < 0) | (t.lengths > capacity - tokens)]).size:
            raise OutOfBoundsError(_FULL.format(bad[0]))
        slots = np.arange(batch)[:, None], t.lengths[:, None] + np.arange(tokens)
        if table is not None:
            table = pages.host_pages(table, t.k_cache, t.lengths + tokens)
            slots = table[slots[0], slots[1] // size], slots[1] % size
        if t.k_scales is None:
            t.k_cache[slots], t.v_cache[slots] = t.k, t.v
        else:
            t.k_cache.view(np.uint8)[slots], t.k_scales[slots] = quantize_numpy(t.k, None)
            t.v_cache.view(np.uint8)[slots], t.v_scales[slots] = quantize_numpy(t.v, None)
        t.lengths += tokens
        t.ends[...] = t.lengths


def kv_cache_append(
    k: Array,
    v: Array,
    k_cache: Array,
    v_cache: Array,
    lengths: Array,
    *,
    page_table: Array | None = None,
    k_scales: Array | None = None,
    v_scales: Array | None = None,
) -> Array:
    """Write new keys and values after those that each sequence has, and advance `lengths`.

    It works in place, on arrays that the caller owns; `KVCache` owns them for you. If any
    sequence lacks room, nothing changes, and `OutOfBoundsError` is raised: on the host at once,
    on a GPU by `check_errors` or the next call.

    Args:
        k, v: Shape (batch, tokens, kv_heads, dim).
        k_cache, v_cache: Shape (batch, capacity, kv_heads, dim).
        lengths: Shape (batch,), integers: the tokens that each sequence has.
        page_table: As in `attention`. The caches are then pools of pages.
        k_scales, v_scales: Shaped like the caches but for a last axis of 1, in float32. The caches
            then hold FP8 codes, and each new key and value is rounded as by `quantize_fp8`.

    Returns:
        A copy of the new lengths, for `attention`; or -1s, which it turns into NaN, if there was
        no room.

    Example:
        >>> k_cache, v_cache = np.zeros((2, 1, 3, 1, 1), "float32")
        >>> new = np.float32([[[[7]]]])
        >>> kv_cache_append(new, new, k_cache, v_cache, np.int32([1])), k_cache.ravel()
        (array([2], dtype=int32), array([0., 7., 0.], dtype=float32))
    """
    return call(KvCacheAppend, (k, v, k_cache, v_cache, lengths, page_table, k_scales, v_scales))[0]


@dataclass(frozen=True)
class _Allocate(Op):
    """An empty cache for keys like `k`, from their own library."""

    capacity: int

    name = "_kv_cache"
    inputs = ("k",)
    results = ("k_cache", "v_cache", "lengths")

    def check(self, t: Arrays) -> Outputs:
        checks.array("k", t.k, axes=AXES)
        batch, _, heads, dim = t.k.shape
        # A head's keys lie together, since decoding reads them so.
        cache = Spec((batch, self.capacity, heads, dim), t.k.dtype, (0, 2, 1, 3))
        return {"k_cache": cache, "v_cache": cache, "lengths": Spec((batch,), "int32")}

    def forward(self, p: Plan, t: Arrays) -> None:
        copy(p, None, t.lengths.viewed_as("float32"))  # zero has the same bits

    def forward_numpy(self, t: Arrays) -> None:
        t.lengths[...] = 0


def _tokens(k: Array) -> int:
    """0 for what is no array of keys, which the op then refuses by name."""
    return k.shape[1] if getattr(k, "ndim", 0) > 1 else 0


class KVCache:
    """One layer's keys and values, for a batch of sequences.

    The first keys that it gets decide its library, device, dtype, batch and heads. Layers share
    a cache by calling `attend` with their queries alone, after the one that appends.

    Args:
        capacity: The most tokens in a sequence. With a capacity the arrays never move, so any
            call after the first can be captured in a CUDA graph. Without one the cache grows,
            and waits for the GPU to read its lengths whenever it may be full.

    Attributes:
        k, v: Shape (batch, capacity, kv_heads, dim). None until the first keys come.
        lengths: Shape (batch,), int32, beside the keys. Lower one to shorten that sequence alone.
            Assigning to it copies the values.

    Example:
        >>> cache, zero = KVCache(capacity=8), np.zeros((1, 1, 1, 1), "float32")
        >>> [cache.attend(zero, zero, zero + value).item() for value in (2, 4)]
        [2.0, 3.0]
        >>> cache.truncate(-1)
        >>> cache.lengths
        array([1], dtype=int32)
    """

    def __init__(self, capacity: int | None = None) -> None:
        self.capacity: int | None = checks.option("KVCache: capacity", capacity, "int | None")
        checks.number("KVCache: capacity", self.capacity, least=1, most=MAX_TOKENS)
        self.k: Array = None
        self.v: Array = None
        self._lengths: Array = None
        self._longest = 0  # no sequence is longer; only a growing cache needs to know

    @property
    def lengths(self) -> Array:
        return self._lengths

    @lengths.setter
    def lengths(self, given: Array) -> None:
        own = self._lengths
        if given is own:  # as after `cache.lengths -= 1`
            return
        if given is not None:
            given = given if hasattr(given, "dtype") else np.asarray(given)
            spec = Spec(tuple(given.shape), dtype_name(given.dtype))
            checks.array("KVCache: lengths", spec, dtypes=INDICES, axes="batch")
        # Appending writes to the lengths, so they must never be the caller's array.
        if given is None or own is None or own.shape != given.shape:
            self._lengths = deepcopy(given)
        elif isinstance(given, type(own)):
            own[...] = given.clip(-(2**31), 2**31 - 1)  # in place: a CUDA graph may read them
        else:
            for at, length in enumerate(given.tolist()):
                own[at] = length
        if self.capacity is None:
            self._longest = self._read_longest()

    def append(self, k: Array, v: Array) -> None:
        """Add keys and values (batch, tokens, kv_heads, dim), as `kv_cache_append` does."""
        self._append(k, v)

    def attend(
        self, q: Array, k: Array | None = None, v: Array | None = None, **options: Any
    ) -> Any:
        """Append `k` and `v`, if given, then run `attention` of `q` over all that is stored.

        `options` are those of `attention`, but for `lengths` and the offsets. A call that raises
        leaves the cache as it was. There is no backward.
        """
        if k is None and v is None:
            if self.k is None:
                raise ValueError("KVCache: nothing is stored yet; give k and v, or append first")
            return self._attend(q, self.lengths, **options)
        before = vars(self).copy()
        ends = self._append(k, v)
        try:
            return self._attend(q, ends, **options)
        except BaseException:
            self.lengths[...] = self.lengths - (ends >= 0) * _tokens(k)
            vars(self).update(before)
            raise

    def truncate(self, length: int) -> None:
        """Cut each sequence as `[:length]` would: a negative length drops that many tokens."""
        length = checks.option("KVCache: length", length, "int")
        drop, most = (-length, MAX_TOKENS) if length < 0 else (0, length)
        drop, most = min(drop, MAX_TOKENS), min(most, MAX_TOKENS)
        if self.lengths is not None:
            self.lengths[...] = (self.lengths - drop).clip(0, most)
        self._longest = min(max(self._longest - drop, 0), most)

    def reset(self) -> None:
        """Forget all tokens. A growing cache also gives up its arrays, and so its batch size."""
        if self.capacity is None:
            self.k = self.v = self.lengths = None
        self.truncate(0)

    def _attend(
        self, q: Array, ends: Array, /, mask: Array = None, sinks: Array = None, **options: Any
    ) -> Any:
        arrays = (q, self.k, self.v, mask, ends, None, None, sinks, None, None, None)
        return attend(arrays, True, **options)

    def _append(self, k: Array, v: Array) -> Array:
        tokens = _tokens(k)
        if self.k is None:
            stored = self._allocate(k, tokens)
        else:
            if self.capacity is None:
                self._make_room(tokens)
            stored = self.k, self.v, self._lengths
        ends = kv_cache_append(k, v, *stored)
        self.k, self.v, self._lengths = stored
        self._longest += tokens
        return ends

    def _allocate(self, like: Array, tokens: int) -> tuple[Array, ...]:
        capacity = self.capacity or max(next_power_of_two(tokens), _FIRST_CAPACITY)
        return tuple(call(_Allocate, (like,), _Allocate.options(capacity=capacity)))

    def _read_longest(self) -> int:
        return 0 if self._lengths is None else int(max([0, *self._lengths.tolist()]))

    def _make_room(self, tokens: int) -> None:
        capacity = self.k.shape[1]
        if self._longest + tokens <= capacity:
            return
        # The caller may have lowered the lengths, and only they can tell.
        self._longest = min(self._read_longest(), capacity)
        if self._longest + tokens > capacity:
            larger = self._allocate(self.k, self._longest + tokens)
            kv_cache_append(self.k, self.v, *larger)
            self.k, self.v = larger[:2]
