"""Neighborhood attention: each query sees a window of keys around it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from corekernels.ops.shared.copy import aligned
from corekernels.ops.shared.host import Floats, f32, put, row_sum
from corekernels.runtime import checks
from corekernels.runtime.backend import call
from corekernels.runtime.gradients import explicit
from corekernels.runtime.op import Arrays, Op, Outputs
from corekernels.runtime.plan import Plan
from corekernels.runtime.source import kernels
from corekernels.runtime.views import VECTOR_BYTES, Array, Spec, View, ceil_div, round_up

_kernel = kernels(__file__, "neighborhood.cu")

MAX_HEAD_DIM = 256
MAX_TOKENS = 2**29
_NARROW = 8  # the widest radius whose keys, for 16 queries, fit in one step of 32
_LOG2_E = np.float32(np.log2(np.e))


def _tiling(p: Plan, row_bytes: int, owned: int, narrow: bool) -> tuple[int, int, int, int]:
    """(warps, rows of a chunk, stages, shared bytes): the first choice that the device holds."""
    if narrow:
        choices = [(warps, 16 * warps + 16, 1) for warps in (4, 2, 1)]
    else:
        choices = [(4, 64 if row_bytes < 256 else 32, 2), (4, 32, 1), (2, 32, 1), (1, 32, 1)]
    sized = [(w, c, s, row_bytes * (16 * w * owned + 2 * c * s)) for w, c, s in choices]
    return next((choice for choice in sized if choice[-1] <= p.device.max_shared), sized[-1])


@dataclass(frozen=True)
class FusedNeighborhoodAttention(Op):
    kernel_size: int
    dilation: int
    scale: float | None

    name = "fused_neighborhood_attention"
    inputs = differentiable = row_wise = ("query", "key", "value")
    results = ("y",)
    extras = ("lse",)
    saves = ("query", "key", "value", "lse")

    def row_axes(self, ndim: int) -> tuple[int, ...]:
        return (0, 1)

    def check(self, t: Arrays) -> Outputs:
        checks.array("query", t.query, axes="batch, heads, tokens, dim")
        shape, dtypes = t.query.shape, (t.query.dtype,)
        checks.array("key", t.key, dtypes=dtypes, shape=shape, why="to match query")
        checks.array("value", t.value, dtypes=dtypes, shape=shape, why="to match query")
        checks.number("the number of tokens", shape[2], most=MAX_TOKENS)
        checks.number("the head size", shape[3], least=1, most=MAX_HEAD_DIM)
        checks.number("kernel_size", self.kernel_size, least=1)
        checks.number("dilation", self.dilation, least=1)
        return {"y": t.query, "lse": Spec(shape[:3], "float32")}

    def _window(self, tokens: int) -> tuple[int, int]:
        """(radius, dilation), less the part of the window that no query has."""
        radius = min(self.kernel_size // 2, max(tokens - 1, 0) // self.dilation)
        return radius, self.dilation if radius else 1

    def _scale(self, dim: int) -> float:
        return dim**-0.5 if self.scale is None else self.scale

    def _launch(self, p: Plan, name: str, like: View, sums: int, **arrays: Any) -> None:
        """Launch a kernel that keeps `sums` sums as wide as a head for each row that it owns."""
        batch, heads, tokens, dim = like.shape
        radius, dilation = self._window(tokens)
        width, narrow = round_up(dim, 32), self.kernel_size // 2 <= _NARROW
        owned = 1 if name == "forward" else 2
        warps, chunk, stages, shared = _tiling(
            p, width * like.itemsize + VECTOR_BYTES, owned, narrow
        )
        tiles = ceil_div(ceil_div(tokens, dilation), 16 * warps)
        p.launch(
            _kernel("neighborhood_attention_" + name),
            batch * heads * dilation * tiles,
            32 * warps,
            shared=shared,
            occupancy=4 if like.itemsize == 2 and width * sums <= (128 if narrow else 64) else 1,
            ELEMENT=like.dtype,
            DIM=width,
            NARROW=narrow,
            OWNED=owned,
            CHUNK=chunk,
            STAGES=stages,
            heads=heads,
            tokens=tokens,
            dim=dim,
            tiles=tiles,
            radius=radius,
            dilation=dilation,
            scale=self._scale(dim),
            **arrays,
        )

    def forward(self, p: Plan, t: Arrays) -> None:
        inputs = {name: aligned(p, getattr(t, name)) for name in self.inputs}
        self._launch(p, "forward", t.query, 1, y=t.y, lse=t.lse, **inputs)

    def backward(self, p: Plan, t: Arrays) -> None:
        q, k, v, dy = (aligned(p, x, t.query.dtype) for x in (t.query, t.key, t.value, t.dy))
        stats = (t.dkey or t.dvalue) and p.empty((*q.shape[:3], 4), "float32")

        def launch(*operands: View, down: Any, down_values: Any = None, **more: Any) -> None:
            named = zip(("own", "own_values", "other", "other_values"), operands, strict=True)
            sums = 2 if down and down_values else 1
            self._launch(
                p, "backward", q, sums, down=down, down_values=down_values, **dict(named), **more
            )

        launch(q, dy, k, v, down=t.dquery, lse=t.lse, stats=None, stats_out=stats)
        # Two sums wider than 128 don't fit in registers.
        together = q.shape[3] <= 128
        for dk, dv in [(t.dkey, t.dvalue)] if together else [(t.dkey, None), (None, t.dvalue)]:
            if dk or dv:
                launch(
                    k, v, q, dy, down=dk, down_values=dv, stats=stats.read_only(), stats_out=None
                )

    def _diagonals(self, q: Floats, k: Floats) -> Iterator[tuple[Any, Any, Floats]]:
        """For each offset in the window: its queries, their keys, and the scores in base 2."""
        tokens, dim = q.shape[2:]
        radius, dilation = self._window(tokens)
        for shift in range(-radius * dilation, radius * dilation + 1, dilation):
            own = np.s_[:, :, max(-shift, 0) : tokens - max(shift, 0)]
            other = np.s_[:, :, max(shift, 0) : tokens - max(-shift, 0)]
            yield own, other, row_sum(q[own] * k[other]) * (self._scale(dim) * _LOG2_E)

    def forward_numpy(self, t: Arrays) -> None:
        q, k, v = f32(t.query), f32(t.key), f32(t.value)
        peak = np.full((*q.shape[:3], 1), -np.inf, np.float32)
        for own, _, scores in self._diagonals(q, k):
            np.maximum(peak[own], scores, out=peak[own])
        y, total = np.zeros_like(v), np.zeros_like(peak)
        for own, other, scores in self._diagonals(q, k):
            weight = np.exp2(scores - peak[own])
            total[own] += weight
            y[own] += weight * v[other]
        put(t.y, y / total)
        put(t.lse, (peak + np.log2(total))[..., 0])

    def backward_numpy(self, t: Arrays) -> None:
        q, k, v, dy = f32(t.query), f32(t.key), f32(t.value), f32(t.dy)
        dq, dk, dv = np.zeros((3, *q.shape), np.float32)
        lse, dot = t.lse[..., None], np.zeros((*q.shape[:3], 1), np.float32)
        for own, other, scores in self._diagonals(q, k):
            dot[own] += np.exp2(scores - lse[own]) * row_sum(dy[own] * v[other])
        for own, other, scores in self._diagonals(q, k):
            weight = np.exp2(scores - lse[own])
            ds = weight * (row_sum(dy[own] * v[other]) - dot[own]) * self._scale(q.shape[3])
            dq[own] += ds * k[other]
            dk[other] += ds * q[own]
            dv[other] += weight * dy[own]
        put(t.dquery, dq)
        put(t.dkey, dk)
        put(t.dvalue, dv)


def fused_neighborhood_attention(
    query: Array,
    key: Array,
    value: Array,
    *,
    kernel_size: int = 7,
    dilation: int = 1,
    scale: float | None = None,
    out: Array | None = None,
) -> Array:
    """Attend from each token to a window around it, in time and memory linear in the length.

        y[i] = softmax_j(scale * query[i] . key[j]) @ value[j]
        for j = i + m * dilation,  |m| <= kernel_size // 2

    The window looks both ways, and is cut off at the ends of the sequence.

    Args:
        query: Shape (batch, heads, tokens, dim), with dim at most 256.
        key, value: The shape and dtype of `query`.
        kernel_size: Keys in a whole window. An even size acts as the next odd one.
        dilation: The distance between them.
        scale: By default dim ** -0.5.
        out: Where to write the result.

    Returns:
        An array with the shape and dtype of `query`.

    Example:
        >>> value = np.float32([0, 6, 12, 24]).reshape(1, 1, 4, 1)
        >>> fused_neighborhood_attention(0 * value, value, value, kernel_size=3).ravel()
        array([ 3.,  6., 14., 18.], dtype=float32)
    """
    options = FusedNeighborhoodAttention.options(
        kernel_size=kernel_size, dilation=dilation, scale=scale
    )
    return call(FusedNeighborhoodAttention, (query, key, value), options, out)[0]


fused_neighborhood_attention_forward, fused_neighborhood_attention_backward = explicit(
    FusedNeighborhoodAttention, fused_neighborhood_attention
)
