"""Chooses and sizes the kernels of attention's backward."""

from __future__ import annotations

import math
from typing import Any

from corekernels.ops.shared.copy import copy, padded
from corekernels.ops.shared.rows import column_sum
from corekernels.runtime.op import Arrays
from corekernels.runtime.plan import Plan
from corekernels.runtime.source import kernels
from corekernels.runtime.tensor_map import TensorMap
from corekernels.runtime.views import View, ceil_div, larger, round_up

from .host import Rules
from .launch import common_arguments, suits_hopper
from .spans import section, tiles_of

_portable = kernels(__file__, "backward.cu")
_hopper = kernels(__file__, "backward_hopper.cu")

_PASSES = 3
# These three are for each multiprocessor. In one pass, short tasks would mostly wait for each
# other, and few would leave the card idle. Larger sections outgrow L2, and smaller end raggedly.
_ONE_PASS_QUERIES, _ONE_PASS_TASKS, _SECTION_TASKS = 16, 1.9, 2.5


def launch_backward(p: Plan, t: Arrays, rules: Rules) -> None:
    gradients = {name: getattr(t, name) for name in ("dq", "dk", "dv")}
    if not t.out.size:
        for gradient in filter(None, (*gradients.values(), t.dsinks)):
            copy(p, None, gradient)
        return
    arguments = common_arguments(p, t, rules)
    hopper = suits_hopper(p, arguments)
    dout = t.dout
    if not (dout and dout.dtype == t.q.dtype and TensorMap.fits(dout)):
        dout = padded(p, t.out.shape, t.q.dtype)
        copy(p, t.dout, dout)
    whole = [g.aligned and g.shape[3] % 8 == 0 for g in gradients.values() if g]
    counters = {"tickets": p.empty((_PASSES,), "int32") if hopper else None, "counts": None}
    if hopper and sum(whole) == len(gradients) and _one_pass(p, t, arguments):
        rows = round_up(math.prod(t.q.shape[:3]), 4)
        counters["counts"] = p.empty((1 + bool(t.cu_seqlens), rows), "int32")
    terms = _find_terms(p, t, dout.read_only(), counters, arguments["V_DIM"])

    if not t.k.size:
        gradients.update(dk=None, dv=None)
    if not any(gradients.values()):
        return
    arguments.update(gradients, dout=dout.read_only(), terms=terms, sums=None)
    arguments.update(product_scale=rules.product_scale, per_cap=1 / (rules.cap or 1.0))
    arguments.update(VECTORS=all(whole))
    if hopper:
        _launch_hopper(p, t, arguments | counters)
    else:
        _launch_portable(p, t, arguments)


def _is_plain(t: Arrays, arguments: dict[str, Any]) -> bool:
    return t.mask is None and not arguments["CAPPED"]


def _one_pass(p: Plan, t: Arrays, arguments: dict[str, Any]) -> bool:
    """Whether Hopper's pass by keys should find dq too."""
    if not (_is_plain(t, arguments) and arguments["V_DIM"] == arguments["DIM"] <= 128):
        return False
    (batch, tokens, *_), (keys, kv_heads) = t.q.shape, t.k.shape[1:3]
    sequences = t.cu_seqlens.shape[0] - 1 if t.cu_seqlens else 1
    tasks, processors = batch * kv_heads * ceil_div(keys, 128), p.device.multiprocessors
    long = tokens * arguments["group"] >= _ONE_PASS_QUERIES * processors * sequences
    return bool(long and tasks >= _ONE_PASS_TASKS * processors)


def _find_terms(p: Plan, t: Arrays, dout: View, counters: dict[str, Any], width: int) -> View:
    batch, tokens, heads, _ = t.q.shape
    planes = 2 if t.mask is None else 3
    terms = p.empty((planes, batch, heads, round_up(tokens, 4)), "float32")[..., :tokens]
    shares = t.dsinks and p.empty((batch, tokens, heads), "float32")
    lanes, threads, run = 4 if width == 64 else 8, 256, 8
    tiles = ceil_div(round_up(tokens, run) * heads, threads // lanes)
    p.launch(
        _portable("attention_terms"),
        batch * tiles,
        threads,
        out=t.out,
        dout=dout,
        dlse=t.dlse,
        stats=t.stats,
        sinks=shares and t.sinks,
        terms=terms,
        shares=shares,
        dq=counters["counts"] and t.dq,
        **counters,
        tiles=tiles,
        V_DIM=width,
        LANES=lanes,
        RUN=run,
        WHOLE=width == t.out.shape[3],
        MASKED=t.mask is not None,
    )
    if shares:
        column_sum(p, shares.reshape(batch * tokens, heads), t.dsinks)
    return terms.read_only()


def _tasks(t: Arrays, arguments: dict[str, Any]) -> int:
    """Of all passes."""
    key_passes = (arguments["dk"] is not None) + (arguments["dv"] is not None)
    key_passes = key_passes if arguments["APART"] else min(key_passes, 1)
    query_tiles, key_tiles = arguments["tiles"]
    by_queries = t.q.shape[2] * query_tiles if arguments["dq"] and not arguments["sums"] else 0
    return t.q.shape[0] * (by_queries + key_passes * t.k.shape[2] * key_tiles)


def _launch_hopper(p: Plan, t: Arrays, arguments: dict[str, Any]) -> None:
    (batch, tokens, heads, _), (keys, kv_heads) = t.q.shape, t.k.shape[1:3]
    widths, group = arguments["DIM"] + arguments["V_DIM"], arguments["group"]
    plain = _is_plain(t, arguments)
    arguments.update(tiles_of(p, t, 128, arguments, sides=2))
    arguments.update(APART=widths > (256 if plain else 128))
    key_tile = 128 if plain and widths <= 256 else 64
    query_tile, together = 64, section(2 * tokens * widths * group, 1, batch * kv_heads)
    if arguments["counts"]:
        panels = arguments["DIM"] // 64
        arguments["sums"] = p.empty((panels, batch * heads * tokens, 64), "float32")
        sections = larger(_tasks(t, arguments) // int(_SECTION_TASKS * p.device.multiprocessors), 1)
        query_tile, together = 128 // panels, ceil_div(batch * kv_heads, sections)
    for name in ("q", "dout"):
        arguments[name + "_map"] = TensorMap(arguments[name], (1, query_tile, 1, 64))
    for name in "kv":
        arguments[name + "_rows"] = TensorMap(arguments[name], (1, 64, 1, 64))
        arguments[name + "_tiles"] = TensorMap(arguments[name], (1, key_tile, 1, 64))
    p.launch(
        _hopper("attention_backward_hopper"),
        min(_tasks(t, arguments), p.device.multiprocessors),
        384,
        shared=p.device.max_shared,
        SHARED=p.device.max_shared,
        TOKENS=query_tile,
        KEYS=key_tile,
        sections=(section(2 * keys * widths, group, batch * heads), together),
        **arguments,
    )


def _launch_portable(p: Plan, t: Arrays, arguments: dict[str, Any]) -> None:
    widths = arguments["DIM"] + arguments["V_DIM"]
    pitch = widths * t.q.itemsize
    rows, tile = (64, 64) if pitch <= 256 else (64, 32) if pitch <= 1024 else (32, 16)
    arguments.update(tiles_of(p, t, rows, arguments, sides=2), APART=widths > 256)
    p.launch(
        _portable("attention_backward"),
        _tasks(t, arguments),
        2 * rows,
        shared=(rows + tile) * pitch + 12 * tile,
        ROWS=rows,
        TOKENS=tile,
        KEYS=tile,
        WHOLE=widths == t.q.shape[3] + t.v.shape[3],
        **arguments,
    )
