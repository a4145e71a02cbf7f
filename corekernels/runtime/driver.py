"""A real GPU. CuPy compiles and loads kernels; launches go straight to the driver.

A launch through `RawKernel` costs the host twice as much, and offers neither clusters nor
programmatic dependent launch. What runs at each call goes through ctypes, with structs that are
packed ahead. All else goes through `cuda.bindings`.
"""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from ctypes import byref, c_char_p, c_int, c_void_p
from typing import Any

import numpy as np

from . import cublas
from .index_errors import FLAG_WORDS, ErrorFlags
from .lock import LOCK
from .plan import Binder, Device, Launch, Launcher, Multiplier, Product
from .source import Variant
from .tensor_map import MAP_ALIGNMENT, MAP_BYTES, TensorMap
from .toolchain import (
    OLDEST_DRIVER,
    SetupError,
    bindings,
    driver_library,
    driver_version,
    load_cupy,
    load_kernel,
)

_MAP_TYPES = {1: 0, 2: 1, 4: 2}  # unsigned integers, by size
_MAP_OPTIONS = (0, 3, 2, 0)  # not interleaved, 128-byte swizzle, 128-byte L2 reads, zeros outside
_WHOLE_CARD = 114  # multiprocessors of an H100 PCIe
_ATTRIBUTE = struct.Struct("I4x3I52x")  # CUlaunchAttribute
_CONFIG = struct.Struct("I28sQ16s")  # blocks, the other sizes, stream, attributes
_MapRoom = ctypes.c_char * (MAP_BYTES + MAP_ALIGNMENT)


def checked(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function of `bindings()`, and return its result or raise."""
    status, *results = function(*arguments)
    if status:
        _fail(function.__name__, status)
    return results[0] if results else None


def no_gpu() -> bool:
    """Whether the driver works and finds no device."""
    if driver_version()[0] < OLDEST_DRIVER:
        return False
    cu = bindings()
    return bool(cu.cuInit(0)[0] == cu.CUresult.CUDA_ERROR_NO_DEVICE)


def _fail(what: str, status: int) -> None:
    text, number = c_char_p(), int(status)  # a newer driver's may be one that the bindings refuse
    driver_library().cuGetErrorString(number, byref(text))
    raise RuntimeError(f"corekernels: {what} failed: {(text.value or b'').decode()} ({number})")


def capture_id(stream: int) -> int | None:
    """A number for the capture that a stream is in, if it is in one."""
    state, number = c_int(), ctypes.c_uint64()
    ask = driver_library().cuStreamGetCaptureInfo_v2
    if status := ask(c_void_p(stream), byref(state), byref(number), None, None, None):
        _fail("cuStreamGetCaptureInfo", status)
    return number.value if state.value else None


def capturing(stream: int) -> bool:
    return capture_id(stream) is not None


class CudaDevice(Device):
    def __init__(self, index: int) -> None:
        load_cupy()
        self._cu = cu = bindings()
        checked(cu.cuInit, 0)
        handle = checked(cu.cuDeviceGet, index)

        def attribute(name: str) -> int:
            which = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return checked(cu.cuDeviceGetAttribute, which, handle)

        major, minor = attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR")
        self.multiprocessors = attribute("MULTIPROCESSOR_COUNT")
        self.max_shared = attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        transfers = 2e3 * attribute("MEMORY_CLOCK_RATE")  # which is in kHz
        self.bandwidth = transfers * attribute("GLOBAL_MEMORY_BUS_WIDTH") / 8
        self.arch = 10 * major + minor
        if self.arch < 80:
            raise SetupError(
                f"corekernels: cuda:{index} has compute capability {major}.{minor}; "
                "the kernels need 8.0 (Ampere) or newer."
            )
        self._context = int(checked(cu.cuDevicePrimaryCtxRetain, handle))
        self._get_context = driver_library().cuCtxGetCurrent
        self._functions: dict[Variant, Any] = {}
        with self._setting_up():
            flags = cu.CU_MEMHOSTALLOC_PORTABLE | cu.CU_MEMHOSTALLOC_DEVICEMAP
            host = checked(cu.cuMemHostAlloc, 8 * FLAG_WORDS, flags)
            mapped = int(checked(cu.cuMemHostGetDevicePointer, host, 0))
        words = np.ctypeslib.as_array((ctypes.c_int64 * FLAG_WORDS).from_address(host))
        self.errors = ErrorFlags(words, mapped, self._synchronize)

    def enter(self) -> bool:
        current = c_void_p()
        self._get_context(byref(current))
        if current.value == self._context:
            return False
        checked(self._cu.cuCtxPushCurrent, self._context)
        return True

    def leave(self) -> None:
        checked(self._cu.cuCtxPopCurrent)

    @property
    def max_cluster(self) -> int:
        """Only a whole card is sure to have 16 multiprocessors in a group. A MIG slice may not."""
        return min(super().max_cluster, 16 if self.multiprocessors >= _WHOLE_CARD else 8)

    def capturing(self, stream: int) -> bool:
        return capturing(stream)

    @contextmanager
    def _setting_up(self) -> Iterator[None]:
        """Be on this device, and free to load and allocate even while a graph is captured."""
        cu, switched = self._cu, self.enter()
        exchange = functools.partial(checked, cu.cuThreadExchangeStreamCaptureMode)
        earlier = exchange(cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        try:
            yield
        finally:
            exchange(earlier)
            if switched:
                self.leave()

    def _synchronize(self) -> None:
        with self._setting_up():
            checked(self._cu.cuCtxSynchronize)

    def _function(self, launch: Launch) -> int:
        cu, variant = self._cu, launch.variant
        if variant not in self._functions:
            names = cu.CUfunction_attribute
            with self._setting_up():
                kernel = load_kernel(variant.source(), variant.symbol, self.arch)
                allow = functools.partial(checked, cu.cuFuncSetAttribute, kernel.ptr)
                allow(names.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, self.max_shared)
                if self.max_cluster > 8:
                    allow(names.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1)
            self._functions.setdefault(variant, kernel)
        return self._functions[variant].ptr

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
        wanted, ids = [], self._cu.CUlaunchAttributeID
        if launch.cluster > 1:
            cluster = ids.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
            wanted.append(_ATTRIBUTE.pack(cluster, launch.cluster, 1, 1))
        if launch.overlap and self.arch >= 90:
            overlap = ids.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            wanted.append(_ATTRIBUTE.pack(overlap, 1, 0, 0))
        head = struct.pack("6I4x", 1, 1, launch.threads, 1, 1, launch.shared)
        tail = struct.pack("QI4x", ctypes.addressof(_pinned(b"".join(wanted))), len(wanted))
        return head, tail

    def resident_blocks(self, launch: Launch) -> int:
        cu, function = self._cu, self._function(launch)
        with self._setting_up():
            if launch.cluster > 1:
                head, tail = self._config(launch)
                packed = ctypes.create_string_buffer(_CONFIG.pack(launch.cluster, head, 0, tail))
                config = cu.CUlaunchConfig(ctypes.addressof(packed))
                return launch.cluster * checked(cu.cuOccupancyMaxActiveClusters, function, config)
            query = cu.cuOccupancyMaxActiveBlocksPerMultiprocessor
            return self.multiprocessors * checked(query, function, launch.threads, launch.shared)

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
        function, (head, tail) = c_void_p.from_param(self._function(launch)), self._config(launch)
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
        start, handle = driver_library().cuLaunchKernelEx, c_void_p.from_param(function)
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
