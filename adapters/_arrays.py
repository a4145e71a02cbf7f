"""What the NumPy and CuPy adapters share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from corekernels.runtime.backend import CALLERS, Allocator, Backend, OtherKind, load_adapter
from corekernels.runtime.execute import execute
from corekernels.runtime.gradients import RUNNERS
from corekernels.runtime.op import Op, Run, Stage
from corekernels.runtime.views import CUDA_TYPES, Array, View


def view_of(array: Array, writable: bool) -> View:
    """Describe an array whose strides are in bytes."""
    if array.dtype.name not in CUDA_TYPES or not array.dtype.isnative:
        return View(array.shape, str(array.dtype), array.strides)  # the op says what it needs
    if any(n > 1 and s % array.itemsize for n, s in zip(array.shape, array.strides, strict=True)):
        raise ValueError(f"must have strides of whole elements, got {array.strides} bytes")
    strides = tuple(step // array.itemsize for step in array.strides)
    return View(array.shape, array.dtype.name, strides, writable=writable)


def dense_allocator(
    empty: Callable[..., Array], dtype: Any, order: tuple[int, ...] | None
) -> Allocator:
    if order is None:
        return lambda shape, strides: empty(shape, dtype)
    back = tuple(map(order.index, range(len(order))))
    return lambda shape, strides: empty(tuple(shape[axis] for axis in order), dtype).transpose(back)


def register_runner(kind: type, run: Run) -> None:
    def caller(op: type[Op], arrays: Sequence[Array], options: Any) -> Sequence[Array]:
        return run(op.forward_stage, arrays, options, ())

    RUNNERS[kind], CALLERS[kind] = run, caller


def register(kind: type, backend: Backend) -> None:
    """Serve calls whose first array is a `kind`. Others among them come in through DLPack."""

    def run(
        stage: Stage, arrays: Sequence[Array], options: Any, wants: Any = ()
    ) -> Sequence[Array]:
        try:
            return execute(backend, stage, arrays, options, wants)
        except OtherKind:
            pass
        return load_adapter("_dlpack").run(stage, arrays, options, wants)

    register_runner(kind, run)
