"""Any other DLPack producer. Its arrays are viewed as NumPy or CuPy arrays, without a copy."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any

import numpy as np

from corekernels.runtime.backend import HOST, load_adapter
from corekernels.runtime.dlpack import Capsule, device_index
from corekernels.runtime.driver import capturing
from corekernels.runtime.execute import execute
from corekernels.runtime.lock import LOCK
from corekernels.runtime.op import Stage
from corekernels.runtime.toolchain import load_cupy
from corekernels.runtime.views import Array, host_array, numpy_dtype

from . import _numpy
from ._arrays import register_runner

# A producer's allocator knows nothing of our stream, so its memory is held until an event after
# the kernels has passed.
_in_flight: collections.deque[tuple[Any, Sequence[Array]]] = collections.deque()


def _as_numpy(array: Array) -> Array:
    if np.ma.isMaskedArray(array):
        raise TypeError("must not be a masked array, whose mask would be ignored")
    if isinstance(array, np.ndarray | np.generic):
        return np.asarray(array)
    capsule = Capsule(array, stream=-1)
    dtype = numpy_dtype(capsule.dtype)
    layout = capsule.shape, capsule.byte_strides
    return host_array(capsule, capsule.address, *layout, dtype, capsule.writable)


def _as_cupy(array: Array, index: int, written: bool) -> Array:
    cupy = load_cupy()
    if isinstance(array, cupy.ndarray):
        return array
    capsule = Capsule(array, cupy.cuda.get_current_stream(index).ptr)
    if written and not capsule.writable:
        raise ValueError("must be writable, got a read-only array")
    dtype = numpy_dtype("uint8" if capsule.dtype.startswith("float8") else capsule.dtype)
    memory = cupy.cuda.UnownedMemory(capsule.address, 0, capsule, index)
    return cupy.ndarray(
        capsule.shape, dtype, cupy.cuda.MemoryPointer(memory, 0), capsule.byte_strides
    )


def _hold(arrays: Sequence[Array], index: int) -> None:
    cupy = load_cupy()
    stream = cupy.cuda.get_current_stream(index)
    if capturing(stream.ptr):  # as with any graph, the caller keeps its inputs alive
        return
    with LOCK, cupy.cuda.Device(index):
        while _in_flight and _in_flight[0][0].done:
            _in_flight.popleft()
        _in_flight.append((stream.record(cupy.cuda.Event(disable_timing=True)), arrays))


def _convert(stage: Stage, arrays: Sequence[Array]) -> tuple[list[Array], int]:
    converted: list[Array] = []
    first = ("", HOST)
    names = stage.inputs + ("out",) * len(stage.outputs)
    for name, array in zip(names, arrays):
        if array is None:
            converted.append(None)
            continue
        try:
            trains = bool(stage.op.differentiable)
            index = HOST if isinstance(array, np.generic) else device_index(array, trains)
            first = first if first[0] else (name, index)
            if (index == HOST) != (first[1] == HOST):
                here, there = ("the CPU", "a GPU") if index == HOST else ("a GPU", "the CPU")
                fix = "cupy.asarray" if index == HOST else "cupy.asnumpy"
                raise ValueError(f"is on {here} but {first[0]} is on {there}; move it with {fix}")
            written = name == "out" or name in stage.mutates
            converted.append(_as_numpy(array) if index == HOST else _as_cupy(array, index, written))
        except (TypeError, ValueError) as error:
            raise type(error)(f"{name} {error}") from None
        except BufferError as error:
            raise ValueError(f"{name} could not be viewed through DLPack: {error}") from error
    return converted, first[1]


def run(stage: Stage, arrays: Sequence[Array], options: Any, wants: Any = ()) -> Sequence[Array]:
    if arrays[0] is None and not stage.backward:
        raise TypeError(f"{stage.name}: {stage.inputs[0]} must be an array, got None")
    with stage.named_errors():
        converted, index = _convert(stage, arrays)
    adapter = _numpy if index == HOST else load_adapter("_cupy")
    try:
        outputs = list(execute(adapter.BACKEND, stage, converted, options, wants))
    finally:  # an interrupted call may have queued kernels too
        if index != HOST:
            _hold(converted, index)
    for at, out in enumerate(arrays[len(stage.inputs) :]):
        if out is not None:
            outputs[at] = out
    return outputs


register_runner(object, run)
