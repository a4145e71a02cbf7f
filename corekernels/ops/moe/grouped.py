"""The launches of a mixture of experts: group the slots, multiply twice, and sum."""

from __future__ import annotations

from typing import Any, NamedTuple

from corekernels.ops.linear.skinny import BAND, MAX_ROWS, skinny_launch
from corekernels.ops.shared.copy import aligned
from corekernels.ops.shared.product import (
    TERMS,
    TILE_COLUMNS,
    TILE_ROWS,
    hopper_form,
    portable_form,
)
from corekernels.runtime.plan import MAX_GRID, Plan
from corekernels.runtime.source import Kernel, kernels
from corekernels.runtime.tensor_map import TensorMap
from corekernels.runtime.views import VECTOR_BYTES, View, ceil_div

_slots = kernels(__file__, "slots.cu")
_decode = kernels(__file__, "decode.cu")
_prefill = kernels(__file__, "prefill.cu")

BAD_ID = "expert_ids must be -1 or from 0 to one below the number of experts, got {}"

_DECODE_SLOTS = 8  # for each expert on average, at most
_GROUP_THREADS, _GROUP_SHARE, _GROUP_BLOCKS = 1024, 1024, 64
_COMBINE_THREADS = 128


class Groups(NamedTuple):
    """The slots sorted by expert and cut into tiles, as `moe_group` in slots.cu describes."""

    order: View
    tiles: View
    claims: View
    height: int
    top_k: int


def group(p: Plan, ids: View, experts: int) -> Groups:
    slots, top_k = ids.size, ids.shape[-1]
    few = slots <= max(MAX_ROWS * top_k, _DECODE_SLOTS * experts)
    height = MAX_ROWS if few else TILE_ROWS
    used = min(slots, experts)
    order = p.empty((slots,), "int32")
    tiles = p.empty((used + (slots - used) // height, 4), "int32")
    claims = p.empty((2,), "int32")  # a counter for each product
    share = max(_GROUP_SHARE, ceil_div(slots, _GROUP_BLOCKS))
    p.launch(
        _slots("moe_group"),
        ceil_div(slots, share),
        _GROUP_THREADS,
        shared=4 * (64 + 2 * experts),
        ids=ids.merged(),
        order=order,
        tiles=tiles,
        claims=claims,
        experts=experts,
        height=height,
        share=share,
    )
    return Groups(order.read_only(), tiles.read_only(), claims, height, top_k)


def _tiled(p: Plan, w: View, second: View, jobs: int) -> tuple[Kernel, int, dict[str, Any]]:
    """The prefill kernel for this card, its threads and its launch's keywords."""
    mapped = TensorMap.fits(w) and TensorMap.fits(second)
    if not (p.device.arch == 90 and w.itemsize == 2 and mapped and jobs <= MAX_GRID):
        return _prefill("moe_prefill"), *portable_form(p, w.dtype)
    threads, form = hopper_form(w.dtype, staged=False)
    halves = tuple(TensorMap(half, (1, TILE_COLUMNS // 2, TERMS)) for half in (w, second))
    return _prefill("moe_prefill_hopper"), threads, {"persistent": 1, "halves": halves, **form}


def product(
    p: Plan, groups: Groups, x: View, w: View, up: View | None, y: View, **arguments: Any
) -> None:
    """One grouped product, as grouped.cuh describes it."""
    matrices, tiles = 1 if up is None else 2, groups.tiles.shape[0]
    if groups.height == MAX_ROWS:
        kernel, bands = _decode("moe_decode"), ceil_div(y.shape[1], BAND)
        threads, settings = skinny_launch(w, MAX_ROWS, matrices)
    else:
        x, w, up = aligned(p, x), aligned(p, w), up and aligned(p, up)
        bands = ceil_div(y.shape[1], TILE_COLUMNS // matrices)
        kernel, threads, settings = _tiled(p, w, up or w, tiles * bands)
    p.launch(
        kernel,
        tiles * bands,
        threads,
        x=x.merged(keep=1).read_only(),
        w=w,
        up=up,
        y=y,
        order=groups.order,
        tiles=groups.tiles,
        claims=groups.claims[matrices - 1 :],
        top_k=groups.top_k,
        bands=bands,
        **settings,
        **arguments,
    )


def combine(p: Plan, parts: View, weights: View, ids: View, y: View, experts: int) -> None:
    hidden = y.shape[-1]
    blocks_per_token = ceil_div(hidden * y.itemsize, VECTOR_BYTES * _COMBINE_THREADS)
    p.launch(
        _slots("moe_combine"),
        y.size // hidden * blocks_per_token,
        _COMBINE_THREADS,
        parts=parts.read_only(),
        weights=weights.merged(),
        ids=ids.merged(),
        y=y.merged(keep=1),
        flag=p.error_flag(BAD_ID),
        experts=experts,
        top_k=ids.shape[-1],
        blocks_per_token=blocks_per_token,
    )
