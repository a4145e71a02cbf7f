"""What lets a GPU work on without waiting for the host. On the host these do the plain thing."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from corekernels.runtime.views import Array


class Replayed:
    """A function whose launches depend only on its arguments. It repeats as a CUDA graph."""

    def __init__(self, xp: Any) -> None:
        self._xp, self._arguments, self._graph = xp, (), None

    def __call__(self, function: Callable[..., None], *arguments: Any) -> None:
        if self._graph and self._arguments == arguments:
            self._graph.launch()
            return
        function(*arguments)  # on a GPU this also compiles every kernel
        if self._xp is np:
            return
        cuda, self._graph = self._xp.cuda, None
        # Each replay writes to the arrays made here, so they come from a pool of their own.
        self._pool, stream = cuda.MemoryPool(), cuda.get_current_stream()
        with cuda.using_allocator(self._pool.malloc):
            stream.begin_capture()
            try:
                function(*arguments)
            finally:
                graph = stream.end_capture()
        self._graph, self._arguments = graph, arguments


class Reader:
    """Reads an array beside the work that is queued meanwhile, which must not change it."""

    def __init__(self, array: Array) -> None:
        self._array = self._copy = array
        if not isinstance(array, np.ndarray):
            import cupy
            import cupyx

            self._copy, self._aside = (
                cupyx.empty_like_pinned(array),
                cupy.cuda.Stream(non_blocking=True),
            )
            self._ready = cupy.cuda.Event(disable_timing=True)

    def __call__(self, meanwhile: Callable[[], Any]) -> list[Any]:
        if self._copy is self._array:
            meanwhile()
        else:
            self._ready.record()
            self._aside.wait_event(self._ready)
            self._array.get(self._aside, out=self._copy, blocking=False)
            meanwhile()
            self._aside.synchronize()
        return list(self._copy.tolist())
