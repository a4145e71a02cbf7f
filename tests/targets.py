"""The places where an op can run, behind one way to move NumPy arrays in and out."""

import platform

import numpy as np
import pytest
import torch

from corekernels.runtime.views import dtype_name, numpy_dtype
from tests.emulator import memory

HAS_GPU = torch.cuda.is_available()


def bits(array):
    return np.asarray(array).view(f"i{array.dtype.itemsize}")


def to_torch(array, device="cpu"):
    return torch.from_numpy(bits(array).copy()).view(getattr(torch, array.dtype.name)).to(device)


def from_torch(tensor):
    integers = tensor.detach().cpu().view(getattr(torch, f"int{8 * tensor.itemsize}"))
    return integers.numpy().view(numpy_dtype(dtype_name(tensor.dtype)))


class Numpy:
    name, on_host = "numpy", True

    def put(self, array):
        """A dense copy."""
        return np.array(array, order="C")

    def get(self, array):
        return np.array(array)

    def window(self, flat, shape, offset, strides):
        steps = [s * flat.itemsize for s in strides]
        return type(flat)(shape, flat.dtype, bits(flat), offset * flat.itemsize, steps)


class Emulator(Numpy):
    name, on_host = "emulator", False

    def put(self, array):
        array = np.asarray(array)
        copy = memory.Emulated(array.shape, array.dtype, memory.guarded(array.nbytes))
        copy[...] = array
        return copy


class Cupy:
    name, on_host = "cupy", False

    def put(self, array):
        import cupy

        array = np.array(array, order="C")
        copy = cupy.empty(array.shape, array.dtype)
        copy.set(array)
        return copy

    def get(self, array):
        import cupy

        # Copy the bytes that the array spans: CuPy would compile a kernel to gather them.
        if not array.size:
            return np.empty(array.shape, array.dtype)
        reaches = [(n - 1) * s for n, s in zip(array.shape, array.strides, strict=True)]
        low, high = sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0)
        span = cupy.ndarray(high - low + array.itemsize, "uint8", array.data + low).get()
        return np.ndarray(array.shape, array.dtype, span, -low, array.strides).copy()

    def window(self, flat, shape, offset, strides):
        steps = tuple(s * flat.itemsize for s in strides)
        return type(flat)(shape, flat.dtype, flat.data + offset * flat.itemsize, steps)


TARGETS = {target.name: target for target in (Numpy(), Emulator(), Cupy())}
NEEDS_X86 = pytest.mark.skipif(
    (platform.system(), platform.machine()) != ("Linux", "x86_64"),
    reason="the emulator needs x86-64 Linux",
)
PARAMS = [
    "numpy",
    pytest.param("emulator", marks=NEEDS_X86),
    pytest.param("cupy", marks=pytest.mark.gpu),
]
