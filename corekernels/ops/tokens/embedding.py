"""A table of vectors, one for each token."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from corekernels.ops.shared.copy import copy
from corekernels.ops.shared.host import f32
from corekernels.runtime import checks
from corekernels.runtime.backend import call
from corekernels.runtime.gradients import explicit
from corekernels.runtime.index_errors import OutOfBoundsError
from corekernels.runtime.op import Arrays, Op, Outputs
from corekernels.runtime.plan import Plan
from corekernels.runtime.source import kernels
from corekernels.runtime.views import INDICES, Array, Spec, ceil_div

_kernel = kernels(__file__, "embedding.cu")

_BAD_ID = "ids must be from 0 to one below the rows of weight, got {}"
_WARPS, _ROWS = 4, 2
_EARLY = 2  # blocks for the frequent ids, on each multiprocessor
_NARROW, _WIDE, _MANY = 256, 1024, 16  # as in embedding.cu


def _launch(p: Plan, name: str, warps: int, width: int, **arguments: Any) -> None:
    p.launch(_kernel(name), ceil_div(warps, _WARPS), 32 * _WARPS, WHOLE=width % 8 == 0, **arguments)


@dataclass(frozen=True)
class Embedding(Op):
    padding_idx: int | None

    name = "embedding"
    inputs = ("ids", "weight")
    results = ("y",)
    differentiable = accumulates = ("weight",)
    saves = row_wise = ("ids",)
    reads_indices = True

    def row_axes(self, ndim: int) -> Sequence[int]:
        return range(ndim)

    def check(self, t: Arrays) -> Outputs:
        checks.array("ids", t.ids, dtypes=INDICES)
        checks.array("weight", t.weight, axes="tokens, hidden")
        checks.number("padding_idx", self.padding_idx, least=0, most=t.weight.shape[0] - 1)
        checks.number("the number of ids", math.prod(t.ids.shape), most=2**31 - 1)
        return {"y": Spec((*t.ids.shape, t.weight.shape[1]), t.weight.dtype)}

    def forward(self, p: Plan, t: Arrays) -> None:
        arrays = {"ids": t.ids.merged(), "weight": t.weight, "y": t.y.merged(keep=1)}
        flag = p.error_flag(_BAD_ID)
        warps = t.ids.size * ceil_div(t.weight.shape[1], _WIDE)
        _launch(p, "embedding", warps, t.weight.shape[1], tokens=t.ids.size, flag=flag, **arrays)

    def backward(self, p: Plan, t: Arrays) -> None:
        out, tokens = t.onto_weight or t.dweight, t.ids.size
        (rows, width), frequent = out.shape, p.empty((tokens // _MANY,), "int64")
        places = p.empty((rows + 1, 2), "int32")
        copy(p, None, places.viewed_as("float32"))  # zero has the same bits
        common: Any = {"ids": t.ids.merged(), "places": places, "frequent": frequent}
        common["links"] = p.empty((tokens,), "int32")
        padding = -1 if self.padding_idx is None else self.padding_idx
        kernel = _kernel("embedding_places")
        p.launch(kernel, ceil_div(tokens, 256), 256, tokens=tokens, padding=padding, **common)
        early = min(frequent.size * ceil_div(width, _NARROW), _EARLY * p.device.multiprocessors)
        band = ceil_div(rows, _ROWS)
        common |= {"dy": t.dy.merged(keep=1), "dweight": out, "ADDS": bool(t.onto_weight)}
        common |= {"tokens": tokens, "early": early, "band": band, "ROWS": _ROWS}
        warps = early * _WARPS + band * ceil_div(width, _WIDE)
        _launch(p, "embedding_backward", warps, width, shared=4 * _NARROW * _WARPS, **common)

    def forward_numpy(self, t: Arrays) -> None:
        if (bad := t.ids[(t.ids < 0) | (t.ids >= len(t.weight))]).size:
            raise OutOfBoundsError(_BAD_ID.format(bad[0]))
        t.y[...] = t.weight[t.ids]

    def backward_numpy(self, t: Arrays) -> None:
        used, places = np.unique(t.ids.reshape(-1), return_inverse=True)
        sums = np.zeros((len(used), t.dy.shape[-1]), np.float32)
        np.add.at(sums, places, f32(t.dy).reshape(t.ids.size, sums.shape[1]))
        sums[used == self.padding_idx] = 0
        if (out := t.onto_weight) is None:
            (out := t.dweight)[...] = 0
        out[used] = f32(out[used]) + sums


def embedding(
    ids: Array, weight: Array, *, padding_idx: int | None = None, out: Array | None = None
) -> Array:
    """The rows of `weight` that `ids` name. Its gradient has the same bits on every run.

    Args:
        ids: int64 or int32, of any shape.
        weight: Shape (tokens, hidden).
        padding_idx: A row that gets no gradient.
        out: Where to write the result.

    Returns:
        An array of shape (*ids.shape, hidden) in the dtype of `weight`.

    Raises:
        OutOfBoundsError: For an id out of range. On a GPU its row becomes NaN, and the error comes
            from `check_errors` or the next call.

    Example:
        >>> embedding(np.array([1, 1, 0]), np.float32([[5], [7]])).ravel()
        array([7., 7., 5.], dtype=float32)
    """
    return call(Embedding, (ids, weight), Embedding.options(padding_idx=padding_idx), out)[0]


embedding_forward, embedding_backward = explicit(Embedding, embedding)
