"""NumPy arrays. They run each op's NumPy path."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from numpy.ma import isMaskedArray

from corekernels.runtime.backend import HOST, Allocator, Backend, OtherKind
from corekernels.runtime.views import VECTOR_BYTES, Array, View, numpy_dtype

from ._arrays import dense_allocator, register, view_of


class NumpyBackend(Backend):
    strides_in_bytes = True

    def fingerprint(self, arrays: Sequence[Array], key: list[Hashable]) -> list[int]:
        addresses = []
        for a in arrays:
            if a is None:
                key.append(None)
                addresses.append(0)
            elif isinstance(a, np.ndarray) and not isMaskedArray(a):
                addresses.append(address := self.address(a))
                key += (a.shape, a.strides, a.dtype, a.flags.writeable, address % VECTOR_BYTES)
            else:
                raise OtherKind
        return addresses

    def view(self, array: Array) -> tuple[View, int]:
        return view_of(array, array.flags.writeable), HOST

    def allocator(self, dtype: str, order: tuple[int, ...] | None, index: int) -> Allocator:
        return dense_allocator(np.empty, numpy_dtype(dtype), order)

    def address(self, array: Array) -> int:
        return array.ctypes.data

    def to_numpy(self, array: Array) -> np.ndarray[Any, Any]:
        return np.asarray(array)


BACKEND = NumpyBackend()
register(np.ndarray, BACKEND)
