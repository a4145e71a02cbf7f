"""Losses of `x @ weight.T` that never hold all of those logits. There are two routes.

Three products: forward walks a few large chunks of rows, turns each chunk's logits into their
gradient in place, and multiplies that out at once. The first backward only scales the results.

Recompute: backward rebuilds the logits from x, weight and each row's saved statistics. It walks
the vocabulary, so each slice of the weight's gradient comes from one product. This serves an
unreduced loss, a second backward, and a scratch limit too tight for the first route.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from corekernels.ops.shared.copy import copy, operand, padded
from corekernels.ops.shared.host import Floats, column_sum, f32, put, rounded
from corekernels.ops.shared.rows import column_sum as plan_column_sum
from corekernels.runtime import checks
from corekernels.runtime.gradients import spec_of
from corekernels.runtime.op import Arrays, Op, Outputs, Run
from corekernels.runtime.plan import Plan
from corekernels.runtime.views import (
    FLOATS,
    Array,
    Spec,
    View,
    ceil_div,
    itemsize,
    larger,
    numpy_dtype,
    pieces,
    round_up,
)

Pairs = list[tuple[View, View]]
"""Each head's x and weight, as matrices in the dtype of the products."""

DEFAULT_SCRATCH_BYTES = 512 << 20

# A bfloat16 sum over four chunks has 1.6 times the error of one product, and over eight 2.1.
_MAX_NARROW_CHUNKS = 4
_TILE = 128  # cuBLAS is fastest on multiples of this
_NUMPY_COPIES = 6  # float32 arrays the size of a chunk's logits that the NumPy path holds at once


def even_pieces(total: int, most: int) -> list[slice]:
    """Cut range(total) into few, even pieces of at most `most`, in whole tiles if possible."""
    count = max(ceil_div(total, most), 1)
    even = max(ceil_div(total, count), 1)
    size = next(n for unit in (_TILE, 8, 1) if (n := round_up(even, unit)) <= most)
    return pieces(total, size)


@dataclass(frozen=True)
class ScaleGradient(Op):
    dtype: str

    name = "_scale_gradient"
    inputs = ("x", "factor", "other_factor")
    optional = ("other_factor",)
    results = ("y",)
    in_place = {"y": ("x",)}

    def check(self, t: Arrays) -> Outputs:
        return {"y": Spec(t.x.shape, self.dtype)}

    def forward(self, p: Plan, t: Arrays) -> None:
        copy(p, t.x, t.y, t.factor, t.other_factor)

    def forward_numpy(self, t: Arrays) -> None:
        put(t.y, f32(t.x) * (f32(t.factor) * f32(t.other_factor, 1)))


class FusedLinear(Op):
    """The walk over chunks. A subclass supplies the loss, and these options."""

    max_scratch_bytes: int | None
    compute_dtype: str | None
    accumulate_in_float32: bool

    heads: ClassVar[tuple[tuple[str, str], ...]]
    """The names of each (x, weight) whose logits the loss needs. The first is trained.

    `differentiable` must list that pair, then any bias; `early` their early gradients, each
    named "early_" + input, and then "unscale".
    """

    autocast = "compute_dtype"

    def launch_logits(
        self, p: Plan, t: Arrays, logits: list[View], gradient: bool, corner: tuple[int, int]
    ) -> None:
        """Work on a window of each head's logits; with `gradient`, overwrite the first head's."""
        raise NotImplementedError

    def fill_logits(
        self,
        p: Plan,
        t: Arrays,
        pairs: Pairs,
        logits: list[View],
        gradient: bool,
        corner: tuple[int, int],
    ) -> None:
        """The products of a window's operands, and then `launch_logits`."""
        for (x, weight), out in zip(pairs, logits, strict=True):
            p.product(x, weight.T, out, tf32=True)
        self.launch_logits(p, t, logits, gradient, corner)

    def logits_numpy(self, t: Arrays, logits: list[Floats], rows: slice, gradient: bool) -> Floats:
        """The same for whole rows on the host. Returns the gradient."""
        raise NotImplementedError

    def _heads(self, t: Arrays) -> list[tuple[Any, Any]]:
        return [(getattr(t, x), getattr(t, weight)) for x, weight in self.heads]

    def product_dtype(self, t: Arrays) -> str:
        return self.compute_dtype or str(self._heads(t)[0][0].dtype)

    def _sizes(self, t: Arrays) -> tuple[int, int, int]:
        x, weight = self._heads(t)[0]
        return math.prod(x.shape[:-1]), weight.shape[0], weight.shape[1]

    def _logit_bytes(self, t: Arrays) -> int:
        return itemsize(self.product_dtype(t)) * len(self.heads)

    def _sums_narrow(self, t: Arrays) -> bool:
        """Whether the early weight gradient may be summed in its own 16 bits, over few chunks."""
        narrow = self._heads(t)[0][1].dtype == self.product_dtype(t) == "bfloat16"
        return narrow and not self.accumulate_in_float32 and self.heads[0][1] in t.needs

    def _chunk_rows(self, t: Arrays, early: bool) -> int:
        tokens, classes, hidden = self._sizes(t)
        row_bytes = round_up(classes, 8) * self._logit_bytes(t)
        if self.max_scratch_bytes is not None:
            if self.max_scratch_bytes < row_bytes:
                raise ValueError(
                    f"max_scratch_bytes must be at least {row_bytes}, one row of logits, "
                    f"got {self.max_scratch_bytes}"
                )
            return self.max_scratch_bytes // row_bytes
        # In whole tiles, so that few plans serve all counts of tokens.
        rows = max(DEFAULT_SCRATCH_BYTES // row_bytes, 1)
        rows -= rows % _TILE if rows > _TILE else 0
        quarter = round_up(ceil_div(tokens, _MAX_NARROW_CHUNKS), min(rows, _TILE))
        # Larger chunks are worth it while they cost less than a float32 weight gradient would.
        cheaper = (quarter - rows) * row_bytes <= 4 * classes * hidden
        return larger(quarter, rows) if early and self._sums_narrow(t) and cheaper else rows

    def check_heads(self, t: Arrays) -> None:
        checks.one_of("compute_dtype", self.compute_dtype, (*FLOATS, None))
        for (x_name, weight_name), (x, weight) in zip(self.heads, self._heads(t), strict=True):
            checks.array(x_name, x, axes="..., hidden")
            checks.array(weight_name, weight, axes="classes, hidden")
            first_x, first_weight = self._heads(t)[0]
            checks.array(
                x_name,
                x,
                shape=(*first_x.shape[:-1], x.shape[-1]),
                why=f"to match {self.heads[0][0]}",
            )
            checks.array(
                weight_name,
                weight,
                shape=(first_weight.shape[0], x.shape[-1]),
                why=f"to match {x_name}",
            )
            checks.number(f"the last axis of {x_name}", x.shape[-1], least=1)
            checks.number("the number of classes", weight.shape[0], least=1)
            for name, spec in ((x_name, x), (weight_name, weight)):
                if self.compute_dtype is None and spec.dtype != first_x.dtype:
                    raise TypeError(
                        f"{name} must be {first_x.dtype} like {self.heads[0][0]}, "
                        f"got {spec.dtype}; to mix dtypes, give compute_dtype or use autocast"
                    )
        self._chunk_rows(t, early=False)

    def early_specs(self, t: Arrays) -> Outputs:
        """The gradients that forward makes for a reduced loss: none if it takes the other route."""
        tokens, classes, hidden = self._sizes(t)
        (x, weight), dtype = self._heads(t)[0], self.product_dtype(t)
        narrow = self._sums_narrow(t) and tokens <= _MAX_NARROW_CHUNKS * self._chunk_rows(t, True)
        copied = self.heads[0][1] in t.needs and not narrow and weight.dtype != "float32"
        if not t.needs or (copied and (self.max_scratch_bytes or math.inf) < 4 * classes * hidden):
            return {}
        # In float16 the early gradients are prescaled, and would overflow.
        specs = (
            Spec(x.shape, x.dtype if x.dtype == dtype == "bfloat16" else "float32"),
            Spec(weight.shape, weight.dtype if narrow else "float32"),
            Spec((classes,), "float32"),
        )
        found = {"early_" + n: s for n, s in zip(self.differentiable, specs) if n in t.needs}
        return {**found, "unscale": Spec((), "float32")}

    @classmethod
    def finish(
        cls,
        run: Run,
        early: Sequence[Array],
        grads: Sequence[Array],
        wants: Sequence[Spec | None],
        in_place: bool,
    ) -> Sequence[Array]:
        found: list[Array] = []
        for gradient, want in zip(early, wants):
            if want is None:
                found.append(None)
                continue
            out = (gradient,) if in_place and spec_of(gradient).dtype == want.dtype else ()
            arrays = (gradient, grads[0], early[-1], *out)
            found.append(run(ScaleGradient.forward_stage, arrays, (want.dtype,), ())[0])
        return found

    def _gradients(self, t: Arrays, prefix: str) -> list[Any]:
        """The arrays for the gradients of x, weight and bias, or None for each."""
        return [*(getattr(t, prefix + name, None) for name in self.differentiable), None][:3]

    def _operands(self, p: Plan, t: Arrays) -> Pairs:
        dtype, pairs = self.product_dtype(t), []
        for x, weight in self._heads(t):
            if x.merged(keep=1).ndim > 2:
                strided, x = x, padded(p, x.shape, dtype)
                copy(p, strided, x)
            pairs.append((operand(p, x.merged(keep=1), dtype), operand(p, weight, dtype)))
        return pairs

    def chunks(self, t: Arrays) -> list[slice]:
        """Those of forward."""
        return even_pieces(self._sizes(t)[0], self._chunk_rows(t, early=t.unscale is not None))

    def walk_forward(self, p: Plan, t: Arrays) -> None:
        self.walk_rows(p, t, self._operands(p, t), self.chunks(t), *self._gradients(t, "early_"))

    def walk_rows(
        self, p: Plan, t: Arrays, pairs: Pairs, chunks: list[slice], *gradients: View | None
    ) -> None:
        self._walk(p, t, pairs, chunks, [slice(0, self._sizes(t)[1])], *gradients)

    def backward(self, p: Plan, t: Arrays) -> None:
        tokens, classes, _ = self._sizes(t)
        logits = max((self.max_scratch_bytes or DEFAULT_SCRATCH_BYTES) // self._logit_bytes(t), 8)
        chunks = even_pieces(tokens, max(logits // min(8 * _TILE, round_up(classes, 8)), 1))
        width = logits // (chunks[0].stop if chunks else 1)
        slices = even_pieces(classes, width - width % 8)
        self._walk(p, t, self._operands(p, t), chunks, slices, *self._gradients(t, "d"))

    def _walk(
        self,
        p: Plan,
        t: Arrays,
        pairs: Pairs,
        chunks: list[slice],
        slices: list[slice],
        dx: View | None,
        dweight: View | None,
        dbias: View | None,
    ) -> None:
        if not chunks:
            for unused in filter(None, (dweight, dbias)):
                copy(p, None, unused)
            return
        dtype = self.product_dtype(t)
        (x, weight), height, width = pairs[0], chunks[0].stop, slices[0].stop
        scratch = [padded(p, (height, width), dtype) for _ in pairs]

        def sums_for(out: View | None, direct: bool, shape: tuple[int, ...]) -> View | None:
            """float32 scratch, unless the pieces can be summed in `out` itself."""
            fits = out is None or out.dtype == "float32" or (out.dtype == dtype and direct)
            return None if fits else p.empty(shape, "float32")

        dx, whole = dx and dx.reshape(*x.shape), len(chunks) == 1
        dx_sums = sums_for(dx, len(slices) == 1, x.shape)
        dweight_sums = sums_for(dweight, whole or hasattr(t, "needs"), (width, x.shape[1]))
        dbias_sums = sums_for(dbias, whole, (width,))
        for columns in slices:
            count = columns.stop - columns.start
            for rows in chunks:
                logits = [buffer[: rows.stop - rows.start, :count] for buffer in scratch]
                window = [(head_x[rows], head_weight[columns]) for head_x, head_weight in pairs]
                gradient = bool(dx or dweight or dbias)
                self.fill_logits(p, t, window, logits, gradient, (rows.start, columns.start))
                if dx:
                    p.product(
                        logits[0],
                        weight[columns],
                        (dx_sums or dx)[rows],
                        beta=float(columns.start > 0),
                        tf32=True,
                    )
                if dweight:
                    out = dweight_sums[:count] if dweight_sums else dweight[columns]
                    p.product(logits[0].T, x[rows], out, beta=float(rows.start > 0), tf32=True)
                if dbias:
                    out = dbias_sums[:count] if dbias_sums else dbias[columns]
                    plan_column_sum(p, logits[0], out, accumulate=rows.start > 0)
            for sums, result in ((dweight_sums, dweight), (dbias_sums, dbias)):
                if sums and result:
                    copy(p, sums[:count], result[columns])
        if dx and dx_sums:
            copy(p, dx_sums, dx)

    def _chunks_numpy(self, t: Arrays) -> list[slice]:
        tokens, classes, _ = self._sizes(t)
        row_bytes = 4 * classes * len(self.heads) * _NUMPY_COPIES
        return even_pieces(
            tokens, max((self.max_scratch_bytes or DEFAULT_SCRATCH_BYTES) // row_bytes, 1)
        )

    def walk_numpy(self, t: Arrays, prefix: str) -> None:
        """Either direction on the host: whole rows at a time, summed in float32."""
        dx, dweight, dbias = self._gradients(t, prefix)
        dtype = numpy_dtype(self.product_dtype(t))
        pairs = [
            (rounded(x, dtype).reshape(-1, x.shape[-1]), rounded(w, dtype))
            for x, w in self._heads(t)
        ]
        (x, weight), gradient = pairs[0], any(d is not None for d in (dx, dweight, dbias))
        weight_sums, bias_sums = f32(0), f32(0)
        for rows in self._chunks_numpy(t):
            logits = [rounded(head_x[rows] @ head_weight.T, dtype) for head_x, head_weight in pairs]
            g = self.logits_numpy(t, logits, rows, gradient)
            if dx is not None:
                dx.reshape(x.shape)[rows] = g @ weight
            if dweight is not None:
                weight_sums = weight_sums + g.T @ x[rows]
            if dbias is not None:
                bias_sums = bias_sums + column_sum(g)
        put(dweight, weight_sums)
        put(dbias, bias_sums)
        put(getattr(t, "unscale", None), 1)

    def backward_numpy(self, t: Arrays) -> None:
        self.walk_numpy(t, "d")
