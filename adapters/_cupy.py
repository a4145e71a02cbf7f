"""CuPy arrays: CuPy's current stream and memory pool."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from corekernels.runtime.backend import CALLERS, Allocator, Backend, OtherKind
from corekernels.runtime.driver import capture_id, capturing
from corekernels.runtime.execute import is_due, program_for, recall, remember
from corekernels.runtime.gradients import RUNNERS
from corekernels.runtime.op import Op
from corekernels.runtime.shortcuts import Shortcut, first_occurrences, shortcut
from corekernels.runtime.toolchain import load_cupy
from corekernels.runtime.views import Array, View, numpy_dtype

from ._arrays import dense_allocator, register, view_of

cupy = load_cupy()
_ndarray, _current_stream = cupy.ndarray, cupy.cuda.get_current_stream

_held_by_graphs: list[Array] = []
_workspaces: dict[tuple[int, int], Array] = {}
"""The products that one stream adds to one graph run in turn, so they share one."""


def _dtype(name: str) -> Any:
    return numpy_dtype("uint8" if name.startswith("float8") else name)  # CuPy has no 8-bit floats


class CupyBackend(Backend):
    strides_in_bytes = True

    def fingerprint(self, arrays: Sequence[Array], key: list[Hashable]) -> list[int]:
        addresses = []
        for a in arrays:
            if a is None:
                key.append(None)
                addresses.append(0)
            elif isinstance(a, _ndarray):
                data = a.data
                address = data.ptr
                key += (
                    a.shape,
                    a._c_contiguous or a.strides,
                    a.dtype,
                    data.device_id,
                    address & 15,
                )
                addresses.append(address)
            else:
                raise OtherKind
        return addresses

    def view(self, array: Array) -> tuple[View, int]:
        return view_of(array, writable=True), array.data.device_id

    def allocator(self, dtype: str, order: tuple[int, ...] | None, index: int) -> Allocator:
        return dense_allocator(_ndarray, _dtype(dtype), order)

    def allocator_if_current(
        self,
        dtype: str,
        order: tuple[int, ...] | None,
        index: int,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
    ) -> Callable[[], Array]:
        if order is None:
            return functools.partial(_ndarray, shape, _dtype(dtype))
        return super().allocator_if_current(dtype, order, index, shape, strides)

    address = operator.attrgetter("data.ptr")  # type: ignore[assignment]

    current_device = staticmethod(cupy.cuda.runtime.getDevice)

    def stream(self, index: int) -> int:
        return _current_stream(index).ptr

    def workspace(self, index: int, stream: int) -> Array:
        if (capture := capture_id(stream)) is None:
            return super().workspace(index, stream)
        if (capture, stream) not in _workspaces:
            _workspaces[capture, stream] = super().workspace(index, stream)
        return _workspaces[capture, stream]

    def release(self, scratch: Sequence[Array], stream: int) -> None:
        # CuPy's pool does not know that a graph will write here again at every replay.
        if capturing(stream):
            _held_by_graphs.extend(scratch)


BACKEND = CupyBackend()


def _call(op: type[Op], arrays: tuple[Array, ...], options: tuple[Any, ...]) -> Sequence[Array]:
    key = (op, op.forward_stage.as_key(options), len(arrays), arrays[0].shape)
    shortcuts = recall(key, ())
    for each in shortcuts:
        if (outputs := each(arrays)) is not None:
            return outputs
    outputs = RUNNERS[_ndarray](op.forward_stage, arrays, options)
    plain = all(a is None or type(a) is _ndarray for a in arrays)
    if plain and is_due(key, BACKEND, arrays):
        remember(key, (*shortcuts, _shortcut(op, arrays, options)))
    return outputs


def _shortcut(op: type[Op], arrays: Sequence[Array], options: tuple[Any, ...]) -> Shortcut:
    conditions, scope = [], {"ndarray": _ndarray}
    for at in first_occurrences(arrays):
        a, t = arrays[at], f"t{at}"
        scope |= {f"dtype{at}": a.dtype, f"shape{at}": a.shape, f"strides{at}": a.strides}
        conditions += [f"type({t}) is ndarray", f"{t}.dtype is dtype{at}"]
        conditions += [f"{t}.shape == shape{at}"] * (at > 0)  # the first is in the key
        conditions += [f"{t}._c_contiguous" if a._c_contiguous else f"{t}.strides == strides{at}"]
        conditions += [f"{t}.data.device_id == {a.data.device_id}"]
    run, one_launch = program_for(BACKEND, op.forward_stage, arrays, options)
    return shortcut(run, arrays, conditions, "{}.data.ptr", scope, one_launch=one_launch)


register(_ndarray, BACKEND)
CALLERS[_ndarray] = _call
