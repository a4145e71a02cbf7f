"""The launches of the backward of a mixture of experts. backward.cu has the formulas."""

from __future__ import annotations

from typing import Any

from corekernels.ops.shared.copy import aligned, copy, padded
from corekernels.ops.shared.product import TERMS, TILE_COLUMNS, TILE_ROWS
from corekernels.runtime.op import Arrays
from corekernels.runtime.plan import Plan
from corekernels.runtime.source import kernels
from corekernels.runtime.tensor_map import TensorMap
from corekernels.runtime.views import View, ceil_div, round_up

from .grouped import PADDED, SLOT, TOKEN, Groups, combine, form, group, product
from .weights import Layout

_kernel = kernels(__file__, "backward.cu")

_WARPS = 4


def activate(p: Plan, groups: Groups, gate: View, up: View, h: View, gating: str) -> None:
    arrays: Any = {"gate": gate, "up": up, "h": h, "placed": groups.placed}
    blocks = ceil_div(h.shape[0], _WARPS)
    p.launch(_kernel("moe_activate"), blocks, 32 * _WARPS, GATE=gating, **arrays)


def clear_unplaced(p: Plan, groups: Groups, kept: View) -> None:
    blocks = p.device.multiprocessors
    p.launch(_kernel("moe_clear_unplaced"), blocks, 512, kept=kept, placed=groups.placed)


def _weight_gradient(
    p: Plan, groups: Groups, tokens: View, rows: View, out: View, tokens_left: bool
) -> None:
    whole = out if out.aligned and out.shape[2] % 8 == 0 else padded(p, out.shape, out.dtype)
    experts, height, width = out.shape
    jobs = experts * ceil_div(height, TILE_ROWS) * ceil_div(width, TILE_COLUMNS)
    suffix, threads, settings = form(p, jobs, rows)
    p.launch(
        _kernel("moe_weight_gradient" + suffix),
        jobs,
        threads,
        boxes=TensorMap(rows, (TERMS, 64)) if suffix else None,
        tokens=tokens,
        padded=rows.read_only(),
        out=whole,
        claims=groups.counter(),
        TOKENS_LEFT=tokens_left,
        **groups.arguments,
        **settings,
    )
    if whole is not out:
        copy(p, whole, out)


def _bias_gradient(p: Plan, groups: Groups, x: View, weights: View | None, out: View) -> None:
    blocks = out.shape[0] * ceil_div(out.shape[1], 128)
    arrays = {"x": x.read_only(), "weights": weights, "out": out, **groups.arguments}
    p.launch(_kernel("moe_bias_gradient"), blocks, 128, **arrays)


def _token_rows(p: Plan, x: View) -> View:
    if x.merged(keep=1).ndim > 2:
        strided, x = x, padded(p, x.shape, x.dtype)
        copy(p, strided, x)
    return aligned(p, x.merged(keep=1)).read_only()


def launch_backward(p: Plan, t: Arrays, layout: Layout, gating: str) -> None:
    (experts, hidden, inner), dtype = layout.plain(t.w_down).shape, t.x.dtype
    groups = group(p, t.expert_ids, experts, tiled=True, stable=True)
    x, dy, weights = _token_rows(p, t.x), _token_rows(p, t.dy), t.routing_weights.merged()
    height = groups.tiles.shape[0] * TILE_ROWS
    h = padded(p, (height, inner), dtype)
    product(p, groups, dy, layout.plain(t.w_down).permute(0, 2, 1), h, TOKEN, PADDED)

    # The columns of `both` match the rows of the weights, one array's or those of two in turn.
    if layout.fused:
        both = padded(p, (height, 2 * inner), dtype)
        halves, sources = layout.split(both), [both]
    else:
        wide = p.empty((height, 2, round_up(inner, TERMS)), dtype)
        copy(p, None, wide[..., inner:])
        both, halves = (
            wide.reshape(height, 2 * wide.shape[2]),
            (wide[:, 0, :inner], wide[:, 1, :inner]),
        )
        sources = list(halves)
    gate, up = layout.kept(t.projected.reshape(t.expert_ids.size, t.projected.shape[-1]), inner)
    if t.drouting_weights:
        copy(p, None, t.drouting_weights)
    p.launch(
        _kernel("moe_slot_gradients"),
        height // _WARPS,
        32 * _WARPS,
        gate=gate,
        up=up,
        h=h,
        dgate=halves[0],
        dup=halves[1],
        weights=weights,
        dweights=t.drouting_weights and t.drouting_weights.merged(),
        dy=dy,
        down_bias=t.down_bias,
        GATE=gating,
        **groups.arguments,
    )
    if t.dw_down:
        _weight_gradient(p, groups, dy, h, t.dw_down, not layout.transposed)
    if t.ddown_bias:
        _bias_gradient(p, groups, dy, weights, t.ddown_bias)
    for source, name in zip(sources, ("gate", "up"), strict=False):
        if out := getattr(t, "dw_" + name):
            _weight_gradient(p, groups, x, source, out, layout.transposed)
        if out := getattr(t, f"d{name}_bias"):
            _bias_gradient(p, groups, source, None, out)
    if t.dx:
        parts = padded(p, (t.expert_ids.size, hidden), dtype)
        first, second = (w and layout.plain(w).permute(0, 2, 1) for w in (t.w_gate, t.w_up))
        product(p, groups, both, first, parts, PADDED, SLOT, then=second)
        combine(p, parts, None, t.expert_ids, t.dx, experts)
