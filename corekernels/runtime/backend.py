"""The core's only way to an array library: one small interface, looked up by array type."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Hashable, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from .lock import LOCK
from .plan import WORKSPACE_BYTES, Device
from .views import Array, View

if TYPE_CHECKING:
    from .op import Op

Caller = Callable[["type[Op]", tuple[Array, ...], tuple[Any, ...]], Sequence[Any]]
"""Runs an op forward: `caller(op, arrays, options)`, where any `out` arrays follow the inputs."""

Allocator = Callable[[tuple[int, ...], tuple[int, ...]], Array]
"""Makes an uninitialised array, given its shape and its strides in elements."""

HOST = -1
ITEMS = 5
"""How many items `Backend.fingerprint` adds for an array."""


class OtherKind(Exception):
    """Not all of a call's arrays belong to the backend of the first."""


class Backend:
    """An array library. `index` is a CUDA device's number, or HOST."""

    pools_scratch = False
    """Whether a plan's small buffers share an allocation, which saves host time."""
    strides_in_bytes = False

    def fingerprint(self, arrays: Sequence[Array], key: list[Hashable]) -> list[int]:
        """Return the addresses, and add to `key` all else that `view` would report.

        An array adds its shape, its strides or True if it is row-major, its dtype, its place and
        its alignment. None adds None, and has address 0. This is the hot path.
        """
        raise NotImplementedError

    def view(self, array: Array) -> tuple[View, int]:
        """Describe an array and give its device index."""
        raise NotImplementedError

    def allocator(self, dtype: str, order: tuple[int, ...] | None, index: int) -> Allocator:
        """For dense arrays with this `Spec.order`."""
        raise NotImplementedError

    def allocator_if_current(
        self,
        dtype: str,
        order: tuple[int, ...] | None,
        index: int,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
    ) -> Callable[[], Array]:
        """The same for one shape, to be called only while `index` is the current device."""
        return functools.partial(self.allocator(dtype, order, index), shape, strides)

    def address(self, array: Array) -> int:
        raise NotImplementedError

    def to_numpy(self, array: Array) -> np.ndarray[Any, Any]:
        """View a host array."""
        raise NotImplementedError

    def device(self, index: int) -> Device:
        from .driver import cuda_device

        return cuda_device(index)

    def current_device(self) -> int:
        """The index of the caller's current device."""
        return HOST

    def stream(self, index: int) -> int:
        """The handle of the caller's current stream."""
        raise NotImplementedError

    def workspace(self, index: int, stream: int) -> Array:
        """Memory for the cuBLAS products of one call."""
        return self.allocator("uint8", None, index)((WORKSPACE_BYTES,), (1,))

    def allows_tf32(self) -> bool:
        return False

    def release(self, scratch: Sequence[Array], stream: int) -> None:
        """Take back scratch whose kernels are queued. A stream-ordered pool just drops it."""


CALLERS: dict[type, Caller] = {}

_ADAPTERS = {"numpy.ndarray": "_numpy", "cupy.ndarray": "_cupy", "torch.Tensor": "torch"}


def load_adapter(name: str) -> ModuleType:
    with LOCK:  # a child forked during the import would wait for it for ever
        return importlib.import_module(f"corekernels.adapters.{name}")


def find_caller(kind: type) -> Caller:
    """Load the adapter for an array type seen for the first time."""
    for base in kind.__mro__[:-1]:  # torch.compile can trace this, but not an import
        if base in CALLERS:
            return CALLERS[base]
    bases = (f"{base.__module__}.{base.__name__}" for base in kind.__mro__)
    load_adapter(next((_ADAPTERS[name] for name in bases if name in _ADAPTERS), "_dlpack"))
    return next(CALLERS[base] for base in kind.__mro__ if base in CALLERS)


def call(
    op: type[Op], inputs: tuple[Array, ...], options: tuple[Any, ...] = (), out: Any = None
) -> Sequence[Array]:
    """Run an op on arrays of any kind. Its results come first in the sequence returned.

    `out` is None, an array, or a tuple with an array or None for each result.
    """
    kind = type(inputs[0])
    caller = CALLERS.get(kind) or find_caller(kind)
    if out is None:
        return caller(op, inputs, options)
    if type(out) is kind and len(op.results) == 1:
        return caller(op, inputs + (out,), options)  # noqa: RUF005 (unpacking takes twice as long)
    outs = tuple(out) if isinstance(out, (tuple, list)) else (out,)
    if len(outs) != len(op.results):
        raise ValueError(f"{op.name}: out must hold {len(op.results)} arrays, got {len(outs)}")
    return caller(op, inputs + outs, options)
