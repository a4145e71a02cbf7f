"""Softmax and sparsemax, which turn scores into probabilities along one axis."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from corekernels.ops.shared.host import Floats, f32, put, row_sum
from corekernels.ops.shared.rows import launch_rows
from corekernels.runtime import checks
from corekernels.runtime.backend import call
from corekernels.runtime.gradients import explicit
from corekernels.runtime.op import Arrays, Op, Outputs
from corekernels.runtime.plan import Plan
from corekernels.runtime.source import kernels
from corekernels.runtime.views import Array, View

_kernel = kernels(__file__, "softmax.cu")


@dataclass(frozen=True)
class _Probabilities(Op):
    dim: int

    inputs = differentiable = row_wise = ("x",)
    results = saves = ("y",)
    in_place = {"y": ("x",)}

    def check(self, t: Arrays) -> Outputs:
        checks.array("x", t.x, axes="..., classes")
        checks.number("dim", self.dim, least=-t.x.ndim, most=t.x.ndim - 1)
        return {"y": t.x}

    def row_axes(self, ndim: int) -> list[int]:
        return [axis for axis in range(ndim) if self.dim not in (axis, axis - ndim)]

    def _launch(self, p: Plan, direction: str, **arrays: View) -> None:
        rows: dict[str, Any] = {name: view.move_last(self.dim) for name, view in arrays.items()}
        launch_rows(p, _kernel(f"{self.name}_{direction}"), rows["y"], **rows)

    def forward(self, p: Plan, t: Arrays) -> None:
        self._launch(p, "forward", x=t.x, y=t.y)

    def backward(self, p: Plan, t: Arrays) -> None:
        self._launch(p, "backward", y=t.y, dy=t.dy, dx=t.dx)

    def _rows(self, array: Floats) -> Floats:
        return np.moveaxis(array, self.dim, -1)

    def forward_numpy(self, t: Arrays) -> None:
        x = f32(self._rows(t.x))
        put(self._rows(t.y), self.of_rows(x - x.max(-1, keepdims=True, initial=-np.inf)))

    def backward_numpy(self, t: Arrays) -> None:
        put(self._rows(t.dx), self.gradient(f32(self._rows(t.y)), f32(self._rows(t.dy))))

    @staticmethod
    def of_rows(z: Floats) -> Floats:
        """The probabilities, in NumPy, of rows whose largest score is 0."""
        raise NotImplementedError

    @staticmethod
    def gradient(y: Floats, dy: Floats) -> Floats:
        raise NotImplementedError


class Softmax(_Probabilities):
    name = "softmax"

    @staticmethod
    def of_rows(z: Floats) -> Floats:
        e = np.exp(z)
        return e / row_sum(e)

    @staticmethod
    def gradient(y: Floats, dy: Floats) -> Floats:
        return y * (dy - row_sum(y * dy))


class Sparsemax(_Probabilities):
    name = "sparsemax"

    @staticmethod
    def of_rows(z: Floats) -> Floats:
        tau, rising = np.full((*z.shape[:-1], 1), -1, np.float32), True
        while rising:
            above = ~(z <= tau)
            higher = np.maximum(tau, (row_sum(np.where(above, z, 0)) - 1) / f32(row_sum(above)))
            tau, rising = higher, bool((higher > tau).any())
        return np.maximum(z - tau, 0)

    @staticmethod
    def gradient(y: Floats, dy: Floats) -> Floats:
        support = y > 0
        return np.where(support, dy - row_sum(np.where(support, dy, 0)) / f32(row_sum(support)), y)


def softmax(x: Array, *, dim: int = -1, out: Array | None = None) -> Array:
    """Turn scores into probabilities along one axis.

        y = exp(x - max(x)) / sum(exp(x - max(x)))

    A score of -inf gives 0. A row with a NaN or +inf, or with only -inf, gives NaN throughout.
    Backward reads the result, not `x`.

    Args:
        x: At least one axis.
        dim: The axis. The last is the fast one.
        out: Where to write the result. It may be `x`.

    Returns:
        An array with the shape and dtype of `x`.

    Example:
        >>> softmax(np.float32([[7, 7, -np.inf]]))
        array([[0.5, 0.5, 0. ]], dtype=float32)
    """
    return call(Softmax, (x,), Softmax.options(dim=dim), out)[0]


def sparsemax(x: Array, *, dim: int = -1, out: Array | None = None) -> Array:
    """The probabilities nearest to the scores along one axis. Low scores get exactly 0.

        y = max(x - tau, 0), with the tau at which y sums to 1

    Nothing is sorted and no scratch is needed. Arguments, result and the handling of infinities
    are as in `softmax`.

    Example:
        >>> sparsemax(np.float32([[1, 1.5, 0]]))
        array([[0.25, 0.75, 0.  ]], dtype=float32)
    """
    return call(Sparsemax, (x,), Sparsemax.options(dim=dim), out)[0]


softmax_forward, softmax_backward = explicit(Softmax, softmax)
sparsemax_forward, sparsemax_backward = explicit(Sparsemax, sparsemax)
