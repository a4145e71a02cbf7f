"""The launches of the backward of a mixture of experts. backward.cu has the formulas."""

from __future__ import annotations

from typing import Any, NamedTuple

from corekernels.ops.shared.copy import copy, padded
from corekernels.ops.shared.fp8 import SIDE, coded
from corekernels.ops.shared.product import (
    TERMS,
    TILE_COLUMNS,
    TILE_ROWS,
    launch_fp8_product,
    launch_product,
    portable_form,
    suits,
)
from corekernels.runtime.op import Arrays
from corekernels.runtime.plan import Plan
from corekernels.runtime.source import kernels
from corekernels.runtime.views import View, ceil_div, round_up

from .grouped import (
    PADDED,
    SLOT,
    TOKEN,
    Groups,
    Kept,
    cast_experts,
    combine,
    group,
    product,
    token_rows,
)
from .weights import Layout

_kernel = kernels(__file__, "backward.cu")

_WARPS, _GATHERED_ROWS = 4, 8


def activate(p: Plan, groups: Groups, gate: View, up: View, h: View, gating: str) -> None:
    arrays: Any = {"gate": gate, "up": up, "h": h, "placed": groups.placed}
    blocks = ceil_div(h.shape[0], _WARPS)
    p.launch(_kernel("moe_activate"), blocks, 32 * _WARPS, GATE=gating, **arrays)


def clear_unplaced(p: Plan, groups: Groups, kept: View) -> None:
    blocks = p.device.multiprocessors
    p.launch(_kernel("moe_clear_unplaced"), blocks, 512, kept=kept, placed=groups.placed)


def gather(p: Plan, groups: Groups, tokens: View, out: View, step: int = TERMS) -> View:
    down = out.shape[0] // (_WARPS * _GATHERED_ROWS)
    arrays = {"x": tokens, "out": out, "down": down, **groups.arguments}
    blocks = down * ceil_div(out.shape[1], 256)
    p.launch(_kernel("moe_gather"), blocks, 32 * _WARPS, ROWS=_GATHERED_ROWS, STEP=step, **arrays)
    return out.read_only()


class Operands(NamedTuple):
    """Those of gradient[e] = left^T right over the expert's padded rows, in 16 bits on Hopper."""

    left: Any
    right: Any
    runs: Any
    ranked: Any

    def multiply(self, p: Plan, out: View) -> None:
        arguments: Any = {"out": out, "runs": self.runs, "ranked": self.ranked, "STEP": TERMS}
        kernel, arguments["results"] = _kernel("moe_weight_gradient_hopper"), out.shape[0]
        launch_product(p, kernel, [self.left.T], [self.right], staged=False, **arguments)

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.runs.shape[0], self.left.shape[1], self.right.shape[1]


class _WeightGradients:
    """On Hopper they take the tokens' rows in the order of the slots, from the scratch `room`."""

    def __init__(self, p: Plan, groups: Groups, room: View | None, fp8: bool) -> None:
        self.p, self.groups, self.room, self.fp8 = p, groups, room, fp8
        self.step = SIDE if fp8 else TERMS
        self._gathered: View | None = None

    def add(self, tokens: View, rows: View, out: View, tokens_left: bool) -> None:
        p = self.p
        whole = out if out.aligned and out.shape[2] % 8 == 0 else padded(p, out.shape, out.dtype)
        arguments = {"out": whole, **self.groups.arguments}
        if self.room and (self.fp8 or suits(p.device, self.room, rows)):
            pair = self.gather(tokens), rows.read_only()
            left, right = pair if tokens_left else pair[::-1]
            if self.fp8:  # a wider span would reach into the next expert's rows
                arguments |= {"results": out.shape[0], "STEP": SIDE, "ranked": self.groups.ranked}
                lefts = [coded(p, left.T, span=SIDE)]
                rights = [coded(p, right, right=True, span=SIDE)]
                kernel = _kernel("moe_weight_gradient_fp8")
                launch_fp8_product(p, kernel, lefts, rights, None, **arguments)
            else:
                Operands(left, right, self.groups.runs, self.groups.ranked).multiply(p, whole)
        else:
            experts, height, width = out.shape
            jobs = experts * ceil_div(height, TILE_ROWS) * ceil_div(width, TILE_COLUMNS)
            threads, settings = portable_form(p, rows.dtype)
            arguments |= {"tokens": tokens, "padded": rows.read_only(), "TOKENS_LEFT": tokens_left}
            p.launch(_kernel("moe_weight_gradient"), jobs, threads, **settings, **arguments)
        if whole is not out:
            copy(p, whole, out)

    def gather(self, tokens: View) -> View:
        room: Any = self.room
        if self._gathered is not tokens:
            self._gathered = tokens
            gather(self.p, self.groups, tokens, room, self.step)
        return room.read_only()


def _bias_gradient(p: Plan, groups: Groups, x: View, weights: View | None, out: View) -> None:
    blocks = out.shape[0] * ceil_div(out.shape[1], 128)
    arrays = {"x": x.read_only(), "weights": weights, "out": out, **groups.arguments}
    p.launch(_kernel("moe_bias_gradient"), blocks, 128, **arrays)


def launch_backward(p: Plan, t: Arrays, layout: Layout, gating: str) -> None:
    (experts, hidden, inner), dtype, kept = layout.plain(t.w_down).shape, t.x.dtype, Kept.of(t)
    if kept.order:
        groups = kept.groups(p, t.expert_ids.shape[-1])
    else:
        groups = group(p, t, experts, tiled=True, stable=True)
    x, dy, weights = token_rows(p, t.x), token_rows(p, t.dy), t.routing_weights.merged()
    height = groups.tiles.shape[0] * TILE_ROWS
    h = kept.h_rows or padded(p, (height, inner), dtype)
    gathers = (layout.fp8 or (p.device.arch == 90 and x.itemsize == 2)) and (
        t.dw_gate or t.dw_up or t.dw_down
    )
    room = padded(p, (height, hidden), dtype) if gathers else None
    gradients = _WeightGradients(p, groups, room, layout.fp8)

    def operands(left: View, name: str) -> tuple[Any, Any]:
        if not layout.fp8:
            return left, layout.plain(getattr(t, name)).mT
        return coded(p, left), cast_experts(p, t, name, transposed=layout.transposed, again=True)

    if kept.dy_rows:
        rows, source = gather(p, groups, dy, kept.dy_rows), PADDED
    elif room and t.dw_down and not layout.fp8:  # which gathers dy in any case
        rows, source = gradients.gather(dy), PADDED
    else:
        rows, source = dy, TOKEN
    product(p, groups, *operands(rows, "w_down"), h, source, PADDED)

    # The columns of `both` match the rows of the weights, one array's or those of two in turn.
    if layout.fused:
        both = kept.both_rows or padded(p, (height, 2 * inner), dtype)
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
        STEP=gradients.step,
        **groups.arguments,
    )
    if t.dw_down:
        gradients.add(dy, h, t.dw_down, not layout.transposed)
    if t.ddown_bias:
        _bias_gradient(p, groups, dy, weights, t.ddown_bias)
    for half, name in zip(sources, ("gate", "up")):
        if out := getattr(t, "dw_" + name):
            gradients.add(x, half, out, layout.transposed)
        if out := getattr(t, f"d{name}_bias"):
            _bias_gradient(p, groups, half, None, out)
    if t.dx:
        slots = t.expert_ids.size
        parts = room[:slots] if room else padded(p, (slots, hidden), dtype)
        product(
            p, groups, *operands(both, "w_gate"), parts, PADDED, SLOT, then=t.w_up and t.w_up.mT
        )
        combine(p, parts, None, t.expert_ids, t.dx, experts)
