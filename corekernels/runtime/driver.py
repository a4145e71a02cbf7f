"""A real GPU. CuPy compiles and loads kernels; launches go straight to the driver.

A launch through `RawKernel` costs the host twice as much, and offers neither clusters nor
programmatic dependent launch.
"""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from typing import Any

import numpy as np

from . import cublas
from .index_errors import FLAG_WORDS, ErrorFlags
from .lock import LOCK
from .plan import Binder, Device, Launch, Launcher, Multiplier, Product
from .source import Variant
from .tensor_map import MAP_ALIGNMENT, MAP_BYTES, TensorMap
from .toolchain import SetupError, driver_library, load_cupy, load_kernel

# Values and layouts from cuda.h.
_MULTIPROCESSORS, _MAJOR, _MINOR, _MAX_SHARED = 16, 75, 76, 97
_MEMORY_KILOHERTZ, _MEMORY_BITS = 36, 37
_FUNCTION_MAX_SHARED, _FUNCTION_LARGE_CLUSTERS = 8, 14
_LAUNCH_CLUSTER, _LAUNCH_OVERLAP = 4, 6
_PORTABLE_AND_MAPPED, _CAPTURE_RELAXED = 3, 2
_MAP_TYPES = {1: 0, 2: 1, 4: 2}  # unsigned integers, by size
_MAP_OPTIONS = (0, 3, 2, 0)  # not interleaved, 128-byte swizzle, 128-byte L2 reads, zeros outside
_NO_DEVICE = 100
_WHOLE_CARD = 114  # multiprocessors of an H100 PCIe
_ATTRIBUTE = struct.Struct("I4x3I52x")
_CONFIG = struct.Struct("I28sQ16s")  # blocks, the other sizes, stream, attributes
_MapRoom = ctypes.c_char * (MAP_BYTES + MAP_ALIGNMENT)


def driver(function: str, *arguments: Any) -> None:
    """Call a driver function and raise if it fails."""
    if status := getattr(driver_library(), function)(*arguments):
        _fail(function, status)


def no_gpu() -> bool:
    """Whether the driver works and finds no device."""
    return bool(driver_library().cuInit(0) == _NO_DEVICE)


def _fail(what: str, status: int) -> None:
    text = c_char_p()
    driver_library().cuGetErrorString(status, byref(text))
    raise RuntimeError(f"corekernels: {what} failed: {(text.value or b'').decode()} ({status})")


def _query(kind: Any, function: str, *arguments: Any) -> int:
    value = kind()
    driver(function, byref(value), *arguments)
    return value.value or 0


def capturing(stream: int) -> bool:
    status = c_int()
    driver("cuStreamIsCapturing", c_void_p(stream), byref(status))
    return bool(status.value)


def capture_id(stream: int) -> int | None:
    """A number for the capture that a stream is in, if it is in one."""
    status, number = c_int(), ctypes.c_uint64()
    driver("cuStreamGetCaptureInfo_v2", c_void_p(stream), byref(status), byref(number), *[None] * 3)
    return number.value if status.value else None


class CudaDevice(Device):
    def __init__(self, index: int) -> None:
        load_cupy()
        driver("cuInit", 0)
        handle = _query(c_int, "cuDeviceGet", index)
        attribute = functools.partial(_query, c_int, "cuDeviceGetAttribute")
        major, minor, self.multiprocessors, self.max_shared = (
            attribute(name, handle) for name in (_MAJOR, _MINOR, _MULTIPROCESSORS, _MAX_SHARED)
        )
        transfers = 2e3 * attribute(_MEMORY_KILOHERTZ, handle)
        self.bandwidth = transfers * attribute(_MEMORY_BITS, handle) / 8
        self.arch = 10 * major + minor
        if self.arch < 80:
            raise SetupError(
                f"corekernels: cuda:{index} has compute capability {major}.{minor}; "
                "the kernels need 8.0 (Ampere) or newer."
            )
        self._context = _query(c_void_p, "cuDevicePrimaryCtxRetain", handle)
        self._get_context = driver_library().cuCtxGetCurrent
        self._functions: dict[Variant, Any] = {}
        with self._setting_up():
            size = c_size_t(8 * FLAG_WORDS)
            host = _query(c_void_p, "cuMemHostAlloc", size, _PORTABLE_AND_MAPPED)
            mapped = _query(c_void_p, "cuMemHostGetDevicePointer_v2", c_void_p(host), 0)
        words = np.ctypeslib.as_array((ctypes.c_int64 * FLAG_WORDS).from_address(host))
        self.errors = ErrorFlags(words, mapped, self._synchronize)

    def enter(self) -> bool:
        current = c_void_p()
        self._get_context(byref(current))
        if current.value == self._context:
            return False
        driver("cuCtxPushCurrent_v2", c_void_p(self._context))
        return True

    def leave(self) -> None:
        _query(c_void_p, "cuCtxPopCurrent_v2")

    @property
    def max_cluster(self) -> int:
        """Only a whole card is sure to have 16 multiprocessors in a group. A MIG slice may not."""
        return min(super().max_cluster, 16 if self.multiprocessors >= _WHOLE_CARD else 8)

    def capturing(self, stream: int) -> bool:
        return capturing(stream)

    @contextmanager
    def _setting_up(self) -> Iterator[None]:
        """Be on this device, and free to load and allocate even while a graph is captured."""
        switched, mode = self.enter(), c_int(_CAPTURE_RELAXED)
        driver("cuThreadExchangeStreamCaptureMode", byref(mode))
        try:
            yield
        finally:
            driver("cuThreadExchangeStreamCaptureMode", byref(mode))
            if switched:
                self.leave()

    def _synchronize(self) -> None:
        with self._setting_up():
            driver("cuCtxSynchronize")

    def _function(self, launch: Launch) -> c_void_p:
        variant = launch.variant
        if variant not in self._functions:
            with self._setting_up():
                kernel = load_kernel(variant.source(), variant.symbol, self.arch)
                function = c_void_p(kernel.ptr)
                driver("cuFuncSetAttribute", function, _FUNCTION_MAX_SHARED, self.max_shared)
                if self.max_cluster > 8:
                    driver("cuFuncSetAttribute", function, _FUNCTION_LARGE_CLUSTERS, 1)
            self._functions.setdefault(variant, kernel)
        return c_void_p(self._functions[variant].ptr)

    def has_compiled(self, variant: Variant) -> bool:
        return variant in self._functions

    def compile_together(self, launches: Sequence[Launch]) -> None:
        new = {each.variant: each for each in launches if each.variant not in self._functions}
        if len(new) > 1:  # NVRTC runs without the interpreter's lock
            with suppress(RuntimeError), ThreadPoolExecutor() as pool:  # it refuses during exit
                for launch in new.values():
                    pool.submit(self._function, launch)

    def _config(self, launch: Launch) -> tuple[bytes, bytes]:
        """The parts of the launch's CUlaunchConfig after its blocks and after its stream."""
        wanted = []
        if launch.cluster > 1:
            wanted.append(_ATTRIBUTE.pack(_LAUNCH_CLUSTER, launch.cluster, 1, 1))
        if launch.overlap and self.arch >= 90:
            wanted.append(_ATTRIBUTE.pack(_LAUNCH_OVERLAP, 1, 0, 0))
        head = struct.pack("6I4x", 1, 1, launch.threads, 1, 1, launch.shared)
        tail = struct.pack("QI4x", ctypes.addressof(_pinned(b"".join(wanted))), len(wanted))
        return head, tail

    def resident_blocks(self, launch: Launch) -> int:
        function = self._function(launch)
        with self._setting_up():
            if launch.cluster > 1:
                head, tail = self._config(launch)
                config = _CONFIG.pack(launch.cluster, head, 0, tail)
                return launch.cluster * _query(
                    c_int, "cuOccupancyMaxActiveClusters", function, config
                )
            query = "cuOccupancyMaxActiveBlocksPerMultiprocessor"
            each = _query(c_int, query, function, launch.threads, c_size_t(launch.shared))
            return each * self.multiprocessors

    def map_encoder(self, tensor_map: TensorMap) -> Callable[[int], bytes]:
        view, rank = tensor_map.view, tensor_map.view.ndim
        layout = (  # the driver counts axes from the innermost
            struct.pack(f"{rank}Q", *view.shape[::-1]),
            struct.pack(f"{rank - 1}Q", *tensor_map.byte_strides[::-1]),
            struct.pack(f"{rank}I", *tensor_map.box[::-1]),
            struct.pack(f"{rank}I", *[1] * rank),
            *_MAP_OPTIONS,
        )
        fill, kind = driver_library().cuTensorMapEncodeTiled, _MAP_TYPES[view.itemsize]

        def encode(address: int) -> bytes:
            room = _MapRoom()
            at = -ctypes.addressof(room) % MAP_ALIGNMENT
            if status := fill(byref(room, at), kind, rank, c_void_p(address), *layout):
                _fail("cuTensorMapEncodeTiled", status)
            return room.raw[at : at + MAP_BYTES]

        return encode

    def launcher(self, launch: Launch) -> Launcher:
        function, (head, tail) = self._function(launch), self._config(launch)
        start, config = driver_library().cuLaunchKernelEx, _CONFIG.pack
        what = f"launching {launch.variant.kernel.name}"

        def run(blocks: int, arguments: bytes, stream: int) -> None:
            pointer = byref(c_char_p(arguments))
            if status := start(config(blocks, head, stream, tail), function, pointer, None):
                _fail(what, status)

        return run

    @functools.cached_property
    def _cublas(self) -> c_void_p:
        with self._setting_up():
            return cublas.new_handle()

    def multiplier(self, product: Product) -> Multiplier:
        return cublas.multiplier(self._cublas, product)

    def binder(self, launch: Launch) -> Binder | None:
        function, (head, tail) = self._function(launch), self._config(launch)
        start, handle = driver_library().cuLaunchKernelEx, c_void_p.from_param(function.value)
        return lambda blocks, arguments, stream: functools.partial(
            start,
            _CONFIG.pack(blocks, head, stream, tail),
            handle,
            byref(c_char_p(arguments)),
            None,
        )


_PINNED: dict[bytes, Any] = {}


def _pinned(data: bytes) -> Any:
    """A copy of `data` that is never freed. There are a few dozen distinct ones."""
    return _PINNED.setdefault(data, ctypes.create_string_buffer(data))


_open = functools.cache(CudaDevice)


def cuda_device(index: int) -> Device:
    with LOCK:
        return _open(index)
