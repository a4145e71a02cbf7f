"""Runs the real launch plans and the unchanged CUDA source on the host.

`Emulated` arrays are a backend like any other, and `Emulator` a device like a GPU. It can't judge
memory ordering, or the host twins of the PTX in `ptx/`: the same sweep on a GPU does that.
"""

import contextlib
import struct

import numpy as np

from corekernels.adapters._arrays import register_runner, view_of
from corekernels.adapters._numpy import NumpyBackend
from corekernels.runtime.execute import execute
from corekernels.runtime.index_errors import FLAG_WORDS, ErrorFlags
from corekernels.runtime.plan import Device
from corekernels.runtime.views import numpy_dtype

from . import build, memory
from .memory import Emulated


class KernelFault(Exception):
    pass


class Emulator(Device):
    multiprocessors = 2

    def __init__(self, arch):
        self.arch, self.max_shared = arch, (227 if arch in (90, 100) else 99) * 1024
        words = np.zeros(FLAG_WORDS, np.int64)
        self.errors = ErrorFlags(words, words.ctypes.data, wait=lambda: None)

    def resident_blocks(self, launch):
        return max(self.multiprocessors, launch.cluster)

    def map_encoder(self, tensor_map):
        """The TensorMap of ptx/hopper.cuh: five axes, the innermost first."""
        view, pad = tensor_map.view, [1] * (5 - tensor_map.view.ndim)
        fields = [view.itemsize, *tensor_map.byte_strides[::-1], *pad]
        fields += [*view.shape[::-1], *pad, *tensor_map.box[::-1], *pad]
        return lambda address: struct.pack("Q5q10i40x", address, *fields)

    def launcher(self, launch):
        entry = build.entry_point(launch.variant, self.arch)

        def run(blocks, arguments, stream):
            sizes = (blocks, launch.threads, launch.shared, launch.cluster)
            fault = build.runtime().emu_launch(entry, arguments, *sizes, BACKEND.order)
            if fault:
                raise KernelFault(f"{launch.variant.kernel.name}: {fault.decode()}")

        return run


class EmulatorBackend(NumpyBackend):
    """Its device index is the architecture that it emulates."""

    arch, order = 90, 2

    def __init__(self):
        self.devices = {arch: Emulator(arch) for arch in (80, 90, 100)}

    def fingerprint(self, arrays, key):
        addresses = super().fingerprint(arrays, key)
        key.append(self.arch)
        return addresses

    def view(self, array):
        return view_of(array, array.flags.writeable), self.arch

    def allocator(self, dtype, order, index):
        return lambda shape, strides: memory.empty(shape, numpy_dtype(dtype), strides)

    def device(self, index):
        return self.devices[index]

    def stream(self, index):
        return 0

    def product(self, product, index):
        operands = (product.a, product.b, product.out)
        assert product.out.dense_rows and product.out.dtype in ("float32", product.a.dtype)
        assert product.a.dtype == product.b.dtype
        assert all(view.dense_rows or view.T.dense_rows for view in operands)

        def window(buffer, view):
            first = np.lib.stride_tricks.as_strided(buffer, (2,), (view.offset * view.itemsize,))[
                1:
            ]
            steps = [s * view.itemsize for s in view.strides]
            return np.lib.stride_tricks.as_strided(first, view.shape, steps)

        def run(buffers, stream):
            a, b, out = (
                window(_as_integers(buffers[v.slot]), v).view(numpy_dtype(v.dtype))
                for v in operands
            )
            with np.errstate(all="ignore"):
                result = product.alpha * (a.astype(np.float32) @ b.astype(np.float32))
                out[...] = (
                    result + product.beta * out.astype(np.float32) if product.beta else result
                )

        return run


def _as_integers(array):
    return np.asarray(array).view(f"i{array.itemsize}")


BACKEND = EmulatorBackend()
register_runner(Emulated, lambda *call: execute(BACKEND, *call))


@contextlib.contextmanager
def emulating(arch=90, order=2):
    """Set the architecture and the threads' order: 0 forward, 1 reversed, else shuffled."""
    before, BACKEND.arch, BACKEND.order = (BACKEND.arch, BACKEND.order), arch, order
    try:
        yield
    finally:
        BACKEND.arch, BACKEND.order = before
