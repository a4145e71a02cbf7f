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
from corekernels.runtime.views import host_array, numpy_dtype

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

    def multiplier(self, product):
        operands = (product.a, product.b, product.out)
        assert product.out.dense_rows and product.out.dtype in ("float32", product.a.dtype)
        assert product.a.dtype == product.b.dtype
        assert all(view.dense_rows or view.T.dense_rows for view in operands)

        def window(address, view):
            first, steps = address + view.offset * view.itemsize, view.strides
            steps = tuple(step * view.itemsize for step in steps)
            return host_array(None, first, view.shape, steps, numpy_dtype(view.dtype))

        def run(addresses, workspace, stream, tf32):
            a, b, out = (window(addresses[view.slot], view) for view in operands)
            with np.errstate(all="ignore"):
                result = product.alpha * (a.astype(np.float32) @ b.astype(np.float32))
                out[...] = (
                    result + product.beta * out.astype(np.float32) if product.beta else result
                )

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

    def workspace(self, index, stream):
        return np.empty(0)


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
