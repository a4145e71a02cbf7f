"""What the core knows of an array: shape, dtype and strides, but never its address."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

Array = Any
"""A CuPy, NumPy, torch or other DLPack array."""

FLOATS = ("float32", "float16", "bfloat16")
INDICES = ("int64", "int32")

CUDA_TYPES = {
    "float32": "float",
    "float16": "half",
    "bfloat16": "bf16",
    "int64": "i64",
    "int32": "int",
    "uint8": "u8",
    "bool": "u8",
    "float8_e4m3fn": "u8",
}

VECTOR_BYTES = 16
"""The widest load a thread can make."""


def numpy_dtype(name: str) -> np.dtype[Any]:
    return np.dtype(getattr(ml_dtypes, name, name))


def host_array(
    owner: Any,
    address: int,
    shape: tuple[int, ...],
    byte_strides: tuple[int, ...] | None,
    dtype: np.dtype[Any],
    writable: bool = True,
) -> Array:
    """A NumPy view of host memory, which keeps the memory's `owner` alive."""
    if not address:
        return np.empty(shape, dtype)
    interface = {
        "data": (address, not writable),
        "shape": shape,
        "strides": byte_strides,
        "typestr": f"V{dtype.itemsize}",
        "version": 3,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner)).view(dtype)


def dtype_name(dtype: Any) -> Any:
    """The name of a NumPy or torch dtype or scalar type. A name or None stays as it is."""
    if dtype is None or isinstance(dtype, str):
        return dtype
    return dtype.__name__ if isinstance(dtype, type) else str(dtype).rpartition(".")[2]


_ITEMSIZES = {name: numpy_dtype(name).itemsize for name in CUDA_TYPES}


def itemsize(dtype: str) -> int:
    return _ITEMSIZES[dtype]


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def larger(a: int, b: int) -> int:
    """`max` with no comparison, so that one template serves sizes on either side."""
    return (a + b + abs(a - b)) // 2


def smaller(a: int, b: int) -> int:
    return a + b - larger(a, b)


def next_power_of_two(a: int) -> int:
    return 1 << max(a - 1, 0).bit_length()


def _picked(part: slice, n: int) -> tuple[int, int, int]:
    """A slice's start, length and step. Unlike `range`, this leaves traced sizes free."""
    if part.step is not None:
        picked = range(n)[part]
        return picked.start, len(picked), picked.step
    start, stop = (
        otherwise if end is None else max(end + n, 0) if end < 0 else min(end, n)
        for end, otherwise in ((part.start, 0), (part.stop, n))
    )
    return start, n if part.start is part.stop is None else max(stop - start, 0), 1


def pieces(size: int, most: int) -> list[slice]:
    """Cuts `size` into slices of `most`. Of a traced size, only their count is fixed."""
    count = int(ceil_div(size, most))
    return [slice(i * most, size if i == count - 1 else (i + 1) * most) for i in range(count)]


class Spec(NamedTuple):
    """A dense array, before it exists. Under torch.compile the sizes may be symbolic."""

    shape: tuple[int, ...]
    dtype: str
    order: tuple[int, ...] | None = None
    """The axes from outermost to innermost in memory. None is row-major."""

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * itemsize(self.dtype)

    @property
    def strides(self) -> tuple[int, ...]:
        strides, step = [0] * self.ndim, 1
        for axis in reversed(self.order or range(self.ndim)):
            strides[axis] = step
            step = step * (self.shape[axis] or 1)
        return tuple(strides)


@dataclass(frozen=True, slots=True)
class View:
    """A strided window on one of a call's buffers. It is indexed like a NumPy array."""

    shape: tuple[int, ...]
    dtype: str
    strides: tuple[int, ...]
    """In elements."""
    slot: int = 0
    """Which buffer of the call."""
    offset: int = 0
    """Elements from the buffer's first to this view's first."""
    phase: int = 0
    """The buffer's address modulo VECTOR_BYTES."""
    writable: bool = True

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return itemsize(self.dtype)

    @property
    def contiguous(self) -> bool:
        return self.size <= 1 or self.merged().strides == (1,)

    @property
    def alignment(self) -> int:
        """The largest power of two, up to 16, that divides the address of every row."""
        bits = self.phase + self.offset * self.itemsize
        for n, step in zip(self.shape[:-1], self.strides):
            if n > 1:
                bits |= step * self.itemsize
        return next(size for size in (VECTOR_BYTES, 8, 4, 2, 1) if not bits % size)

    @property
    def dense_rows(self) -> bool:
        """Whether neighbours along the last axis are neighbours in memory."""
        return not self.shape or self.shape[-1] <= 1 or self.strides[-1] == 1

    @property
    def aligned(self) -> bool:
        """Whether every row can be read with 16-byte loads."""
        return self.dense_rows and self.alignment == VECTOR_BYTES

    @property
    def T(self) -> View:
        return self.permute(*reversed(range(self.ndim)))

    @property
    def mT(self) -> View:
        return self.move_last(-2)

    def read_only(self) -> View:
        return replace(self, writable=False)

    def viewed_as(self, dtype: str) -> View:
        """The same bytes. Rows must be dense, and start and end on whole elements of `dtype`."""
        old, new = self.itemsize, itemsize(dtype)
        shape = (*self.shape[:-1], self.shape[-1] * old // new)
        strides = (*(step * old // new for step in self.strides[:-1]), 1)
        return replace(
            self, shape=shape, dtype=dtype, strides=strides, offset=self.offset * old // new
        )

    def permute(self, *axes: int) -> View:
        return self._with([(self.shape[a], self.strides[a]) for a in axes])

    def move_last(self, axis: int) -> View:
        axis %= self.ndim
        return self.permute(*(a for a in range(self.ndim) if a != axis), axis)

    def broadcast_to(self, shape: Sequence[int]) -> View:
        own = [(1, 0)] * (len(shape) - self.ndim) + self._axes()
        return self._with([(n, s if m == n else 0) for n, (m, s) in zip(shape, own, strict=True)])

    def split(self, axis: int, *sizes: int) -> View:
        """Unflatten one axis into several."""
        axes, axis = self._axes(), axis % self.ndim
        step = axes[axis][1]
        axes[axis : axis + 1] = [(n, step * math.prod(sizes[i + 1 :])) for i, n in enumerate(sizes)]
        return self._with(axes)

    def reshape(self, *shape: int) -> View:
        """The same elements in another shape. They must be evenly spaced."""
        flat = self.merged()
        if flat.ndim != 1 or math.prod(shape) != self.size:
            raise RuntimeError(f"can't view {self} as {shape}")
        return flat.split(0, *shape)

    def merged(self, keep: int = 0) -> View:
        """Join the axes before the last `keep` into as few as the strides allow, at least one."""
        axes, lead = self._axes(), self.ndim - keep
        joined: list[tuple[int, int]] = []
        for n, step in axes[:lead]:
            if joined and n != 1 and (joined[-1][1] == n * step or not self.size):
                joined[-1] = (joined[-1][0] * n, step)
            elif n != 1:
                joined.append((n, step))
        return self._with((joined or [(1, 0)]) + axes[lead:])

    def __getitem__(self, index: Any) -> View:
        parts = list(index) if isinstance(index, tuple) else [index]
        if Ellipsis not in parts:
            parts.append(Ellipsis)
        at = parts.index(Ellipsis)
        parts[at : at + 1] = [slice(None)] * (self.ndim + 1 - sum(p is not None for p in parts))
        remaining, axes, offset = iter(self._axes()), [], self.offset
        for part in parts:
            if part is None:
                axes.append((1, 0))
                continue
            n, step = next(remaining)
            if isinstance(part, slice):
                part, count, stride = _picked(part, n)
                axes.append((count, step * stride))
            elif not -n <= part < n:
                raise IndexError(f"index {part} is outside an axis of {n}")
            elif part < 0:
                part += n
            offset += part * step
        return replace(self._with(axes), offset=offset)

    def _axes(self) -> list[tuple[int, int]]:
        return list(zip(self.shape, self.strides, strict=True))

    def _with(self, axes: list[tuple[int, int]]) -> View:
        return replace(self, shape=tuple(n for n, _ in axes), strides=tuple(s for _, s in axes))
