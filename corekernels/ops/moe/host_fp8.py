"""A mixture of experts in FP8, in NumPy. It rounds wherever the kernels do."""

from __future__ import annotations

import numpy as np

from corekernels.ops.shared.fp8 import SIDE, product_numpy
from corekernels.ops.shared.host import Floats, column_sum, f32, put, rounded, row_sum
from corekernels.runtime.op import Arrays

from .host import Activation, runs, summed
from .weights import Layout


def _apply(t: Arrays, layout: Layout, name: str, expert: int, x: Floats) -> Floats:
    y = product_numpy(x, layout.plain(getattr(t, "w_" + name))[expert].T)
    bias = getattr(t, name + "_bias")
    return rounded(y if bias is None else y + f32(bias[expert]), t.x.dtype)


def forward(t: Arrays, layout: Layout, activate: Activation) -> None:
    x, weights = f32(t.x).reshape(-1, t.x.shape[-1]), f32(t.routing_weights).reshape(-1, 1)
    parts = np.zeros((len(weights), x.shape[1]), np.float32)
    for expert, slots in runs(t):
        both = _apply(t, layout, "gate", expert, x[slots // t.expert_ids.shape[-1]])
        h = rounded(activate(*layout.split(both))[0], t.x.dtype)
        parts[slots] = weights[slots] * _apply(t, layout, "down", expert, h)
    summed(parts, t.y)
    put(t.projected, 0)  # backward makes them again


def backward(t: Arrays, layout: Layout, activate: Activation) -> None:
    x, dy = (f32(each).reshape(-1, t.x.shape[-1]) for each in (t.x, t.dy))
    weights, dtype = f32(t.routing_weights).reshape(-1, 1), t.x.dtype
    for out in (t.dw_gate, t.dw_down, t.dgate_bias, t.ddown_bias):
        put(out, 0)
    parts, dweights = np.zeros((len(weights), x.shape[1]), np.float32), np.zeros_like(weights)
    for expert, slots in runs(t):
        tokens = slots // t.expert_ids.shape[-1]
        own, g, w = x[tokens], dy[tokens], weights[slots]
        both = _apply(t, layout, "gate", expert, own)
        h, *slopes = activate(*layout.split(both))
        dh = rounded(product_numpy(g, layout.plain(t.w_down)[expert]), dtype)
        dweights[slots] = row_sum(dh * h)
        if t.down_bias is not None:
            dweights[slots] += row_sum(g * f32(t.down_bias[expert]))
        for half, slope in zip(layout.split(both), slopes, strict=True):
            half[...] = rounded(w * dh * slope, dtype)
        for out, pair in ((t.dw_down, (g, rounded(w * h, dtype))), (t.dw_gate, (both, own))):
            if out is not None:
                left, right = pair[::-1] if layout.transposed else pair
                out[expert] = product_numpy(left.T, right, (SIDE, SIDE))
        for out, gradient in ((t.ddown_bias, w * g), (t.dgate_bias, both)):
            if out is not None:
                out[expert] = column_sum(gradient)
        parts[slots] = rounded(product_numpy(both, layout.plain(t.w_gate)[expert]), dtype)
    put(t.drouting_weights, dweights.reshape(t.routing_weights.shape))
    if t.dx is not None:
        summed(parts, t.dx)
