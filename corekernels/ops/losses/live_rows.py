"""The three products of the fused linear cross entropy on Hopper, which skip ignored tokens.

cuBLAS needs its sizes on the host, so these are kernels of our own that read them on the device.
"""

from __future__ import annotations

import functools
from typing import Any

from corekernels.ops.shared import product
from corekernels.ops.shared.product import SQUARE, TALL, TALL_TERMS, TERMS, TILE_COLUMNS
from corekernels.runtime.plan import Device, Plan
from corekernels.runtime.source import kernels
from corekernels.runtime.views import View, ceil_div, larger, round_up

_kernel = kernels(__file__, "live_rows.cu")
_exponentials = kernels(__file__, "exponentials.cu")

_LOGITS, _DX, _DWEIGHT = range(3)  # as in live_rows.cuh


class LiveChunk:
    """Plans products with the rows of x in `chunk`, of a batch that has `count` live ones."""

    def __init__(self, p: Plan, chunk: View, count: View) -> None:
        self._p, self._chunk, self._count = p, chunk, count.read_only()
        self._height, hidden = chunk.shape
        self._tall = round_up(hidden, TALL[0]) == round_up(hidden, SQUARE)

    def _of(self, rows: slice) -> dict[str, Any]:
        return {"count": self._count, "first_row": rows.start, "height": rows.stop - rows.start}

    def _schedule(self, role: int, rows: slice) -> dict[str, Any]:
        # The first chunk always has a row, of zeros if need be, so that dweight gets written.
        least, clusters = int(rows.start == 0 and role != _DX), self._p.device.multiprocessors // 2
        return {"ROLE": role, "least_rows": least, "clusters": clusters, **self._of(rows)}

    def _store(self, left: View, right: View, y: View, addend: View | None, **more: Any) -> None:
        kernel = _kernel("product_of_live_rows")
        product.store_product(self._p, [left], [right], y, addend, kernel, **more)

    def _swapped(self, name: str, left: View, right: View, **arguments: Any) -> None:
        form: Any = {"staged": False, "swapped": True, "hidden": right.shape[1]}
        product.launch_product(self._p, _kernel(name), [left], [right], **form, **arguments)

    def dweight(
        self, rows: slice, gradient: View, dweight: View, sums: View | None, factor: View | None
    ) -> None:
        """dweight = (the chunk's share + other chunks' `sums`) * `factor`, in 16 bits if given."""
        chunk = self._chunk[: gradient.shape[0]]
        arguments = {"factor": factor and factor.read_only(), **self._schedule(_DWEIGHT, rows)}
        if self._tall and dweight.itemsize == 2 and not sums and self._height >= TALL_TERMS:
            arguments |= {"y": dweight, "tall": True}
            self._swapped("dweight_of_live_rows", gradient.T, chunk, **arguments)
        else:
            self._store(gradient.T, chunk, dweight, sums, **arguments)


class LiveRows(LiveChunk):
    """Puts a batch's live tokens first, and plans the products of each chunk of that order."""

    @staticmethod
    def suits(device: Device, x: View, weight: View, height: int) -> bool:
        """Smaller chunks would leave most of a square of the products empty."""
        fits = height >= 2 * SQUARE and x.shape[1] % 8 == 0
        return fits and product.suits(device, x, weight)

    def __init__(
        self, p: Plan, x: View, weight: View, target: View, ignore: int, chunk: View, count: View
    ) -> None:
        super().__init__(p, chunk, count)
        self._x, self._weight, self._target = x, weight, target.merged()
        self.order = p.empty(x.shape[:1], "int32")
        arrays: Any = {"target": self._target, "order": self.order, "count": count}
        p.launch(_kernel("order_live_rows"), 1, 1024, shared=128, ignore_index=ignore, **arrays)

    def _gather(self, rows: slice) -> View:
        chunk = self._chunk[: rows.stop - rows.start]
        arrays: Any = {"x": self._x, "order": self.order, "chunk": chunk, **self._of(rows)}
        self._p.launch(_kernel("gather_live_rows"), chunk.shape[0], 128, **arrays)
        return chunk

    def logits(self, rows: slice, out: View) -> None:
        """Those of the chunk's live rows. Up to the next whole square, the rest are zeros."""
        schedule = self._schedule(_LOGITS, rows)
        self._store(self._gather(rows), self._weight.T, out, None, factor=None, **schedule)

    @functools.cached_property
    def _per_row(self) -> dict[str, View]:
        """The scratch of exponentials.cu."""
        p, tiles = self._p, ceil_div(self._weight.shape[0], TILE_COLUMNS)
        return {
            "references": p.empty((self._height,), "float32"),
            "labels": p.empty((self._height,), "int32"),
            "target_logits": p.empty((self._height,), "float32"),
            "summaries": p.empty((self._height, tiles, 2), "float32"),
            "count_again": p.empty((1,), "int32"),
            "factors": p.empty((self._height,), "float32"),
        }

    def losses(self, rows: slice, out: View | None, terms: dict[str, Any]) -> View:
        """In place of `logits` and a pass over them: write the rows' `terms`, and leave in `out`
        what `dx` and `dweight` take as the gradient. exponentials.cu says how.

        Returns the factors that `dx` needs with it.
        """
        chunk, common = self._gather(rows), {"scale": terms["scale"], **self._per_row}
        factors = common.pop("factors")

        def each_row(name: str, **more: Any) -> None:
            arguments = {"order": self.order, "chunk": chunk, **self._of(rows), **common, **more}
            self._p.launch(_exponentials(name), chunk.shape[0], 128, shared=256, **arguments)

        def multiply(**more: Any) -> None:
            product.launch_product(
                self._p,
                _exponentials("exponentials_of_live_rows"),
                [chunk],
                [self._weight.T],
                out=out,
                classes=self._weight.shape[0],
                **self._schedule(_LOGITS, rows) | common | more,
            )

        each_row("guess_references", target=self._target, weight=self._weight)
        multiply()
        each_row("check_references")
        multiply(count=common["count_again"].read_only(), least_rows=0)
        each_row("terms_of_exponentials", out=out, factors=factors, **terms)
        return factors

    @functools.cached_property
    def _dx_sums(self) -> View:
        """Room for each square's sums, and for the further shares of `Shares`."""
        hidden, clusters = self._x.shape[1], self._p.device.multiprocessors // 2
        width, rows = TALL if self._tall else (SQUARE, SQUARE)
        squares = ceil_div(self._height, rows) * ceil_div(hidden, width)
        jobs = larger(squares + 4 * clusters // 3, 2 * clusters)
        return self._p.empty((jobs * rows, min(hidden, width)), "float32")

    def dx(self, rows: slice, gradient: View, factors: View | None, dx: View) -> None:
        """Write the rows of `dx` that the chunk stands for, each times its factor if given."""
        common, tall = {"sums": self._dx_sums, **self._schedule(_DX, rows)}, self._tall
        most = common["clusters"]
        self._swapped("dx_of_live_rows", gradient, self._weight, tall=tall, results=most, **common)
        arrays: Any = {"dx": dx, "order": self.order, "factors": factors, "TALL": tall}
        arrays["across"] = ceil_div(dx.shape[1], TALL[0] if tall else SQUARE)
        arrays["steps"] = ceil_div(gradient.shape[1], TERMS)
        self._p.launch(_kernel("scatter_live_rows"), gradient.shape[0], 256, **arrays, **common)
