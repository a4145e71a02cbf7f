"""Launches the kernels written with cuda/rows.cuh."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from corekernels.runtime.plan import Plan
from corekernels.runtime.source import Kernel, kernels
from corekernels.runtime.views import VECTOR_BYTES, View, ceil_div, next_power_of_two, round_up

_kernel = kernels(__file__, "column_sum.cu")

Mode = Literal["hold", "stream", "split"]

_MAX_LANES = 512
_REGISTERS = 65536  # on a multiprocessor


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


def choose_layout(vectors: int, mode: Mode, held: int, totals: bool, max_cluster: int) -> Layout:
    """Spread a row of `vectors` 16-byte vectors over threads that need `held` registers for each.

    The number of rows plays no part, so a row's sums have the same order in any batch.
    """
    most = max(1, min(8, (80 if totals else 32) // held))
    usual = min(most, 2)
    if mode == "split" and vectors > 256 * usual:
        layout = Layout(256, 256, usual, ceil_div(vectors, 256 * usual))
    else:
        lanes = min(next_power_of_two(ceil_div(vectors, usual)), _MAX_LANES)
        parts = ceil_div(vectors, lanes * most)
        if parts > (max_cluster if mode == "hold" else 1):
            layout = Layout(_MAX_LANES, _MAX_LANES, min(most, 4), stream=True)
        else:
            layout = Layout(max(lanes, 256), lanes, ceil_div(vectors, lanes * parts), parts)
    registers = 128 if held * layout.items > 40 else 64
    return layout._replace(
        occupancy=max(1, _REGISTERS // (registers * layout.threads)),
        prefetch=totals and not layout.stream,
    )


def split_parts(like: View, held: int) -> int:
    """How many blocks share each row of `like` in the mode "split"."""
    vectors = max(1, ceil_div(like.shape[-1] * like.itemsize, VECTOR_BYTES))
    return choose_layout(vectors, "split", held, False, 1).parts


def _shaped_like(like: View, arguments: Mapping[str, Any]) -> dict[str, View]:
    return {n: v for n, v in arguments.items() if isinstance(v, View) and v.shape == like.shape}


def launch_rows(
    p: Plan,
    kernel: Kernel,
    like: View,
    /,
    *,
    mode: Mode = "hold",
    parameters: Mapping[str, View | None] | None = None,
    totals: Mapping[str, View | None] | None = None,
    held: int | None = None,
    **arguments: Any,
) -> None:
    """Run a kernel over the rows of `like`, which is its last axis.

    Args:
        mode: "hold" keeps a row on chip between passes, if it fits. "stream" is for kernels with
            one pass and a reduction. "split" is for those with no reduction.
        parameters: Inputs with one value for each column, by argument name.
        totals: Outputs that are sums down the columns (`Row::total`), by argument name.
        held: Registers that the kernel keeps for each vector. By default, those of its inputs.
        arguments: The kernel's. It also gets `rows` and `cols`.
    """
    rows, cols = math.prod(like.shape[:-1]), like.shape[-1]
    vec = VECTOR_BYTES // like.itemsize
    wanted = {name: out for name, out in (totals or {}).items() if out is not None}
    tiles = _shaped_like(like, arguments)
    if held is None:
        inputs = [
            v for v in (*tiles.values(), *(parameters or {}).values()) if v and not v.writable
        ]
        held = max(4, sum(vec * view.itemsize // 4 for view in inputs) + vec * len(wanted))
    arguments.update({name: view.merged(keep=1) for name, view in tiles.items()})

    vectors = max(1, ceil_div(cols, vec))
    layout = choose_layout(vectors, mode, held, bool(wanted), p.device.max_cluster)
    cluster = 1 if mode == "split" else layout.parts
    per_block = layout.threads // layout.lanes
    groups = ceil_div(rows, per_block)
    if wanted:
        resident = p.device.multiprocessors * layout.occupancy
        groups = min(groups, max(1, resident // layout.parts))
    partials = {name: p.empty((groups, round_up(cols, vec)), "float32") for name in wanted}
    # Shifted loads hold two vectors for each that they deliver.
    plain = cols % vec == 0 and all(view.aligned for view in tiles.values())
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
        SPLIT=layout.parts > cluster,
        STREAM=layout.stream,
        WHOLE=cols % vec == 0,
        PERSISTENT=bool(wanted),
        PREFETCH=layout.prefetch,
        rows=rows,
        cols=cols,
        parts=layout.parts,
        **arguments,
    )
    for name, out in wanted.items():
        column_sum(p, partials[name][: blocks // layout.parts, :cols], out)


def launch_elements(p: Plan, kernel: Kernel, like: View, /, **arguments: Any) -> None:
    """Run a row kernel that treats all elements alike. Dense arrays become one long row."""
    tiles = _shaped_like(like, arguments)
    if like.size <= 1 or all(view.contiguous for view in tiles.values()):
        arguments.update({name: view.reshape(1, like.size) for name, view in tiles.items()})
        like = View((1, like.size), like.dtype, (0, 1))
    if like.size:
        launch_rows(p, kernel, like, mode="split", **arguments)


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
