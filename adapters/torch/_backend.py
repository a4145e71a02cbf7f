"""torch tensors: torch's current stream and allocator."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch

from corekernels.runtime.backend import HOST, Allocator, Backend
from corekernels.runtime.views import CUDA_TYPES, Array, View, host_array, numpy_dtype

from ._internals import current_gpu, empty_on_current_gpu, raw_stream

DTYPES = {name: getattr(torch, name) for name in CUDA_TYPES}
NAMES = {dtype: name for name, dtype in DTYPES.items()}

_HAS_PRECISIONS = hasattr(torch.backends, "fp32_precision")


def name_of(dtype: torch.dtype) -> str:
    """Names any dtype: the op refuses one that it can't take, and says what it needs."""
    return NAMES.get(dtype) or str(dtype).removeprefix("torch.")


class TorchBackend(Backend):
    pools_scratch = True

    def fingerprint(self, arrays: Sequence[Array], key: list[Hashable]) -> list[int]:
        addresses = []
        for t in arrays:
            if t is None:
                key.append(None)
                addresses.append(0)
            else:
                address = t.data_ptr()
                key += (t.shape, t.stride(), t.dtype, t.device, address & 15 if address else None)
                addresses.append(address)
        return addresses

    def view(self, array: Array) -> tuple[View, int]:
        if array.device.type not in ("cpu", "cuda"):
            raise ValueError(f"must be on the CPU or a CUDA device, got {array.device}")
        if array.numel() and not array.data_ptr():
            raise ValueError("has no memory")
        view = View(tuple(array.shape), name_of(array.dtype), array.stride())
        return view, array.device.index if array.is_cuda else HOST

    def allocator(self, dtype: str, order: tuple[int, ...] | None, index: int) -> Allocator:
        kind, current = DTYPES[dtype], self.current_device
        device = torch.device("cpu") if index == HOST else torch.device("cuda", index)
        anywhere = functools.partial(torch.empty_strided, dtype=kind, device=device)
        if index == HOST:
            return anywhere
        return lambda shape, strides: (
            empty_on_current_gpu(shape, strides, kind)
            if current() == index
            else anywhere(shape, strides)
        )

    def allocator_if_current(
        self,
        dtype: str,
        order: tuple[int, ...] | None,
        index: int,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
    ) -> Callable[[], Array]:
        return functools.partial(empty_on_current_gpu, shape, strides, DTYPES[dtype])

    address = staticmethod(torch.Tensor.data_ptr)  # type: ignore[assignment]

    def to_numpy(self, array: Array) -> np.ndarray[Any, Any]:
        # Before NumPy 2.2.5 a DLPack view is read-only, and Tensor.numpy() leaves the storage
        # unable to be resized, which FSDP needs.
        dtype = numpy_dtype(NAMES[array.dtype])
        strides = tuple(step * dtype.itemsize for step in array.stride())
        return host_array(array, array.data_ptr(), tuple(array.shape), strides, dtype)

    stream = staticmethod(raw_stream)
    current_device = staticmethod(current_gpu)

    def allows_tf32(self) -> bool:
        matmul = torch.backends.cuda.matmul
        # From torch 2.9 the older flag raises once the newer one has been used.
        return matmul.fp32_precision == "tf32" if _HAS_PRECISIONS else matmul.allow_tf32


BACKEND = TorchBackend()
