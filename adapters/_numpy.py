"""NumPy arrays. They run each op's NumPy path."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
from numpy.ma import isMaskedArray

from corekernels.runtime.backend import HOST, Backend, OtherKind
from corekernels.runtime.views import Array, Spec, View, numpy_dtype

from ._arrays import register, view_of


class NumpyBackend(Backend):
    def fingerprint(self, arrays: Sequence[Array], key: list[Hashable]) -> list[int]:
        for a in arrays:
            if a is not None and (not isinstance(a, np.ndarray) or isMaskedArray(a)):
                raise OtherKind
            key.append(a if a is None else (a.shape, a.strides, a.dtype, a.flags.writeable))
        return [0 if a is None else self.address(a) for a in arrays]

    def view(self, array: Array) -> tuple[View, int]:
        return view_of(array, array.flags.writeable), HOST

    def allocator(self, spec: Spec, index: int) -> Callable[[], Array]:
        order = spec.order or range(spec.ndim)
        stored, dtype = [spec.shape[axis] for axis in order], numpy_dtype(spec.dtype)
        if spec.order is None:
            return lambda: np.empty(stored, dtype)
        return lambda: np.empty(stored, dtype).transpose(np.argsort(order))

    def address(self, array: Array) -> int:
        return array.ctypes.data

    def to_numpy(self, array: Array) -> np.ndarray[Any, Any]:
        return np.asarray(array)


BACKEND = NumpyBackend()
register(np.ndarray, BACKEND)
