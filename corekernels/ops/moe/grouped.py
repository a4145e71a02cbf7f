"""The launches of a mixture of experts: group the slots, multiply twice, and sum."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from corekernels.ops.linear.skinny import BAND, MAX_ROWS, skinny_launch
from corekernels.ops.shared.copy import aligned, copy, padded
from corekernels.ops.shared.fp8 import Coded, cast_weight
from corekernels.ops.shared.product import (
    TERMS,
    TILE_COLUMNS,
    TILE_ROWS,
    all_double,
    hopper_form,
    pair_dtype,
    portable_form,
)
from corekernels.runtime.op import Arrays
from corekernels.runtime.plan import MAX_GRID, Plan
from corekernels.runtime.source import kernels
from corekernels.runtime.tensor_map import TensorMap
from corekernels.runtime.views import VECTOR_BYTES, View, ceil_div

_slots = kernels(__file__, "slots.cu")
_decode = kernels(__file__, "decode.cu")
_prefill = kernels(__file__, "prefill.cu")

BAD_ID = "expert_ids must be -1 or from 0 to one below the number of experts, got {}"

_DECODE_SLOTS = 8  # for each expert on average, at most
_GROUP_THREADS, _GROUP_SHARE, _GROUP_BLOCKS = 1024, 1024, 64
_COMBINE_THREADS = 128
_MOST_PRODUCTS = 2

TOKEN, SLOT, POSITION, PADDED = range(4)  # as in grouped.cuh


class Groups(NamedTuple):
    """The slots sorted by expert and cut into tiles, as `moe_group` in slots.cu describes."""

    order: View
    tiles: View
    runs: View
    ranked: View | None
    placed: View | None
    claims: Iterator[View]
    height: int
    top_k: int

    def counter(self) -> View:
        """A product's own."""
        return next(self.claims)

    @property
    def arguments(self) -> dict[str, Any]:
        return {"order": self.order, "tiles": self.tiles, "runs": self.runs, "top_k": self.top_k}


class Kept(NamedTuple):
    """The arrays that outlast a call whose weights' gradients are deferred. Otherwise all None."""

    order: Any
    tiles: Any
    runs: Any
    ranked: Any
    x_rows: Any
    dy_rows: Any
    h_rows: Any
    both_rows: Any
    """These four are PADDED. Backward makes the last three."""

    @classmethod
    def of(cls, t: Arrays) -> Kept:
        return cls(*(getattr(t, name, None) for name in cls._fields))

    def groups(self, p: Plan, top_k: int) -> Groups:
        """Those that forward has made."""
        claims = counters(p, _MOST_PRODUCTS)
        return Groups(
            self.order, self.tiles, self.runs, self.ranked, None, claims, TILE_ROWS, top_k
        )


def counters(p: Plan, count: int) -> Iterator[View]:
    """Rows of four zeros, from which persistent blocks claim their jobs."""
    claims = p.empty((count, 4), "int32")
    copy(p, None, claims.viewed_as("float32"))
    return (claims[at] for at in range(count))


def group_shapes(slots: int, experts: int, height: int) -> dict[str, tuple[int, ...]]:
    """Of the int32 arrays that `moe_group` fills."""
    used = min(slots, experts)
    tiles = used + (slots - used) // height
    return {"order": (slots,), "tiles": (tiles, 4), "runs": (experts, 4), "ranked": (experts,)}


def group(p: Plan, t: Arrays, experts: int, *, tiled: bool, stable: bool) -> Groups:
    """Unless they must be `tiled`, few slots are cut for the decode kernel."""
    ids, slots, top_k = t.expert_ids, t.expert_ids.size, t.expert_ids.shape[-1]
    few = not tiled and slots <= max(MAX_ROWS * top_k, _DECODE_SLOTS * experts)
    height = MAX_ROWS if few else TILE_ROWS
    kept, shapes = Kept.of(t), group_shapes(slots, experts, height)

    def array(name: str) -> View:
        return getattr(kept, name) or p.empty(shapes[name], "int32")

    order, tiles, runs = array("order"), array("tiles"), array("runs")
    ranked, placed = array("ranked") if stable else None, p.empty((1,), "int32")
    claims = p.empty((_MOST_PRODUCTS, 4), "int32")
    share = max(_GROUP_SHARE, ceil_div(slots, _GROUP_BLOCKS))
    p.launch(
        _slots("moe_group"),
        ceil_div(slots, share),
        _GROUP_THREADS,
        shared=4 * (64 + 2 * experts),
        ids=ids.merged(),
        order=order,
        tiles=tiles,
        runs=runs,
        ranked=ranked,
        placed=placed,
        claims=claims[:, 0],
        STABLE=stable,
        experts=experts,
        height=height,
        share=share,
    )
    cleared = (claims[at] for at in range(_MOST_PRODUCTS))
    order, tiles, runs, placed = (view.read_only() for view in (order, tiles, runs, placed))
    return Groups(order, tiles, runs, ranked and ranked.read_only(), placed, cleared, height, top_k)


def _form(p: Plan, jobs: int, *boxed: View) -> tuple[str, int, dict[str, Any]]:
    """The suffix of the kernel that can read these on this card, its threads and its keywords."""
    dtype, mapped = boxed[0].dtype, all(map(TensorMap.fits, boxed))
    if not (p.device.arch == 90 and boxed[0].itemsize == 2 and mapped and jobs <= MAX_GRID):
        return "", *portable_form(p, dtype)
    threads, settings = hopper_form(dtype, staged=False)
    return "_hopper", threads, {"persistent": 1, **settings}


def product(
    p: Plan,
    groups: Groups,
    x: View | Coded,
    w: View | Coded,
    y: View,
    source: int,
    target: int,
    *,
    up: View | None = None,
    then: View | None = None,
    **arguments: Any,
) -> None:
    """One grouped product with w[experts, columns, terms], as grouped.cuh describes it."""
    arguments = dict.fromkeys(("bias", "up_bias", "kept_gate", "kept_up")) | arguments
    scaled = ""
    if isinstance(x, Coded) and isinstance(w, Coded):
        scaled, pairs = "_fp8", pair_dtype(x)
        arguments |= {"x_scales": x.scales.read_only(), "w_scales": w.scales.read_only()}
        arguments["DOUBLE"] = all_double(x, w)
        x, w = (each.codes.viewed_as(pairs).read_only() for each in (x, w))
    assert isinstance(x, View) and isinstance(w, View)
    matrices, tiles = 1 if up is None else 2, groups.tiles.shape[0]
    flip = bool(then) or (up is None and not w.dense_rows)
    if groups.height == MAX_ROWS:
        kernel, bands = _decode("moe_decode"), ceil_div(y.shape[1], BAND)
        threads, settings = skinny_launch(w, MAX_ROWS, matrices)
    else:
        axes = (0, 2, 1) if flip else (0, 1, 2)
        stored = [aligned(p, each.permute(*axes)) for each in filter(None, (w, up, then))]
        x, w, second = aligned(p, x), stored[0].permute(*axes), stored[-1].permute(*axes)
        up, then = up and second, then and second
        bands = ceil_div(y.shape[1], TILE_COLUMNS // matrices)
        suffix, threads, settings = _form(p, tiles * bands, *stored)
        kernel, box = (
            _prefill("moe_prefill" + (scaled or suffix)),
            (1, TERMS if flip else TILE_COLUMNS // 2, 64),
        )
        settings["left"] = None
        if suffix and source != TOKEN and TensorMap.fits(x):
            settings["left"] = TensorMap(x, (TILE_ROWS // 2, TERMS))
        if suffix:
            settings["halves"] = (TensorMap(stored[0], box), TensorMap(stored[-1], box))
    p.launch(
        kernel,
        tiles * bands,
        threads,
        x=x.merged(keep=1).read_only(),
        w=w,
        up=up,
        then=then,
        y=y,
        claims=groups.counter(),
        bands=bands,
        FROM=source,
        TO=target,
        FLIP=flip,
        **groups.arguments,
        **settings,
        **arguments,
    )


def cast_experts(p: Plan, t: Arrays, name: str, *, transposed: bool, again: bool) -> Coded:
    """The stack `name`, or its matrices' transposes, as right operands."""
    stack = getattr(t, name)
    return cast_weight(p, t, name, stack.dtype, lambda: stack, transposed=transposed, again=again)


def token_rows(p: Plan, x: View) -> View:
    if x.merged(keep=1).ndim > 2:
        strided, x = x, padded(p, x.shape, x.dtype)
        copy(p, strided, x)
    return aligned(p, x.merged(keep=1)).read_only()


def combine(p: Plan, parts: View, weights: View | None, ids: View, y: View, experts: int) -> None:
    hidden = y.shape[-1]
    blocks_per_token = ceil_div(hidden * y.itemsize, VECTOR_BYTES * _COMBINE_THREADS)
    p.launch(
        _slots("moe_combine"),
        y.size // hidden * blocks_per_token,
        _COMBINE_THREADS,
        parts=parts.read_only(),
        weights=weights and weights.merged(),
        ids=ids.merged(),
        y=y.merged(keep=1),
        flag=p.error_flag(BAD_ID),
        experts=experts,
        top_k=ids.shape[-1],
        blocks_per_token=blocks_per_token,
    )
