"""One direction of an op as a `buffer_callback`, which runs it on XLA's own buffers and stream."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from corekernels.runtime.backend import HOST
from corekernels.runtime.dlpack import Capsule, device_index
from corekernels.runtime.execute import execute
from corekernels.runtime.op import Stage
from corekernels.runtime.views import Array, Spec, itemsize, numpy_dtype

from .. import _numpy


def _view(buffer: Any, spec: Spec, cupy: Any) -> Array:
    """An XLA buffer as a NumPy or CuPy array."""
    capsule, dtype, size = Capsule(buffer, stream=-1), numpy_dtype(spec.dtype), itemsize(spec.dtype)
    strides = tuple(step * size for step in spec.strides)
    if cupy:
        memory = cupy.cuda.UnownedMemory(capsule.address, 0, capsule, capsule.index)
        return cupy.ndarray(spec.shape, dtype, cupy.cuda.MemoryPointer(memory, 0), strides)
    if not capsule.address:
        return np.empty(spec.shape, dtype)
    layout = {"shape": spec.shape, "strides": strides, "typestr": f"V{size}", "version": 3}
    layout["data"] = (capsule.address, False)
    return np.asarray(SimpleNamespace(__array_interface__=layout, owner=capsule)).view(dtype)


def stored(spec: Spec) -> jax.ShapeDtypeStruct:
    """XLA's buffers are row-major, and by default it has no int64: that becomes two int32."""
    shape = tuple(spec.shape[axis] for axis in spec.order or range(spec.ndim))
    if spec.dtype == "int64" and jax.dtypes.canonicalize_dtype(np.int64) != np.int64:
        return jax.ShapeDtypeStruct((*shape, 2), np.int32)
    return jax.ShapeDtypeStruct(shape, numpy_dtype(spec.dtype))


def restored(array: jax.Array, spec: Spec) -> jax.Array:
    array = array[..., 0] if array.ndim > spec.ndim else array
    return array.transpose(np.argsort(spec.order)) if spec.order else array


def _piece(spec: Spec, buffer: Any) -> Spec:
    """The part of an array that a buffer holds: all of it, unless it is sharded."""
    axes = np.argsort(spec.order) if spec.order else range(spec.ndim)
    return spec._replace(shape=tuple(buffer.shape[axis] for axis in axes))


@dataclass(frozen=True)
class Call:
    """A checked call of a stage. Its methods leave out the inputs and outputs that are None."""

    stage: Stage
    options: tuple[Any, ...]
    wants: Any
    given: tuple[Spec | None, ...]
    made: tuple[Spec | None, ...]

    @property
    def outputs(self) -> list[Spec]:
        return [spec for spec in self.made if spec]

    def __call__(self, *arrays: jax.Array) -> list[jax.Array]:
        def callback(context: Any, outputs: Sequence[Any], *inputs: Any) -> None:
            self.on_buffers(context, *inputs, *outputs)

        shapes = [stored(spec) for spec in self.outputs]
        found = buffer_callback(callback, shapes, vmap_method="sequential")(*arrays)
        return list(map(restored, found, self.outputs))

    def on_buffers(self, context: Any, *buffers: Any) -> None:
        """Run on one device's inputs, followed by its outputs."""
        index, left = device_index(buffers[0]), iter(buffers)
        gpu: Any = index != HOST and importlib.import_module("corekernels.adapters._cupy")
        pairs = [(spec, spec and next(left)) for spec in (*self.given, *self.made)]
        pairs = [(spec and _piece(spec, buffer), buffer) for spec, buffer in pairs]
        views = [spec and _view(buffer, spec, gpu and gpu.cupy) for spec, buffer in pairs]
        wants = self.wants
        if self.stage.backward:
            wants = tuple(spec for spec, _ in pairs[len(self.given) :])
        if not gpu:
            execute(_numpy.BACKEND, self.stage, views, self.options, wants)
            return
        stream = SimpleNamespace(__cuda_stream__=lambda: (0, context.stream))
        with gpu.cupy.cuda.Device(index), gpu.cupy.cuda.Stream.from_external(stream):
            execute(gpu.BACKEND, self.stage, views, self.options, wants)
