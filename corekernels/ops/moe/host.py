"""A mixture of experts in NumPy."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from corekernels.ops.activations.gated import GATES
from corekernels.ops.linear.linear import affine
from corekernels.ops.shared.host import Floats, column_sum, f32, put, rounded, row_sum, sigmoid
from corekernels.runtime.index_errors import OutOfBoundsError
from corekernels.runtime.op import Arrays

from .grouped import BAD_ID
from .weights import Layout

Activation = Callable[[Floats, Floats], tuple[Floats, Floats, Floats]]
"""Gives h, and its slopes by gate and by up."""


def times(name: str) -> Activation:
    def activate(gate: Floats, up: Floats) -> tuple[Floats, Floats, Floats]:
        value, slope = GATES[name](gate)
        return value * up, slope * up, value

    return activate


def clamped_silu(gate: Floats, up: Floats) -> tuple[Floats, Floats, Floats]:
    g, u = np.minimum(gate, 7), np.clip(up, -7, 7) + 1
    s = sigmoid(1.702 * g)
    return u * g * s, u * s * (1 + 1.702 * g * (1 - s)) * (gate <= 7), g * s * (abs(up) <= 7)


def runs(t: Arrays) -> Iterator[tuple[int, Any]]:
    """Each expert in use, with its slots."""
    ids = t.expert_ids.reshape(-1)
    if (bad := ids[(ids < -1) | (ids >= len(t.w_gate))]).size:
        raise OutOfBoundsError(BAD_ID.format(bad[0]))
    order = np.argsort(ids, kind="stable")
    experts, starts = np.unique(ids[order], return_index=True)
    return (run for run in zip(experts, np.split(order, starts)[1:], strict=True) if run[0] >= 0)


def _layers(t: Arrays, layout: Layout, prefix: str = "") -> list[tuple[Any, Any]]:
    """The (weight, bias) of gate, up and down, or with a prefix their gradients."""
    gate, up, down, gate_bias, up_bias, down_bias = (
        getattr(t, prefix + name)
        for name in ("w_gate", "w_up", "w_down", "gate_bias", "up_bias", "down_bias")
    )
    weights = (*layout.pair(gate, up), down if down is None else layout.plain(down))
    return list(zip(weights, (*layout.pair(gate_bias, up_bias), down_bias), strict=True))


def _apply(layer: tuple[Any, Any], expert: int, x: Floats) -> Floats:
    return affine(x, layer[0][expert], None if layer[1] is None else layer[1][expert])


def summed(parts: Floats, out: Floats) -> None:
    put(out, parts.reshape(*out.shape[:-1], -1 if parts.size else 0, out.shape[-1]).sum(-2))


def forward(t: Arrays, layout: Layout, activate: Activation) -> None:
    x, weights = f32(t.x).reshape(-1, t.x.shape[-1]), f32(t.routing_weights).reshape(-1, 1)
    (gate, up, down), top_k = _layers(t, layout), t.expert_ids.shape[-1]
    parts = np.zeros((len(weights), x.shape[1]), np.float32)
    for expert, slots in runs(t):
        own = x[slots // top_k]
        both = [_apply(layer, expert, own) for layer in (gate, up)]
        if layout.transposed:  # the kernels store these first
            both = [rounded(each, t.x.dtype) for each in both]
        h = rounded(activate(*both)[0], t.x.dtype)
        parts[slots] = weights[slots] * rounded(_apply(down, expert, h), t.x.dtype)
    summed(parts, t.y)
    put(t.projected, 0)  # backward makes them again


def backward(t: Arrays, layout: Layout, activate: Activation) -> None:
    x, dy = (f32(each).reshape(-1, t.x.shape[-1]) for each in (t.x, t.dy))
    weights, top_k = f32(t.routing_weights).reshape(-1, 1), t.expert_ids.shape[-1]
    (gate, up, down), gradients = _layers(t, layout), _layers(t, layout, "d")
    for out in (array for pair in gradients for array in pair):
        put(out, 0)
    parts, dweights = np.zeros((len(weights), x.shape[1]), np.float32), np.zeros_like(weights)
    for expert, slots in runs(t):
        own, g, w = x[slots // top_k], dy[slots // top_k], weights[slots]
        h, by_gate, by_up = activate(_apply(gate, expert, own), _apply(up, expert, own))
        dweights[slots] = row_sum(g * _apply(down, expert, h))
        dh = w * (g @ f32(down[0][expert]))
        steps = (dh * by_gate, own), (dh * by_up, own), (w * g, h)
        for (dweight, dbias), (gradient, given) in zip(gradients, steps, strict=True):
            if dweight is not None:
                dweight[expert] = gradient.T @ given
            if dbias is not None:
                dbias[expert] = column_sum(gradient)
        parts[slots] = steps[0][0] @ f32(gate[0][expert]) + steps[1][0] @ f32(up[0][expert])
    put(t.drouting_weights, dweights.reshape(t.routing_weights.shape))
    if t.dx is not None:
        summed(parts, t.dx)
