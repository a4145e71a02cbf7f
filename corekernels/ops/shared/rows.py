"""Launches the kernels written with cuda/rows.cuh."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

from corekernels.runtime.plan import Plan
from corekernels.runtime.source import Kernel, kernels
from corekernels.runtime.views import VECTOR_BYTES, View, ceil_div, next_power_of_two, round_up

_kernel = kernels(__file__, "column_sum.cu")

Mode = Literal["hold", "stream", "split", "flat"]

_MAX_LANES = 512
_REGISTERS = 65536  # on a multiprocessor
_ROW_SECONDS = 1.85e-6  # from a persistent block's loads to its next; fits an H100 and an H200


class Layout(NamedTuple):
    threads: int
    lanes: int
    """Threads of a block that share a row."""
    items: int
    """Vectors that a thread holds."""
    parts: int = 1
    """Blocks that share a row."""
    stream: bool = False
    occupancy: int = 1
    prefetch: bool = False
    lazy: bool = False
    """Whether the parameters are read anew in each pass, to leave the registers to the row."""


def choose_layout(
    vectors: int,
    mode: Mode,
    held: int,
    totals: bool,
    max_cluster: int,
    parameters: int = 0,
    ragged: bool = False,
) -> Layout:
    """Spread a row of `vectors` 16-byte vectors over threads that need `held` registers for each.

    Of those, `parameters` are for per-column inputs. A `ragged` row ends inside a vector. Neither
    the number of rows nor their address plays a part, so a row's sums always have the same order.
    """
    budget = (80 if totals else 32) - 8 * ragged
    lazy = mode == "hold" and parameters > 0 and vectors > _MAX_LANES * max(1, budget // held)
    lazy &= not (ragged and totals)  # those get their four vectors below in any case
    held = max(4, held - parameters * lazy)
    most = max(1, min(8, budget // held))
    # Each warp's stretch of a ragged row has two slow ends, so make the stretches long.
    if ragged and held <= (20 if totals else 8):
        most = max(most, 4)
    # A kernel that only reads has nothing else in flight, so it too wants more vectors a thread.
    usual = min(most, 4 if ragged or mode == "stream" else 2)
    if mode == "flat" or (mode == "split" and vectors > 256 * min(most, 4)):
        layout = Layout(256, 256, usual, ceil_div(vectors, 256 * usual))
    elif vectors <= _MAX_LANES * most:
        lanes = next_power_of_two(ceil_div(vectors, usual))
        if not totals and most >= 3 and 2 * vectors <= 3 * lanes:  # too many would be idle
            lanes //= 2
        if not totals and mode == "hold" and vectors >= 16:  # the lanes must fill a cache line
            lanes = max(lanes, 8)
        lanes = min(max(lanes, 1), 256 if mode == "split" else _MAX_LANES)
        layout = Layout(max(lanes, 256), lanes, ceil_div(vectors, lanes))
    elif mode == "hold" and vectors <= max_cluster * _MAX_LANES * most:
        # Small blocks overlap each other's phases best, but clusters over 8 leave room unused.
        lanes = 256 if (ragged or not totals) and vectors <= 8 * 256 * most else _MAX_LANES
        parts = ceil_div(vectors, lanes * most)
        layout = Layout(lanes, lanes, ceil_div(vectors, lanes * parts), parts)
    else:
        items = 8 if mode == "stream" and most == 8 else min(most, 4)
        layout = Layout(_MAX_LANES, _MAX_LANES, items, stream=True)

    kept = held * layout.items + ragged * (16 if layout.threads == 256 else 8)
    registers = 128 if kept > 48 else 80 if kept > 40 or (totals and layout.threads == 256) else 64
    occupancy = max(1, _REGISTERS // (registers * layout.threads))
    long = layout.parts > 2 or (layout.lanes >= 128 and not ragged)
    prefetch = totals and mode == "hold" and not layout.stream and long
    return layout._replace(occupancy=occupancy, prefetch=prefetch, lazy=lazy)


def split_parts(like: View, held: int) -> int:
    """How many blocks share each row of `like` in the mode "split"."""
    vectors = max(1, ceil_div(like.shape[-1] * like.itemsize, VECTOR_BYTES))
    ragged = like.shape[-1] * like.itemsize % VECTOR_BYTES > 0
    return choose_layout(vectors, "split", held, False, 1, 0, ragged).parts


def _shaped_like(like: View, arguments: Mapping[str, Any]) -> dict[str, View]:
    return {n: v for n, v in arguments.items() if isinstance(v, View) and v.shape == like.shape}


def _starved(p: Plan, layout: Layout, tiles: Iterable[View]) -> bool:
    """Whether the rows in flight leave memory idle. If not, prefetching only slows it down."""
    read = sum(view.shape[-1] * view.itemsize for view in tiles if not view.writable)
    rows = p.device.multiprocessors * layout.occupancy * layout.threads // layout.lanes
    return layout.parts > 2 or rows * read / layout.parts < p.device.bandwidth * _ROW_SECONDS


def launch_rows(
    p: Plan,
    kernel: Kernel,
    like: View,
    /,
    *,
    mode: Mode = "hold",
    parameters: Mapping[str, View | None] | None = None,
    totals: Mapping[str, View | None] | None = None,
    accumulate: bool = False,
    held: int | None = None,
    layout: Layout | None = None,
    fixed_width: bool = False,
    **arguments: Any,
) -> None:
    """Run a kernel over the rows of `like`, which is its last axis.

    Args:
        mode: "hold" keeps a row on chip between passes, if it fits. "stream" is for kernels with
            one pass and a reduction. "split" is for those with no reduction. "flat" is "split"
            for a whole array as one row, whose length must not pick the kernel.
        parameters: Inputs with one value for each column, by argument name.
        totals: Outputs that are sums down the columns (`Row::total`), by argument name.
        accumulate: Whether the totals are added to what their outputs hold.
        held: Registers that the kernel keeps for each vector. By default, those of its inputs.
        layout: Replaces that of `choose_layout`. It too must not depend on the number of rows.
        fixed_width: Whether the width is one of a model's sizes, and never a count of tokens.
            Rows that fill their blocks then get a kernel without bounds checks, which at decode
            sizes take a tenth of its time.
        arguments: The kernel's. It also gets `rows` and `cols`.
    """
    rows, cols = math.prod(like.shape[:-1]), like.shape[-1]
    vec = VECTOR_BYTES // like.itemsize
    wanted = {name: out for name, out in (totals or {}).items() if out is not None}
    tiles = _shaped_like(like, arguments)
    per_column = 0
    if held is None:
        per_column = sum(vec * v.itemsize // 4 for v in (parameters or {}).values() if v)
        per_row = sum(vec * v.itemsize // 4 for v in tiles.values() if not v.writable)
        held = max(4, per_column + per_row + vec * len(wanted))
    arguments.update({name: view.merged(keep=1) for name, view in tiles.items()})

    vectors = max(1, ceil_div(cols, vec))
    ragged, largest = cols % vec > 0, p.device.max_cluster
    layout = layout or choose_layout(vectors, mode, held, bool(wanted), largest, per_column, ragged)
    if "y_scales" in arguments and layout.lanes < 32:  # as CodedOutput needs
        layout = layout._replace(lanes=32, items=ceil_div(vectors, 32))
    cluster = 1 if mode in ("split", "flat") else layout.parts
    per_block = layout.threads // layout.lanes
    groups = ceil_div(rows, per_block)
    if wanted:
        resident = p.device.multiprocessors * layout.occupancy
        groups = min(groups, max(1, resident // layout.parts))
    partials = {name: p.empty((groups, round_up(cols, vec)), "float32") for name in wanted}
    # Shifting takes registers, which the layout has allowed for only if rows are ragged.
    plain = ragged or all(view.aligned for view in tiles.values())
    arguments.update(parameters or {}, **{name: partials.get(name) for name in totals or ()})

    blocks = p.launch(
        kernel,
        groups * layout.parts,
        layout.threads,
        shared=max(2 * layout.threads * cluster, 4 * vec * layout.threads * bool(wanted)),
        cluster=cluster,
        occupancy=layout.occupancy if plain else max(1, layout.occupancy * 3 // 4),
        persistent=layout.parts if wanted else 0,
        VEC=vec,
        LANES=layout.lanes,
        ITEMS=layout.items,
        CLUSTER=cluster,
        SPLIT=mode == "flat" or layout.parts > cluster,
        STREAM=layout.stream,
        WHOLE=not ragged,
        FILLED=fixed_width and cols > 0 and cols % (layout.lanes * layout.items * vec) == 0,
        LAZY=layout.lazy,
        PERSISTENT=bool(wanted),
        PREFETCH=layout.prefetch and _starved(p, layout, tiles.values()),
        rows=rows,
        cols=cols,
        parts=layout.parts,
        **arguments,
    )
    for name, out in wanted.items():
        column_sum(p, partials[name][: blocks // layout.parts, :cols], out, accumulate=accumulate)


def launch_elements(
    p: Plan, kernel: Kernel, like: View, /, *, often_idle: bool = False, **arguments: Any
) -> None:
    """Run a row kernel that treats all elements alike. Dense arrays become one long row.

    One that is `often_idle` gets fewer blocks, since starting them is then all that it costs.
    """
    tiles = _shaped_like(like, arguments)
    flat = like.size <= 1 or all(view.contiguous for view in tiles.values())
    if flat:
        arguments.update({name: view.reshape(1, like.size) for name, view in tiles.items()})
        like = View((1, like.size), like.dtype, (0, 1))
        if often_idle:
            parts = ceil_div(like.size * like.itemsize, VECTOR_BYTES * _MAX_LANES * 4)
            arguments["layout"] = Layout(_MAX_LANES, _MAX_LANES, 4, parts, occupancy=2)
    if like.size:
        launch_rows(p, kernel, like, mode="flat" if flat else "split", **arguments)


def column_sum(p: Plan, x: View, out: View, *, accumulate: bool = False) -> None:
    """Sum x[rows, cols] over its rows into out[cols], or onto it."""
    p.launch(
        _kernel("column_sum"),
        ceil_div(x.shape[1], 32),
        1024,
        shared=4 * 1024,
        x=x.read_only(),
        out=out.merged(),
        ACCUMULATE=accumulate,
    )
