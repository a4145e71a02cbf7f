"""The three products of the fused linear cross entropy on Hopper, which skip ignored tokens.

cuBLAS needs its sizes on the host, so these are kernels of our own that read them on the device.
"""

from __future__ import annotations

from typing import Any

from corekernels.runtime.plan import Plan
from corekernels.runtime.source import kernels
from corekernels.runtime.tensor_map import TensorMap
from corekernels.runtime.views import View, ceil_div, round_up

_kernel = kernels(__file__, "live_rows.cu")

# As in live_rows.cu.
_TILE, _SHARED = 256, 4 * (128 + 256) * 64 * 2 + 64
_LOGITS, _DX, _DWEIGHT = range(3)


class LiveRows:
    """Puts a batch's live tokens first, and plans the products of each chunk of that order."""

    @staticmethod
    def suits(p: Plan, x: View, weight: View, height: int) -> bool:
        """Smaller chunks would leave most of a square of the products empty."""
        shaped = x.itemsize == 2 and x.shape[1] % 8 == 0 and max(*x.shape, *weight.shape) < 2**24
        readable = TensorMap.fits(x) and TensorMap.fits(weight)
        return p.device.arch == 90 and height >= 2 * _TILE and shaped and readable

    def __init__(
        self, p: Plan, x: View, weight: View, target: View, ignore_index: int, height: int
    ) -> None:
        self._p, self._x, self._weight, self._height = p, x, weight, height
        self.order, self._count = p.empty(x.shape[:1], "int32"), p.empty((1,), "int32")
        self._chunk = p.empty((height, x.shape[1]), x.dtype)
        self._dx_sums: View | None = None
        arrays: Any = {"target": target.merged(), "order": self.order, "count": self._count}
        p.launch(
            _kernel("order_live_rows"), 1, 1024, shared=128, ignore_index=ignore_index, **arrays
        )

    def _of(self, rows: slice) -> dict[str, Any]:
        return {"count": self._count, "first_row": rows.start, "height": rows.stop - rows.start}

    def _sizes(self, sums: View, terms: int) -> dict[str, Any]:
        return {"sums": sums, "terms": terms, "clusters": self._p.device.multiprocessors // 2}

    def _product(
        self, role: int, rows: slice, left: View, right: View, sums: View, add: bool = False
    ) -> None:
        self._p.launch(
            _kernel("product_of_live_rows"),
            2 * ceil_div(sums.shape[0], _TILE) * ceil_div(sums.shape[1], _TILE),
            384,
            shared=_SHARED,
            cluster=2,
            persistent=2,
            left=TensorMap(left, (64, 64)),
            right=TensorMap(right, (64, 64)),
            T=left.dtype,
            ROLE=role,
            ADD=add,
            **self._of(rows),
            **self._sizes(sums, left.shape[1]),
        )

    def logits(self, rows: slice, out: View) -> None:
        """Those of the chunk's live rows. Up to the next whole square, the rest are zeros."""
        chunk = self._chunk[: out.shape[0]]
        arrays: Any = {"x": self._x, "order": self.order, "chunk": chunk, **self._of(rows)}
        self._p.launch(_kernel("gather_live_rows"), chunk.shape[0], 128, **arrays)
        self._product(_LOGITS, rows, chunk, self._weight, out)

    def dx(self, rows: slice, gradient: View, dx: View) -> None:
        """Write the rows of `dx` that the chunk stands for."""
        shape = (2 * round_up(self._height, _TILE), dx.shape[1])
        sums = self._dx_sums = self._dx_sums or self._p.empty(shape, "float32")
        self._product(_DX, rows, gradient, self._weight, sums)
        arrays = {
            "dx": dx,
            "order": self.order,
            **self._of(rows),
            **self._sizes(sums, gradient.shape[1]),
        }
        self._p.launch(_kernel("scatter_live_rows"), gradient.shape[0], 256, **arrays)

    def dweight(self, rows: slice, gradient: View, dweight: View) -> None:
        """Write `dweight` for the first chunk, and add to it for the others."""
        chunk = self._chunk[: gradient.shape[0]]
        self._product(_DWEIGHT, rows, gradient, chunk, dweight, add=rows.start > 0)
