"""GroupNorm."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from corekernels.ops.shared.copy import copy
from corekernels.ops.shared.host import Floats, f32, put
from corekernels.ops.shared.rows import Layout, column_sum, launch_rows, split_parts
from corekernels.runtime import checks
from corekernels.runtime.backend import call
from corekernels.runtime.gradients import explicit
from corekernels.runtime.op import Arrays, Outputs
from corekernels.runtime.plan import Plan
from corekernels.runtime.source import kernels
from corekernels.runtime.views import VECTOR_BYTES, Array, Spec, View, ceil_div

from .standardize import Standardizing, standardized, standardized_backward

_kernel = kernels(__file__, "group_norm.cu")

_TOTALS = ("dweight", "dbias")
_HELD = 8
_MOST_HELD_BYTES = 2**19  # of one group: what the registers of Hopper's largest cluster take

_CLUSTERS = {"forward": (256, 8, 3), "backward": (256, 4, 4)}
"""Threads in a block, vectors in a thread and blocks on a multiprocessor, for a group in a cluster.

Small blocks that fill the registers with data keep memory busy while others wait for their sums.
"""


def _layout(p: Plan, x: View, direction: str) -> Layout | None:
    threads, items, occupancy = _CLUSTERS[direction]
    vectors = ceil_div(x.shape[2] * x.itemsize, VECTOR_BYTES)
    parts = ceil_div(vectors, threads * items)
    if parts > p.device.max_cluster or vectors <= threads:
        return None
    return Layout(threads, threads, ceil_div(vectors, threads * parts), parts, occupancy=occupancy)


def _merge(p: Plan, kernel: str, rows: int, **arguments: Any) -> None:
    p.launch(_kernel(kernel), rows, 256, shared=512, **arguments)


@dataclass(frozen=True)
class GroupNorm(Standardizing):
    groups: int
    eps: float

    name = "group_norm"

    def check(self, t: Arrays) -> Outputs:
        checks.array("x", t.x)
        if t.x.ndim < 2:
            raise ValueError(f"x must have shape (batch, channels, ...), got {t.x.shape}")
        batch, channels = t.x.shape[:2]
        checks.number("groups", self.groups, least=1)
        if channels % self.groups:
            raise ValueError(f"groups must divide the {channels} channels of x, got {self.groups}")
        for name in ("weight", "bias"):
            checks.array(name, getattr(t, name), shape=(channels,), why="to match axis 1 of x")
        checks.number("eps", self.eps, least=0)
        per_group = Spec((batch, self.groups), "float32")
        return {"y": t.x, "mean": per_group, "rstd": per_group}

    def row_axes(self, ndim: int) -> tuple[int, ...]:
        return (0,)

    def _rows(self, x: View) -> View | None:
        """`x` as (batch, groups, group size), if its strides allow that."""
        group = x.split(1, self.groups, x.shape[1] // self.groups)[0, 0].merged()
        if group.ndim > 1:
            return None
        strides = (x.strides[0], x.strides[1] * (x.shape[1] // self.groups), *group.strides)
        shape = (x.shape[0], self.groups, group.size)
        return View(shape, x.dtype, strides, x.slot, x.offset, x.phase, x.writable)

    def _input_rows(self, p: Plan, x: View) -> View:
        if rows := self._rows(x):
            return rows
        dense = p.empty(x.shape, x.dtype)
        copy(p, x, dense)
        return self._input_rows(p, dense.read_only())

    def _common(self, p: Plan, t: Arrays, x: View, direction: str) -> dict[str, Any]:
        positions, vec = math.prod(t.x.shape[2:]), VECTOR_BYTES // x.itemsize
        # The lanes whose vectors always lie in one run. A thread holds under 16 vectors of a row.
        grain = math.gcd(positions // vec, 32) if positions % vec == 0 else 0
        while grain > 1 and 16 * grain > x.shape[2] // vec:
            grain //= 2
        split = x.shape[2] * x.itemsize > _MOST_HELD_BYTES
        return {
            "x": x,
            "mode": "split" if split else "hold",
            "layout": None if split else _layout(p, x, direction),
            "held": _HELD,
            "parameters": {"weight": t.weight},
            "mean": t.mean and t.mean.merged(),
            "rstd": t.rstd and t.rstd.merged(),
            "groups": self.groups,
            "channels": t.x.shape[1] // self.groups,
            "positions": positions,
            "inverse_cols": 1 / x.shape[2],
            "GRAIN": grain,
            "INDEX": "u32" if max(x.shape[2], math.prod(t.x.shape[:2])) < 2**31 else "u64",
        }

    def forward(self, p: Plan, t: Arrays) -> None:
        if not t.x.size:
            return
        x = self._input_rows(p, t.x)
        common = self._common(p, t, x, "forward")
        common["parameters"]["bias"] = t.bias
        if common["mode"] == "split":
            common |= self._split_moments(p, x, common)
        y = t.y if self._rows(t.y) else p.empty(t.y.shape, t.y.dtype)
        launch_rows(p, _kernel("group_norm_forward"), x, y=self._rows(y), eps=self.eps, **common)
        if y is not t.y:
            copy(p, y, t.y)

    def _split_moments(self, p: Plan, x: View, common: dict[str, Any]) -> dict[str, Any]:
        """Find the mean and rstd of groups that are split among blocks."""
        rows, parts = x.shape[0] * self.groups, split_parts(x, _HELD)
        pieces = p.empty((3 * rows * parts,), "float32")
        kernel = _kernel("group_norm_part_moments")
        launch_rows(p, kernel, x, mode="split", held=_HELD, x=x, pieces=pieces)
        found = {name: common[name] or p.empty((rows,), "float32") for name in self.extras}
        sizes = {"parts": parts, "inverse_cols": common["inverse_cols"], "eps": self.eps}
        _merge(p, "group_norm_merge_moments", rows, pieces=pieces, **found, **sizes)
        return found

    def backward(self, p: Plan, t: Arrays) -> None:
        wanted = {name: out for name in _TOTALS if (out := getattr(t, name))}
        if not t.x.size:
            for out in wanted.values():
                copy(p, None, out)
            return
        x, dy = self._input_rows(p, t.x), self._input_rows(p, t.dy)
        common = self._common(p, t, x, "backward")
        # As parameters, the partials are not taken for rows if they happen to have x's shape.
        parameters = common["parameters"] = common["parameters"] | dict.fromkeys(_TOTALS)
        split, piece = common["mode"] == "split", common["GRAIN"] * VECTOR_BYTES // x.itemsize
        fused = piece > 0 and not split
        if fused:
            shape = (x.shape[0], t.x.shape[1], common["positions"] // piece)
            partials = {name: p.empty(shape, "float32") for name in wanted}
            parameters |= partials
        elif wanted or split:
            partials = self._run_sums(p, x, dy, common)
        if split and t.dx:
            rows = x.shape[0] * self.groups
            sums = common["sums"] = p.empty((2 * rows,), "float32")
            sizes = {"groups": self.groups, "channels": common["channels"]}
            _merge(
                p, "group_norm_merge_sums", rows, weight=t.weight, sums=sums, **partials, **sizes
            )
        if t.dx or fused:
            dx = t.dx and self._rows(t.dx)
            launch_rows(p, _kernel("group_norm_backward"), x, dy=dy, dx=dx, **common)
        for name, out in wanted.items():
            if partials[name].shape[2] == 1:
                column_sum(p, partials[name][..., 0], out)
            else:
                _merge(p, "group_norm_channel_totals", out.size, partials=partials[name], out=out)

    def _run_sums(self, p: Plan, x: View, dy: View, common: dict[str, Any]) -> dict[str, View]:
        """The partial dweight and dbias, as (sample, channel, part), in a pass of their own."""
        x, dy = (rows.split(2, common["channels"], common["positions"]) for rows in (x, dy))
        shape = (x.shape[0], self.groups * common["channels"], split_parts(x, _HELD))
        partials = {name: p.empty(shape, "float32") for name in _TOTALS}
        rest = {name: common[name] for name in ("mean", "rstd", "channels", "held")}
        kernel = _kernel("group_norm_run_sums")
        launch_rows(p, kernel, x, mode="split", parameters=partials, x=x, dy=dy, **rest)
        return partials

    def _grouped(self, x: Floats) -> Floats:
        return x.reshape(x.shape[0], self.groups, math.prod(x.shape[1:]) // self.groups)

    def forward_numpy(self, t: Arrays) -> None:
        h = standardized(t, self._grouped(f32(t.x)), self.eps).reshape(t.x.shape)
        put(t.y, h * _per_channel(t.weight, h, 1) + _per_channel(t.bias, h, 0))

    def backward_numpy(self, t: Arrays) -> None:
        dy = f32(t.dy)
        m = self._grouped(dy * _per_channel(t.weight, dy, 1))
        h, dx = standardized_backward(t, self._grouped(f32(t.x)), m)
        others = (0, *range(2, dy.ndim))
        put(t.dx, dx.reshape(dy.shape))
        put(t.dweight, (dy * h.reshape(dy.shape)).sum(others, np.float64))
        put(t.dbias, dy.sum(others, np.float64))


def _per_channel(parameter: Floats | None, like: Floats, otherwise: float) -> Floats:
    return f32(parameter, otherwise)[(..., *[None] * (like.ndim - 2))]


def group_norm(
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    groups: int,
    eps: float = 1e-5,
    out: Array | None = None,
) -> Array:
    """Bring each group of channels of each sample to zero mean and unit variance.

        y = (x - mean(group)) / sqrt(var(group) + eps) * weight[channel] + bias[channel]

    A group is channels / groups neighbouring channels, with all their positions.

    Args:
        x: Shape (batch, channels, ...). If a group's elements are not evenly spaced in memory,
            as with channels last, `x` is copied first.
        weight, bias: Shape (channels,), each of any floating dtype. None stands for 1 and 0.
        groups: A divisor of the number of channels.
        eps: Keeps a constant group finite.
        out: Where to write the result. It may be `x`.

    Returns:
        An array with the shape and dtype of `x`.

    Example:
        >>> group_norm(np.float32([[1, 3, 10, 30]]), groups=2, eps=0)
        array([[-1.,  1., -1.,  1.]], dtype=float32)
    """
    return call(GroupNorm, (x, weight, bias), GroupNorm.options(groups=groups, eps=eps), out)[0]


group_norm_forward, group_norm_backward = explicit(GroupNorm, group_norm)
