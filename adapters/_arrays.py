"""What the NumPy and CuPy adapters share."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from typing import Any

from corekernels.runtime.backend import CALLERS, Backend, OtherKind
from corekernels.runtime.execute import execute
from corekernels.runtime.gradients import RUNNERS
from corekernels.runtime.op import Op, Run, Stage
from corekernels.runtime.views import CUDA_TYPES, Array, View


def view_of(array: Array, writable: bool) -> View:
    """Describe an array whose strides are in bytes."""
    if array.dtype.name not in CUDA_TYPES or not array.dtype.isnative:
        raise TypeError(f"must be float32, float16, bfloat16 or an index type, got {array.dtype}")
    if any(n > 1 and s % array.itemsize for n, s in zip(array.shape, array.strides, strict=True)):
        raise ValueError(f"must have strides of whole elements, got {array.strides} bytes")
    strides = tuple(step // array.itemsize for step in array.strides)
    return View(array.shape, array.dtype.name, strides, writable=writable)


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
        foreign = importlib.import_module("corekernels.adapters._dlpack")
        return foreign.run(stage, arrays, options, wants)

    register_runner(kind, run)
